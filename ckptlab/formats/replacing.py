"""What a new output means for the files that are already in its folder: which are stale, and which are in its way."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator

from ckptlab.basics.units import some
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabError, unless_unreadable
from ckptlab.formats import huggingface
from ckptlab.formats.dcp.metadata import METADATA
from ckptlab.formats.deepspeed import names as deepspeed
from ckptlab.formats.megatron import names as megatron
from ckptlab.formats.registry import formats, is_rank_file, pointers
from ckptlab.storage.folders import Folder

WEIGHTS = r"(model|pytorch_model)(-[0-9]{5}-of-[0-9]{5})?\.(safetensors|bin)(\.index\.json)?"
DCP = r"\.metadata|__[0-9]+_[0-9]+\.distcp"
# The files of one save, whose number depends on the layout. Paths with the same pattern and `save` belong together.
SAVES = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<save>)({WEIGHTS}|rescue\.json)",
        rf"(?P<save>(.+/)?)({DCP})",
        rf"(?P<save>[^/]+/(model/)?)((?=[^/]+$){deepspeed.ANY.pattern}|zero/([^/]+/\w+|optimizer_state)\.pt)",
        rf"(?P<save>(iter_[0-9]+|release)/)({DCP}|common\.pt|metadata\.json"
        rf"|{megatron.RANK_FOLDER.pattern}/(model_optim_rng|distrib_optim)\.pt)",
        r"(?P<save>[^/]+?)(_mp_rank_[0-9]+)?_trainer_state\.pth",
        r"(?P<save>)rng_state(_[0-9]+)?\.pth",
    )
]
# What a loader takes up if it finds it beside the weights.
READ_WITH_WEIGHTS = ("optimizer.pt", "optimizer_0", "adapter_config.json")


def seals_among(files: Iterable[OutputFile]) -> list[str]:
    """Return the files of an output that must be written last, in order."""
    names = [file.name for file in files]
    seals = (*huggingface.ENTRIES, METADATA, *pointers())  # without one, the other files do not pass for a checkpoint
    return [name for seal in seals for name in names if posixpath.basename(name) == seal]


def stale_files(names: Collection[str], out: Folder) -> list[str]:
    """Return the files in `out` that an output of these `names` outdates, and does not itself write.

    Refuse if something that stays would be read as part of that output, or in its place.
    """
    written, saves = set(names), {save for name in names for save in _saves_of(name)}
    tops = {name.partition("/")[0] for name in names}
    inner = (file for top in tops & out.folders.keys() for file in out.folders[top].walk())
    others = {str(out.relative(file)) for file in (*out.files.values(), *inner)} - written
    stale = {name for name in others if saves.intersection(_saves_of(name))}
    if rivals := sorted(set(_rivals(written, others - stale, out))):
        raise CkptlabError(
            f"{out} holds {some(rivals)}, which would be read with the new output or in its place. Overwriting "
            "replaces only an output of the same kind. Choose another folder, or move that away."
        )
    return sorted(stale)


def _saves_of(name: str) -> list[tuple[re.Pattern[str], str]]:
    return [(pattern, match["save"]) for pattern in SAVES if (match := pattern.fullmatch(name))]


def _rivals(written: set[str], staying: set[str], out: Folder) -> Iterator[str]:
    """Yield the paths that a reader of `out` would take up, though they are not the new output's."""
    yield from staying.intersection(pointers())
    homes = {posixpath.dirname(name) for name in written if _holds_tensors(name)}
    is_run = not written.isdisjoint(pointers())
    is_model = not is_run and not any(name.endswith(".metadata") for name in written)
    for name in staying:
        # A model that was exported beside a training checkpoint is passed over.
        is_export = name in huggingface.ENTRIES or huggingface.SHARD.fullmatch(name)
        if posixpath.dirname(name) in homes and _holds_tensors(name) and (is_model or not is_export):
            yield name
    if is_run:  # its pointer leads past everything else
        return
    tops = {name.partition("/")[0] for name in written}
    yield from (name for name in READ_WITH_WEIGHTS if name not in tops and (name in out.files or name in out.folders))
    for name in out.folders.keys() - tops:
        with unless_unreadable():
            if not name.startswith(".") and any(one.pointers and one.claims(out.folders[name]) for one in formats()):
                yield name
    if is_model:  # every other format comes before it
        yield from (one.looks_for for one in formats() if one is not huggingface.FORMAT and one.claims(out))


def _holds_tensors(path: str) -> bool:
    name = posixpath.basename(path)
    return name in huggingface.ENTRIES or (is_rank_file(name) and name != megatron.BACKEND_FILE)
