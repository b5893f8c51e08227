"""What a new output means for the files that are already in its folder: which are stale, and which are in its way."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from ckptlab.basics.units import some
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabError, unless_unreadable
from ckptlab.formats import huggingface
from ckptlab.formats.common.serving_files import CHAT_TEMPLATES, LOADED, VOCABULARY
from ckptlab.formats.common.side_files import TRAINER_STATE
from ckptlab.formats.dcp.claims import METADATA, SIDE_FILE, TRAINER_MODEL, TRAINER_OPTIMIZER
from ckptlab.formats.deepspeed import names as deepspeed
from ckptlab.formats.megatron import names as megatron
from ckptlab.formats.output import json_file
from ckptlab.formats.registry import formats, is_rank_file, pointers
from ckptlab.formats.weight_files import FILE_NAMES
from ckptlab.storage.containers import safetensors, zips
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

NUMBER = r"-[0-9]{5}-of-[0-9]{5}"
WEIGHTS = rf"(model({NUMBER})?\.safetensors|pytorch_model({NUMBER})?\.bin)(\.index\.json)?"
DCP = r"\.metadata|__[0-9]+_[0-9]+\.distcp"
# The files of one save, whose number depends on the layout. Paths with the same pattern and `save` belong together.
SAVES = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<save>)({WEIGHTS}|rescue\.json|ckptlab\.json)",
        rf"(?P<save>(.+/)?)({DCP})",
        rf"(?P<save>[^/]+/(model/)?)((?=[^/]+$){deepspeed.ANY.pattern}|zero/([^/]+/\w+|optimizer_state)\.pt)",
        rf"(?P<save>(iter_[0-9]+|release)/)({DCP}|common\.pt|metadata\.json"
        rf"|{megatron.RANK_FOLDER.pattern}/(model_optim_rng|distrib_optim)\.pt)",
        r"(?P<save>[^/]+?)(_mp_rank_[0-9]+)?_trainer_state\.pth",
        r"(?P<save>)rng_state(_[0-9]+)?\.pth",
    )
]
ADAPTER, ADAPTER_CONFIG = FILE_NAMES["adapter"], "adapter_config.json"
TRAINER_PARTS = {TRAINER_MODEL, TRAINER_OPTIMIZER}
READ_WITH_WEIGHTS = {"optimizer.pt", ADAPTER_CONFIG, *TRAINER_PARTS}  # a loader takes these up if it finds them
# Any `.model` may be a vocabulary, but only the usual ones are surely so.
REPLACED_WITH_A_TOKENIZER = re.compile(
    rf"(?!.*\.model$)({LOADED.pattern})|(tokenizer|spiece|tiktoken|sentencepiece\.bpe)\.model"
)


def seals_among(files: Iterable[OutputFile]) -> list[str]:
    """Return the files of an output that must be written last, in order."""
    names = [file.name for file in files]
    seals = (*huggingface.ENTRIES, METADATA, *pointers())  # without one, the other files do not pass for a checkpoint
    return [name for seal in seals for name in names if posixpath.basename(name) == seal]


def stale_files(names: Collection[str], out: Folder, warn: Callable[[str], None]) -> list[str]:
    """Return the files in `out` that an output of these `names` outdates, and does not itself write.

    Refuse if something that stays would be read as part of that output, or in its place; `warn` if it may be meant.
    """
    written, saves = set(names), {save for name in names for save in _saves_of(name)}
    tops = {name.partition("/")[0] for name in names}
    there = _files(out, tops)
    stale = {name for name in there.keys() - written if saves.intersection(_saves_of(name))}
    rest = out.without(written | stale)
    if rivals := _rivals(written, tops, rest):
        own = next((one for one in _own_outputs(rest) if not _rivals(written, tops, rest.without(one))), set())
        stale, rivals = stale | own, [] if own else rivals
    is_replacing = any(map(_holds_tensors, stale | (written & there.keys())))
    if any(map(VOCABULARY.fullmatch, written)):  # two tokenizers must not mix
        tokenizer = set(filter(REPLACED_WITH_A_TOKENIZER.fullmatch, _files(rest, [CHAT_TEMPLATES])))
        if is_replacing and not _steps(out.without(written | stale)):
            stale |= tokenizer
        else:
            rivals += sorted(tokenizer)
    if rivals:
        raise CkptlabError(
            f"{out} holds {some(rivals, 8)}, which would be read with the new output or in its place. That cannot be "
            "shown to be one earlier output of ckptlab, so it is not replaced. Choose another folder, or move it away.",
            out,
        )
    kept = [
        name
        for name in rest.without(stale).files
        if REPLACED_WITH_A_TOKENIZER.fullmatch(name) or SIDE_FILE.fullmatch(name)
    ]
    if kept and is_replacing:
        warn(f"{out} keeps {some(kept, 8)}, which will be read with the new weights. Remove any that is the old ones'.")
    return sorted(stale)


def _saves_of(name: str) -> list[tuple[re.Pattern[str], str]]:
    return [(pattern, match["save"]) for pattern in SAVES if (match := pattern.fullmatch(name))]


def _files(out: Folder, folders: Iterable[str]) -> dict[str, File]:
    inner = (file for name in folders if name in out.folders for file in out.folders[name].walk())
    return {str(out.relative(file)): file for file in (*out.files.values(), *inner)}


def _steps(out: Folder) -> set[str]:
    """Return the subfolders that a pointer could name."""
    steps = set()
    for name, folder in out.folders.items():
        with unless_unreadable():
            if not name.startswith(".") and any(one.pointers and one.claims(folder) for one in formats()):
                steps.add(name)
    return steps


def _rivals(written: set[str], tops: set[str], rest: Folder) -> list[str]:
    """Return the paths in `rest`, which is what stays, that a reader would take up with the new output."""
    rivals, is_run = rest.files.keys() & pointers(), not written.isdisjoint(pointers())
    is_model = not is_run and not any(name.endswith(METADATA) for name in written)
    homes = {posixpath.dirname(name) for name in written if _holds_tensors(name)}
    there = {*rest.files, *rest.folders}
    if is_run:  # its pointer leads past a model and other steps, but DCP's loaders follow no pointer
        rivals |= {name for name in there if name in TRAINER_PARTS or re.fullmatch(DCP, name)}
        if TRAINER_STATE in written:  # under another backend the Trainer would resume old tensors at the new step
            rivals |= (READ_WITH_WEIGHTS - {ADAPTER_CONFIG}) & there
    else:
        homes.add("")
        rivals |= ((READ_WITH_WEIGHTS & there) | _steps(rest)) - tops
    for name in _files(rest, tops):
        # A model that was exported beside a training checkpoint is passed over.
        is_export = name in huggingface.ENTRIES or huggingface.SHARD.fullmatch(name)
        if posixpath.dirname(name) in homes and _holds_tensors(name) and (is_model or not is_export):
            rivals.add(name)
    if is_model and not rivals:  # every other format comes before it
        return [one.looks_for for one in formats() if one is not huggingface.FORMAT and one.claims(rest)]
    return sorted(rivals)


def _own_outputs(out: Folder) -> Iterator[set[str]]:
    """Yield the files of the training checkpoint in `out`, then of the merged model, as far as ckptlab wrote them."""
    steps = _steps(out)
    files = _files(out, steps | TRAINER_PARTS)
    merged = {name for name in files if SAVES[0].fullmatch(name) or name == ADAPTER}
    trained = {name for name in files.keys() - merged if _saves_of(name) and not name.endswith(".pth")}
    is_one = len({top if (top := name.partition("/")[0]) in steps else "" for name in trained}) == 1
    settings = {ADAPTER_CONFIG} if ADAPTER in merged else set()
    for names, marks in ((trained if is_one else set(), set(pointers())), (merged, settings)):
        if _is_ours({name: files[name] for name in names}, files.get(ADAPTER_CONFIG)):
            yield names | (files.keys() & marks)


def _is_ours(files: Mapping[str, File], adapter_config: File | None) -> bool:
    """Say whether every file of tensors is laid out as only ckptlab does it. One shard speaks for its set."""
    shown: dict[str, bool] = {}
    for name in (name for name in files if not name.endswith((".json", METADATA))):
        key = re.sub("-[0-9]{5}-of-", "", name) if name.endswith(".safetensors") else name
        shown.setdefault(key, False)
        with unless_unreadable():
            shown[key] |= (
                safetensors.is_ours(files[name]) if name.endswith(".safetensors") else zips.is_ours(files[name])
            )
            if name == ADAPTER and adapter_config and "inference_mode" not in (config := adapter_config.json()):
                # PEFT always saves that key, and ends without a newline.
                shown[key] |= [adapter_config.text().encode()] == json_file(name, config).segments
    return bool(shown) and all(shown.values())


def _holds_tensors(path: str) -> bool:
    name = posixpath.basename(path)
    return name in huggingface.ENTRIES or (is_rank_file(name) and name != megatron.BACKEND_FILE)
