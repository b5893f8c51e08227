"""From what a user names (a run, a step, a file) to one checkpoint and the reader for it."""

from __future__ import annotations

import os
import posixpath
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptlab.basics.units import plural, some
from ckptlab.core.hints import parse_hints
from ckptlab.core.index import CheckpointIndex, Fault, FaultsError, Pointer
from ckptlab.errors import CkptlabError, NoTensorsError, PathNotFoundError, UnsupportedError, unless_unreadable
from ckptlab.formats import final_model, huggingface, single_file
from ckptlab.formats.common import accounting
from ckptlab.formats.common.index_builder import CheckpointLocation, Format, IndexBuilder
from ckptlab.formats.numbered import are_steps, numbered, of_one_save
from ckptlab.formats.registry import Reader, claimant, formats, pointers, run_reader
from ckptlab.storage.containers import sniffing
from ckptlab.storage.containers.paddle_sniffing import is_program
from ckptlab.storage.files import File, reading_errors
from ckptlab.storage.folders import Folder, PathLike, locate, natural_key
from ckptlab.storage.sinks.handover import INCOMING, RECORD

# With a pointer file, these show that a step's parent is its run.
RUN_MARKS = ("zero_to_fp32.py", "trainer_state.json", "config.json", "configuration.json")
SIDE_FILES = (*RUN_MARKS, "adapter_config.json", "params.json")  # saved beside tensors
TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".md", ".txt", ".py")
MAX_DEPTH = 3  # a Trainer's output holds checkpoints, which hold DeepSpeed's tags
NAMES_A_STEP = re.compile(r"(|[^/]*(?:steps?|iter(?:ation)?s?|checkpoint|ckpt)[-_=. ]?)([0-9]{1,30})", re.IGNORECASE)
LINK_TO_NEWEST = re.compile(r"(.*[_.-])?(latest|last)([_.-].*)?", re.IGNORECASE)
TRAINER_STEP = re.compile("checkpoint-[0-9]+")
ITSELF = "."  # the tag that means the folder's own files, not one of the steps in it


class BadPointerError(FaultsError, PathNotFoundError):
    """A pointer names no folder."""


@dataclass
class _Trail:
    """What was met on the way to the step."""

    notes: list[str] = field(default_factory=list)
    pointer: Pointer | None = None
    earlier: list[File] = field(default_factory=list)  # the files of other steps, beside a step that is one file


def read(
    path: PathLike | Sequence[PathLike],
    tag: str | None = None,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> CheckpointIndex:
    """Read the checkpoint at `path`, with the faults that its reader met. Raise `FaultsError` if they stopped it."""
    return read_at(*locate(path, storage_options), tag, hints)


def read_at(folder: Folder, file: File | None, tag: str | None, hints: Mapping[str, Any] | None) -> CheckpointIndex:
    parsed, trail = parse_hints(hints, file or folder), _Trail()
    place, reader = _from_file(folder, file, tag, trail) if file else _from_folder(folder, tag, trail)
    builder = IndexBuilder(place, parsed)
    for note in trail.notes:
        builder.assume(note)
    for other in trail.earlier:
        builder.skip(other, "it is of another step")
    return run_reader(reader, builder, trail.pointer)


def run_folder(path: PathLike) -> Folder | None:
    """Return the folder that the checkpoint at `path` counts as its own, without opening it. A lone file has none."""
    folder, file = locate(path)
    place, _ = _from_file(folder, file, None, _Trail()) if file else _from_folder(folder, None, _Trail())
    return None if place.file else place.run


def _step(folder: Folder, format: Format, named: File | None = None) -> tuple[CheckpointLocation, Reader]:
    in_run = format.pointers and any(
        name in (*pointers(), *RUN_MARKS) or name.endswith("trainer_state.pth") for name in folder.siblings
    )
    return CheckpointLocation(folder, folder.parent if in_run else folder, None, named), format.read


def _from_file(folder: Folder, file: File, tag: str | None, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    if is_pointer_file(file):
        return _from_folder(folder if tag else _follow(folder, file, trail), tag, trail)
    if tag is not None:
        raise CkptlabError(f"{file} is a file, so it has no tag {tag!r}. Give the run's folder, or no tag.", file)
    return _file_or_its_save(folder, file, file, trail)


def _file_or_its_save(
    folder: Folder, file: File, named: File | None, trail: _Trail
) -> tuple[CheckpointLocation, Reader]:
    for format in (one for one in formats() if one.member and one.member.fullmatch(file.name)):
        # A rank's file may lie in a folder of its own.
        if home := next((one for one in (folder, folder.parent) if format.claims(one)), None):
            return _step(home, format, named)
    reader = _file_reader(file)
    if not reader and file.name in SIDE_FILES:
        return _from_folder(folder, None, trail)
    if not reader and file.name.endswith(TEXT_SUFFIXES):
        raise NoTensorsError(f"{file} holds no tensors. Open the file or folder that has the weights.", file)
    return CheckpointLocation(folder, folder, file, named), reader or single_file.read


def is_pointer_file(file: File) -> bool:
    """Say whether a file names a step. A `latest` may also be a link to a file of tensors."""
    return file.name in pointers() and not (file.is_local and os.path.islink(file.path) and _file_reader(file))


def links_in(folder: Folder) -> dict[str, str]:
    """Return the links in a folder, each with the path of its target from there."""
    if not folder.is_local:
        return {}
    home = os.path.realpath(str(folder))
    with reading_errors(home), os.scandir(home) as entries:
        return {one.name: os.path.relpath(os.path.realpath(one), home) for one in entries if one.is_symlink()}


def _choose(folder: Folder, names: list[str], trail: _Trail) -> str:
    """Return the step that a link such as `latest` leads to, or else the newest. No link counts as a step."""
    links = links_in(folder)
    for link in sorted(filter(LINK_TO_NEWEST.fullmatch, links), key=natural_key):
        path, target = f"{folder}/{link}", links[link]
        if not os.path.exists(path):
            message = f"{path} links to {target!r}, which is not there. Open one of {some(names[::-1], 8)}."
            raise BadPointerError([Fault("bad-latest", message, path)])
        if link in names and (target in names or link in folder.folders):  # a cache links every file to elsewhere
            trail.pointer = Pointer(path)
            return target if target in names else link
    return _newest(folder, [name for name in names if links.get(name) not in names], trail.notes)


def _file_reader(file: File) -> Reader | None:
    with unless_unreadable():
        if sniffing.container_of(file):
            return single_file.read
        return next((format.read for format in formats() if format.claims_file and format.claims_file(file)), None)
    return None


def _pointed(folder: Folder, file: File) -> str:
    """Follow a pointer file. Two frameworks may keep the same one, and name their folders differently."""
    text = file.text().strip()
    names = [format.pointers[file.name](text) for format in formats() if file.name in format.pointers]
    stems = {name.rstrip(string.digits) for name in folder.folders}  # if its folder is lost, the others show the style
    return max(names, key=lambda name: (name in folder.folders, name.rstrip(string.digits) in stems))


def _from_folder(folder: Folder, tag: str | None, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    for _ in range(MAX_DEPTH + 1):
        incoming = folder.folders.get(INCOMING)
        if incoming and RECORD in incoming.files and (tag not in folder.folders or tag in incoming.folders):
            trail.notes.append(f"A job was stopped while it moved its output into {folder}; {incoming} was opened.")
            folder = incoming
        format, tag = claimant(folder), _tag_in_full(folder, tag)
        if tag not in (None, ITSELF) and (tag != folder.name or tag in folder.folders):
            folder = _child(folder, str(tag))
        elif pointer := next(filter(is_pointer_file, filter(None, map(folder.files.get, pointers()))), None):
            folder = _follow(folder, pointer, trail)
        elif format and (format.pointers or not _tags(folder)):  # a tag has more than the model exported beside it
            if tag or format.pointers or not (later := _later_step(folder, trail.notes)):
                return _step(folder, format)
            folder = later
        elif steps := _tags(folder) or _steps(folder):
            chosen = _choose(folder, steps, trail)
            if beside := [] if _tags(folder) else _weight_files(folder):  # a tag's reader lists its run's files
                trail.notes.append(f"{chosen} was opened, and not {some(beside)}, which {folder} itself holds.")
            folder = folder.folders[chosen]
        else:
            return _lone_file(folder, trail)
        tag = None
    raise CkptlabError(f"{folder} is not a checkpoint. Give the folder of one step.", folder)


def _later_step(folder: Folder, notes: list[str]) -> Folder | None:
    """Return the newest step in `folder`, if the model that lies beside the steps is of an earlier one."""
    steps = _subfolders(folder, _is_numbered_step)
    if not steps:
        return None
    steps.sort(key=lambda name: int(name[len(name.rstrip(string.digits)) :]))
    newest = steps[-1]
    age = final_model.age(_opened(folder), steps, lambda name: _opened(folder.folders[name]))
    own = next((name for name in (*huggingface.ENTRIES, *_weight_files(folder)) if name in folder.files), "a file")
    if age == "earlier":
        notes.append(
            f"The model in {folder} itself is of an earlier step than {newest}, so {newest} was opened. "
            f"For that model, open {own} in that folder."
        )
        return folder.folders[newest]
    if age == "unknown":
        notes.append(
            f"The model in {folder} itself was opened. It is not shown to be that of the newest step, {newest}, and "
            f"may be older. Open {folder.folders[newest]} for that step, or {own} beside it to confirm this model."
        )
    return None


def _is_numbered_step(folder: Folder) -> bool:
    return (
        folder.name[-1] in string.digits
        and are_steps([folder.name])
        and not numbered(folder.name).parts
        and _holds_a_step(folder)
    )


def _opened(folder: Folder) -> CheckpointIndex | None:
    """Read a folder for comparison. A model saved beside a DeepSpeed step stands for it, and has the export's names."""
    with unless_unreadable():
        if format := claimant(folder):
            place, reader = _step(folder, format)
            return run_reader(reader, IndexBuilder(place, parse_hints(None, folder)))
        return read_at(folder, None, None, None)
    return None


def _tags(folder: Folder) -> list[str]:
    """List the subfolders that a pointer file could name."""
    return _subfolders(folder, lambda child: any(format.pointers and format.claims(child) for format in formats()))


def _steps(folder: Folder) -> list[str]:
    return _subfolders(folder, _holds_a_step)


def _holds_a_step(folder: Folder) -> bool:
    return bool(folder.files.keys() & pointers() or claimant(folder) or _tags(folder))


def _subfolders(folder: Folder, accepts: Callable[[Folder], bool]) -> list[str]:
    names = []
    for name, child in folder.folders.items():
        with unless_unreadable():  # one that we may not list is not the one meant
            if not name.startswith(".") and accepts(child):
                names.append(name)
    return names


def _tag_in_full(folder: Folder, tag: str | None) -> str | None:
    """Return the name of the one step that a bare number means, as "9" means global_step9. Leave other tags alone."""
    if not (number := str(tag)).isdecimal() or number in folder.folders:
        return tag
    ending = re.compile(rf".*(?<![0-9])0*{number.lstrip('0') or 0}")
    steps = _subfolders(folder, lambda child: bool(ending.fullmatch(child.name)) and _is_numbered_step(child))
    if not steps and ending.fullmatch(folder.name) and NAMES_A_STEP.fullmatch(folder.name):
        return folder.name
    return steps[0] if len(steps) == 1 else tag


def _child(folder: Folder, tag: str) -> Folder:
    if child := folder.folders.get(tag.rstrip("/")):
        return child
    raise PathNotFoundError(_with_choices(folder, f"{folder} has no tag {tag!r}"), folder, "tag")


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
            "Correct the file, or open the step's own folder."
        )
        return child
    message = _with_choices(folder, f"{pointer} names {named!r:.100}, which is not there")
    raise BadPointerError([Fault("bad-latest", message, str(pointer))])


def _renamed(folder: Folder, old_name: str) -> Folder | None:
    """Find the one folder, outside the numbered series, whose files record the step that `old_name` states."""
    if not (match := NAMES_A_STEP.fullmatch(old_name)):  # its number may be an epoch, or another run's step
        return None
    others = (folder.folders[name] for name in _steps(folder) if name.rstrip(string.digits) != match[1])
    found = [child for child in others if (opened := _opened(child)) and opened.step == int(match[2])]
    return found[0] if len(found) == 1 else None


def _with_choices(folder: Folder, complaint: str) -> str:
    if steps := _steps(folder):
        return f"{complaint}. Open one of {some(steps[::-1], 8)}."
    exported = [name for name in huggingface.ENTRIES if name in folder.files]
    advice = f"open {folder}/{exported[0]} for the weights alone" if exported else "open another checkpoint"
    return f"{complaint}, and no other step is. Restore that folder, or {advice}."


def _newest(folder: Folder, names: list[str], notes: list[str]) -> str:
    """Return the last of one numbered series, whose `names` are in natural order. Otherwise the user must choose."""
    if len(names) == 1:
        return names[0]
    if not are_steps(names):
        raise CkptlabError(f"{folder} holds {len(names)} checkpoints. Open one of {some(names, 8)}.", folder)
    last = folder.folders.get(names[-1])
    # The Trainer keeps no pointer: it resumes from its highest step, whose state it writes last.
    if not (last and TRAINER_STEP.fullmatch(last.name) and "trainer_state.json" in last.files):
        notes.append(f"{folder} holds {len(names)} steps and does not name the newest; {names[-1]} was opened.")
    return names[-1]


def _was_a_step(folder: Folder) -> bool:
    """Say whether a folder has what is saved beside tensors."""
    marks = (*pointers(), *SIDE_FILES)
    return any(name in marks or is_program(file) for name, file in folder.files.items())


def _saves(folder: Folder, names: list[str]) -> list[str]:
    """Return a file for each checkpoint among `names`. A variant, an optimizer or a trainer's state is none."""
    names = [name for name in names if not accounting.is_training_state(name)] or names
    groups: dict[object, list[str]] = {}
    for name in names:
        if re.sub(r"\.[a-z]\w*(\.\w+)$", r"\1", name) not in {*names} - {name}:
            groups.setdefault(numbered(name).save, []).append(name)
    saves = []
    for first, *rest in groups.values():
        while rest and not numbered(first).parts:
            own = {file.name for file in single_file.files_of_model(folder, folder.files[first])}
            if len(own) == 1:  # each file is a model
                saves += rest
                break
            if rest := [name for name in rest if name not in own]:
                saves.append(first)
                first, *rest = rest
        saves.append(first)
    return sorted(saves, key=natural_key)


def _weight_files(folder: Folder) -> list[str]:
    return [name for name, file in folder.files.items() if accounting.may_hold_weights(file)]


def foreign_files(folder: Folder) -> list[str]:
    """List the files that hold a model in a format for which there is no reader."""
    return [name for name, file in folder.files.items() if file.size and accounting.FOREIGN.fullmatch(name)]


def _lone_file(folder: Folder, trail: _Trail) -> tuple[CheckpointLocation, Reader]:
    names = [name for name, file in folder.files.items() if _file_reader(file) or sniffing.evident_damage(file)]
    names = [name for name in names if not accounting.FOREIGN.fullmatch(name)]  # some are zips, as torch's files are
    if names:
        saves = _saves(folder, names)
        if saves[1:] and all(map(accounting.is_training_state, saves)) and not are_steps(saves):
            models = [f"{name}/" for name in _subfolders(folder, lambda child: bool(_weight_files(child)))]
            advice = f"Open one of {some(models, 8)}" if models else "Restore its weights, or use another save"
            raise CkptlabError(f"{folder} holds a trainer's state ({some(saves)}) and no model. {advice}.", folder)
        chosen = _choose(folder, saves, trail)
        own, stem = of_one_save(chosen, names), numbered(chosen).stem
        steps = (name for name in names if numbered(name).stem == stem and not (numbered(name).parts and name in own))
        links = (name for name, target in links_in(folder).items() if name in names and target in names)
        trail.earlier = [folder.files[name] for name in (*steps, *links)]
        return _file_or_its_save(folder, folder.files[chosen], None, trail)  # maybe one rank's
    if foreign := foreign_files(folder):
        cause = f"{folder} holds {some(foreign)}, in a format that is not read"
        raise UnsupportedError(f"{cause}. Save the model as safetensors or with torch.save.", folder)
    contents = [*(f"{name}/" for name in folder.folders), *folder.files]
    found = f"holds {plural(len(contents), 'item')} ({some(contents, 6)})" if contents else "is empty"
    sought = "; ".join([*(format.looks_for for format in formats()), "a single file of tensors"])
    message = (
        f"{folder} is not a checkpoint: it {found}. Looked for: {sought}. Give the folder of a run or of one step."
    )
    if trail.pointer or _was_a_step(folder):
        raise FaultsError([Fault("unreadable", message, str(folder))], trail.pointer)
    raise CkptlabError(message, folder)
