"""From what a user names (a run, a step, a file) to one checkpoint and the reader for it."""

from __future__ import annotations

import posixpath
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckptlab.basics.units import plural, some
from ckptlab.core.hints import parse_hints
from ckptlab.core.index import CheckpointIndex, Fault, FaultsError, Pointer
from ckptlab.errors import CkptlabError, DamagedError, PathNotFoundError, StoreError, unless_unreadable
from ckptlab.formats import dtensor, final_model, huggingface, meta_llama, modelscope, single_file
from ckptlab.formats.common.index_builder import CheckpointLocation, Format, IndexBuilder
from ckptlab.formats.dcp import reader as dcp
from ckptlab.formats.dcp import sharded_safetensors
from ckptlab.formats.dcp.metadata import METADATA
from ckptlab.formats.deepspeed import reader as deepspeed
from ckptlab.formats.deepspeed import universal
from ckptlab.formats.megatron import legacy, torch_dist
from ckptlab.formats.paddle import reader as paddle
from ckptlab.formats.paddle.combined import is_program
from ckptlab.storage.containers import sniffing
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder, PathLike, locate
from ckptlab.storage.sinks.handover import INCOMING, RECORD

# The first that claims a folder reads it.
FORMATS: tuple[Format, ...] = (
    universal.FORMAT,
    modelscope.FORMAT,
    deepspeed.FORMAT,
    legacy.FORMAT,
    torch_dist.FORMAT,
    dcp.FORMAT,
    sharded_safetensors.FORMAT,
    dtensor.FORMAT,
    meta_llama.FORMAT,
    *paddle.FORMATS,
    huggingface.FORMAT,
)
POINTERS = dict.fromkeys(name for format in FORMATS for name in format.pointers)
# What a loader looks for first. Without one, the other files of a save do not pass for a checkpoint.
SEALS = (*huggingface.ENTRIES, METADATA, *POINTERS)
RUN_MARKS = (
    *POINTERS,
    "zero_to_fp32.py",
    "trainer_state.json",
    "config.json",
    "configuration.json",
)  # of a step's parent that is its run
MAX_DEPTH = 3  # a Trainer's output holds checkpoints, which hold DeepSpeed's tags
SERIES_OF_STEPS = re.compile(r"(?!.*(rank|shard|part|node|-of-|[_.-][tpm]p\b)).*(step|iter|epoch|checkpoint|ckpt).*")
NAMES_A_STEP = re.compile(r"(|[^/]*(?:step|iter|checkpoint|ckpt)[^/0-9]{0,6})([0-9]{1,30})", re.IGNORECASE)
ITSELF = "."  # the tag that means the folder's own files, not one of the steps in it
Reader = Callable[[IndexBuilder], CheckpointIndex]


class BadPointerError(FaultsError, PathNotFoundError):
    """A pointer names no folder."""


@dataclass
class _Trail:
    """What was met on the way to the step."""

    notes: list[str] = field(default_factory=list)
    pointer: Pointer | None = None


def read(
    path: PathLike | Sequence[PathLike],
    tag: str | None = None,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> CheckpointIndex:
    """The checkpoint at `path`, with whatever faults its reader met. If they stopped it, a `FaultsError` has them."""
    return read_at(*locate(path, storage_options), tag, hints)


def read_at(folder: Folder, file: File | None, tag: str | None, hints: Mapping[str, Any] | None) -> CheckpointIndex:
    parsed, trail = parse_hints(hints, file or folder), _Trail()
    place, reader = _from_file(folder, file, tag, trail) if file else _from_folder(folder, tag, trail)
    return _read(IndexBuilder(place, parsed), reader, trail)


def _read(builder: IndexBuilder, reader: Reader, trail: _Trail) -> CheckpointIndex:
    for note in trail.notes:
        builder.assume(note)
    try:
        return replace(reader(builder), pointer=trail.pointer)
    except CkptlabError as error:
        if str(builder.run) not in str(error):
            error.args = (f"{builder}: {error}",)
        if isinstance(error, StoreError) or not (builder.faults or isinstance(error, DamagedError)):
            raise
        raise _stopped(builder, str(error), trail) from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        # A pickle can hold anything where a reader expects a dict or a number.
        message = (
            f"{builder} is not laid out as its framework writes ({type(error).__name__}: {str(error)[:200]}). "
            "Check that its files are whole and of one save."
        )
        raise _stopped(builder, message, trail) from error


def _stopped(builder: IndexBuilder, message: str, trail: _Trail) -> FaultsError:
    """An earlier fault is the likelier cause."""
    if not (builder.faults or builder.named_in(message)):
        builder.note_altered_pickles()
    if not builder.faults:
        file = builder.named_in(message)
        builder.fault("damaged-file" if file else "unreadable", message, file, builder.rank_of(file) if file else None)
    return FaultsError(builder.faults, trail.pointer)


def is_step(folder: Folder) -> bool:
    return _claimant(folder) is not None


def is_rank_file(name: str) -> bool:
    """Whether it is named like one of the files that make up a save."""
    return any(format.member and format.member.fullmatch(name) for format in FORMATS)


def _claimant(folder: Folder) -> Format | None:
    return next((format for format in FORMATS if format.claims(folder)), None)


def _step(folder: Folder, format: Format) -> tuple[CheckpointLocation, Reader]:
    in_run = format.pointers and any(
        name in RUN_MARKS or name.endswith("trainer_state.pth") for name in folder.siblings
    )
    return CheckpointLocation(folder, folder.parent if in_run else folder), format.read


def _from_file(folder: Folder, file: File, tag: str | None, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    if file.name in POINTERS:
        return _from_folder(folder if tag else _follow(folder, file, trail), tag, trail)
    if tag is not None:
        raise CkptlabError(f"{file} is a file, so it has no tag {tag!r}. Give the run's folder, or no tag.")
    for format in (one for one in FORMATS if one.member and one.member.fullmatch(file.name)):
        # A rank's file may lie in a folder of its own.
        if home := next((one for one in (folder, folder.parent) if format.claims(one)), None):
            return _step(home, format)
    return CheckpointLocation(folder, folder, file), _file_reader(file) or single_file.read


def _file_reader(file: File) -> Reader | None:
    with unless_unreadable():
        if sniffing.container_of(file):
            return single_file.read
        return next((format.read for format in FORMATS if format.claims_file and format.claims_file(file)), None)
    return None


def _pointed(folder: Folder, file: File) -> str:
    """Two frameworks may keep one pointer file, and name their folders differently."""
    text = file.text().strip()
    names = [format.pointers[file.name](text) for format in FORMATS if file.name in format.pointers]
    stems = {name.rstrip(string.digits) for name in folder.folders}  # if its folder is lost, the others show the style
    return max(names, key=lambda name: (name in folder.folders, name.rstrip(string.digits) in stems))


def _from_folder(folder: Folder, tag: str | None, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    for _ in range(MAX_DEPTH + 1):
        incoming = folder.folders.get(INCOMING)
        if incoming and RECORD in incoming.files and (tag not in folder.folders or tag in incoming.folders):
            trail.notes.append(f"A job was stopped while it moved its output into {folder}; {incoming} was opened.")
            folder = incoming
        format = _claimant(folder)
        if tag not in (None, ITSELF) and (tag != folder.name or tag in folder.folders):
            folder = _child(folder, str(tag))
        elif pointer := next((folder.files[name] for name in POINTERS if name in folder.files), None):
            folder = _follow(folder, pointer, trail)
        elif format and (format.pointers or not _tags(folder)):  # a tag has more than the model exported beside it
            if tag or format.pointers or not (later := _later_step(folder, trail.notes)):
                return _step(folder, format)
            folder = later
        elif steps := _tags(folder) or _steps(folder):
            folder = folder.folders[_newest(folder, steps, trail.notes)]
        else:
            return _lone_file(folder, trail)
        tag = None
    raise CkptlabError(f"{folder} is not a checkpoint. Give the folder of one step.")


def _later_step(folder: Folder, notes: list[str]) -> Folder | None:
    """Return the newest step in `folder`, if the model that lies beside the steps is of an earlier one."""
    numbered = _subfolders(folder, _is_numbered_step)
    if not numbered:
        return None
    numbered.sort(key=lambda name: int(name[len(name.rstrip(string.digits)) :]))
    newest = numbered[-1]
    age = final_model.age(_opened(folder), numbered, lambda name: _opened(folder.folders[name]))
    if age == "earlier":
        notes.append(
            f"The model in {folder} itself is of an earlier step than {newest}, so {newest} was opened. "
            f"For that model, give the tag {ITSELF!r}."
        )
        return folder.folders[newest]
    if age == "unknown":
        notes.append(
            f"The model in {folder} itself was opened. It is not shown to be that of the newest step, {newest}, and "
            f"may be older. Give the tag {newest!r} for that step, or {ITSELF!r} to confirm this model."
        )
    return None


def _is_numbered_step(folder: Folder) -> bool:
    return (
        folder.name[-1] in string.digits
        and bool(SERIES_OF_STEPS.fullmatch(folder.name.lower()))
        and _holds_a_step(folder)
    )


def _opened(folder: Folder) -> CheckpointIndex | None:
    """Read a folder for comparison. A model saved beside a DeepSpeed step stands for it, and has the export's names."""
    with unless_unreadable():
        if format := _claimant(folder):
            place, reader = _step(folder, format)
            return _read(IndexBuilder(place, parse_hints(None, folder)), reader, _Trail())
        return read_at(folder, None, None, None)
    return None


def _tags(folder: Folder) -> list[str]:
    """The subfolders that a pointer file could name."""
    return _subfolders(folder, lambda child: any(format.pointers and format.claims(child) for format in FORMATS))


def _steps(folder: Folder) -> list[str]:
    return _subfolders(folder, _holds_a_step)


def _holds_a_step(folder: Folder) -> bool:
    return bool(POINTERS.keys() & folder.files or _claimant(folder) or _tags(folder))


def _subfolders(folder: Folder, accepts: Callable[[Folder], bool]) -> list[str]:
    names = []
    for name, child in folder.folders.items():
        with unless_unreadable():  # one that we may not list is not the one meant
            if not name.startswith(".") and accepts(child):
                names.append(name)
    return names


def _child(folder: Folder, tag: str) -> Folder:
    if child := folder.folders.get(tag.rstrip("/")):
        return child
    raise PathNotFoundError(_with_choices(folder, f"{folder} has no tag {tag!r}"))


def _follow(folder: Folder, pointer: File, trail: _Trail) -> Folder:
    named = _pointed(folder, pointer).rstrip("/")
    above, name = posixpath.split(posixpath.normpath(posixpath.join(str(folder), named)))
    named = name if above == posixpath.normpath(str(folder)) else named  # a path may lead back into this folder
    trail.pointer = Pointer(str(pointer), stale=named not in folder.folders)
    if child := folder.folders.get(named):
        return child
    if child := _renamed(folder, named):
        trail.notes.append(
            f"{pointer} names {named!r}, which is not there. {child.name} records that step, so it was opened. "
            "Correct the file, or give a tag."
        )
        return child
    message = _with_choices(folder, f"{pointer} names {named!r:.100}, which is not there")
    raise BadPointerError([Fault("bad-latest", message, str(pointer))])


def _renamed(folder: Folder, old_name: str) -> Folder | None:
    """The one folder, outside the numbered series, whose files record the step that `old_name` states."""
    if not (match := NAMES_A_STEP.fullmatch(old_name)):  # its number may be an epoch, or another run's step
        return None
    others = (folder.folders[name] for name in _steps(folder) if name.rstrip(string.digits) != match[1])
    found = [child for child in others if (opened := _opened(child)) and opened.step == int(match[2])]
    return found[0] if len(found) == 1 else None


def _with_choices(folder: Folder, complaint: str) -> str:
    if steps := _steps(folder):
        return f"{complaint}. Open one of {some(steps[::-1], 8)}, or pass it as the tag."
    exported = [name for name in huggingface.ENTRIES if name in folder.files]
    advice = f"open {folder}/{exported[0]} for the weights alone" if exported else "open another checkpoint"
    return f"{complaint}, and no other step is. Restore that folder, or {advice}."


def _newest(folder: Folder, names: list[str], notes: list[str]) -> str:
    """The last of one numbered series; `names` are in natural order. Anything else is for the user to choose."""
    if len(names) == 1:
        return names[0]
    stems = {re.sub("[0-9]+", "", name) for name in names}
    if len(stems) > 1 or not SERIES_OF_STEPS.fullmatch(stems.pop().lower()):
        raise CkptlabError(f"{folder} holds {len(names)} checkpoints. Open one of {some(names, 8)}.")
    notes.append(f"{folder} holds {len(names)} steps and does not name the newest; {names[-1]} was opened.")
    return names[-1]


def _was_a_step(folder: Folder) -> bool:
    """It has what is saved beside tensors."""
    marks = (*RUN_MARKS, "adapter_config.json", "params.json")
    return any(name in marks or is_program(file) for name, file in folder.files.items())


def _lone_file(folder: Folder, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    names = [name for name, file in folder.files.items() if _file_reader(file) or sniffing.evident_damage(file)]
    if names:
        return _from_file(folder, folder.files[_newest(folder, names, trail.notes)], None, trail)  # maybe one rank's
    contents = [*(f"{name}/" for name in folder.folders), *folder.files]
    found = f"holds {plural(len(contents), 'item')} ({some(contents, 6)})" if contents else "is empty"
    sought = "; ".join([*(format.looks_for for format in FORMATS), "a single file of tensors"])
    message = (
        f"{folder} is not a checkpoint: it {found}. Looked for: {sought}. Give the folder of a run or of one step."
    )
    if trail.pointer or _was_a_step(folder):
        raise FaultsError([Fault("unreadable", message, str(folder))], trail.pointer)
    raise CkptlabError(message)
