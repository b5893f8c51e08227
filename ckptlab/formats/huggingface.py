"""Hugging Face folders: a model in one file or in shards, a PEFT adapter, and what the Trainer adds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, LostTensor, Training
from ckptlab.core.table import WEIGHT
from ckptlab.errors import damaged, unless_unreadable
from ckptlab.formats import provenance
from ckptlab.formats.common.index_builder import Format, IndexBuilder
from ckptlab.formats.common.positional import is_optimizer, place_optimizer
from ckptlab.formats.common.settings import model_facts
from ckptlab.formats.common.side_files import read_side_files
from ckptlab.formats.common.state_dicts import (
    Tensors,
    note_placeholders,
    place_whole,
    tensors_in,
    tie_dropped_names,
    unwrapped,
)
from ckptlab.models.ties import tied_names
from ckptlab.storage.containers import safetensors
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.probes import begin_alike

# In the order in which from_pretrained looks for them.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
ENTRIES = tuple(entry for name in WEIGHT_FILES for entry in (name, f"{name}.index.json"))
INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
SHARD = re.compile(r"(?!shard-)(.+)-([0-9]{5})-of-([0-9]{5})\.(safetensors|bin)")
VARIANT = re.compile(r"(.+)\.index\.\w+\.json|.+\.\w+-[0-9]{5}-of-.+")
# What else a LoRA run trained, as LLaVA, its descendants and LongLoRA save it.
BESIDE_AN_ADAPTER = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin")
OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")  # the second is Accelerate's, and the Trainer's under FSDP


def _entry(folder: Folder) -> File | None:
    """Return the file that `from_pretrained` would start from. It takes a variant only when asked."""
    if name := next((name for name in ENTRIES if name in folder.files), None):
        return folder.files[name]
    others = [file for pattern in (INDEX, SHARD) for _, file in folder.matching(pattern)]
    entry = min(others, key=lambda file: bool(VARIANT.fullmatch(file.name)), default=None)
    if entry and (variant := VARIANT.fullmatch(entry.name)) and variant[1]:
        return folder.files.get(variant[1], entry)
    return entry


def _adapter(folder: Folder) -> File | None:
    return next((folder.files[name] for name in ENTRIES if name.startswith("adapter_") and name in folder.files), None)


def _named_entry(folder: Folder, named: File) -> File | None:
    """Return the weights that the user means by an index, one of its shards, or an adapter's config."""
    if named.name == "adapter_config.json":
        return _adapter(folder) or _entry(folder)
    for _, index in folder.matching(INDEX):
        with unless_unreadable():
            if index.name == named.name or named.name in fields(index.json().get("weight_map")).values():
                return index
    return folder.files.get(named.name, named)


def read(builder: IndexBuilder) -> CheckpointIndex:
    metadata = read_side_files(builder)
    entry = _named_entry(builder.folder, builder.named) if builder.named else _entry(builder.folder)
    assert entry is not None
    files, listed = _weight_files(builder, entry)
    if ".bin" in entry.name:
        metadata |= builder.side_files([provenance.KEY])
    weights: Tensors = {}
    expected = defaultdict[str, list[str]](list)
    for name, home in listed.items():
        expected[home.path].append(name)
    ordered = len(files) == 1  # safetensors sorts the names, and shards are filled in any order
    for file, saved in zip(files, builder.load_all([(file, 0) for file in files], "weights"), strict=True):
        if isinstance(saved, safetensors.TensorDict):
            ordered = False
            tie_dropped_names(builder, saved)
            metadata |= provenance.decoded(saved.metadata)
        if saved is not None:
            weights |= _checked(builder, file, tensors_in(saved, file), weights, listed, expected[file.path])
    builder.losses += [LostTensor(name, WEIGHT) for name in listed if name not in weights]
    if entry.name.startswith("adapter_"):
        for file in filter(None, map(builder.folder.files.get, BESIDE_AN_ADAPTER)):
            if (saved := builder.load(file, "weights", 0)) is not None:
                weights = tensors_in(saved, file) | weights
    weights = unwrapped(weights, builder)
    note_placeholders(builder, entry, weights)
    owners = place_whole(builder, weights)
    _tie_by_config(builder, metadata.get("config", {}), weights)
    _skip_known(builder, entry)

    groups = []
    if file_of_optimizer := next(filter(None, map(builder.folder.files.get, OPTIMIZER_FILES)), None):
        saved = builder.load(file_of_optimizer, "optimizer", 0)
        if is_optimizer(saved):
            owners = {name: weight for name, weight in owners.items() if builder.table.owner(name) == name}
            kind = metadata.get("config", {}).get("model_type")
            groups = place_optimizer(builder, "optimizer", saved, owners, ordered=ordered, model_type=kind)
        else:
            builder.place_unnamed("optimizer", saved)
    elif "scheduler" in metadata:  # the Trainer saves both or neither
        text = (
            f"{builder}/optimizer.pt is not there, so this is read as weights alone. A resume starts a new optimizer."
        )
        builder.assume(text, optimizer_only=True)
    return builder.finish(
        "peft" if entry.name.startswith("adapter_") else "huggingface",
        step=first_whole([metadata.get("trainer_state")], ["global_step"]),
        metadata=metadata,
        model=model_facts(builder.hints, metadata.get("config")),
        training=Training(groups=groups),
    )


def _skip_known(builder: IndexBuilder, entry: File) -> None:
    """Explain the other weights that Hugging Face's own tools leave in a folder."""
    if copy := builder.folder.files.get("pytorch_model_fsdp.bin"):
        builder.skip(copy, "it is the copy of the model that the Trainer keeps for FSDP")
    for name, file in builder.folder.files.items() if builder.named else ():
        if name in WEIGHT_FILES or SHARD.fullmatch(name):
            builder.skip(file, f"{entry.name} was asked for")
    adapter = _adapter(builder.folder)
    if adapter and not entry.name.startswith("adapter_"):
        builder.skip(adapter, "it is an adapter")
        builder.assume(
            f"The model in {entry.name} is read without the adapter in {adapter.name}, which from_pretrained would "
            f"apply. For the tuned model, open {builder.folder}/adapter_config.json and merge it with "
            "lora='fold' and this folder as base.",
            hint="lora",
        )


def _weight_files(builder: IndexBuilder, entry: File) -> tuple[list[File], dict[str, File]]:
    """The files to read, and the file that an index names for each tensor."""
    weight_map: Mapping[str, str] = {}
    if INDEX.fullmatch(entry.name):
        builder.note(entry, "metadata")
        weight_map = entry.json().get("weight_map", {})
        if not (weight_map and isinstance(weight_map, dict) and all(isinstance(v, str) for v in weight_map.values())):
            raise damaged(entry, "has no usable weight_map")
        names = sorted(set(weight_map.values()))
    elif shard := SHARD.fullmatch(entry.name):
        names = [f"{shard[1]}-{number + 1:05d}-of-{shard[3]}.{shard[4]}" for number in range(int(shard[3]))]
    else:
        names = [entry.name]
    found = {name: file for name in names if (file := builder.folder.find(name, entry))}
    others = [file for _, file in builder.folder.matching(SHARD)]
    if not found and (others := [file for file in others if file.name.split("-")[0] == names[0].split("-")[0]]):
        message = (
            f"{entry} names {some(names, 2)}, and none is there. It may be left from another save. To read the "
            f"shards that are there, open {others[0]}."
        )
        builder.fault("foreign-file", message, entry)
    for name in names:
        if name not in found:
            builder.missing(name)
            builder.losses += [LostTensor(tensor, WEIGHT) for tensor, home in weight_map.items() if home == name]
    return list(found.values()), {tensor: found[name] for tensor, name in weight_map.items() if name in found}


def _checked(
    builder: IndexBuilder, file: File, tensors: Tensors, earlier: Tensors, listed: Mapping[str, File], own: list[str]
) -> Tensors:
    """Return the tensors of `file` that count: not those that the index puts elsewhere. It puts `own` here."""
    if absent := [name for name in own if name not in tensors]:
        message = f"{file} lacks {some(absent)}, which the index says it holds. It may belong to another save."
        builder.fault("foreign-file", message, file, name=absent[0])
    kept = tensors
    if absent or len(own) < len(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if listed.get(name, file) is file}
    if twice := [name for name in kept if name in earlier]:
        message = f"{file} holds {some(twice)}, as another shard does. Remove the shards of other saves."
        builder.fault("foreign-file", message, file, name=twice[0])
    return kept


def _tie_by_config(builder: IndexBuilder, config: Mapping[str, Any], weights: Tensors) -> None:
    """safetensors files leave a tied head out, and only the config says so. FSDP saves it as a second copy."""
    for alias, owner in tied_names(config, weights).items():
        if alias not in weights:
            builder.table.tie(alias, owner)
        elif builder.hints.ties is None and begin_alike(weights[alias], weights[owner]):
            builder.tie_copy(alias, owner, [(weights[alias], weights[owner])])


FORMAT = Format(
    "Hugging Face's model.safetensors, pytorch_model.bin, their index, or an adapter",
    lambda folder: _entry(folder) is not None,
    read,
    member=re.compile(f"{INDEX.pattern}|{SHARD.pattern}|adapter_config\\.json"),
    order=150,
)
