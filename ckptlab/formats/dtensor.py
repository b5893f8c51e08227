"""One torch.save of DTensors or ShardedTensors for each rank, under verl's file names. Each records its place."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.core.topology import MAX_RANKS
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.formats.common.agreement import require_agreement, require_one_series, step_count
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import is_optimizer, scalars_of
from ckptlab.formats.common.state_dicts import storage_ties, tensors_in, unwrapper
from ckptlab.formats.dcp.claims import RANK_FILE
from ckptlab.formats.dcp.degrees import infer_degrees
from ckptlab.formats.dcp.mesh import (
    DTensor,
    is_dtensor,
    is_sharded_tensor,
    parse_dtensor,
    parse_sharded_tensor,
    recorded_degrees,
)
from ckptlab.formats.dcp.metadata import Chunk, TensorEntry
from ckptlab.formats.dcp.placing import place_optimizer, place_weights, trained_names
from ckptlab.formats.dcp.reader import finish
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File
from ckptlab.storage.probes import largest_difference
from ckptlab.storage.tensors import StoredTensor

STEP_FOLDER = re.compile(r"global_step_([0-9]+)")
ROLES = {"model": "weights", "optim": "optimizer", "extra_state": "metadata"}
Held = dict[str, DTensor | StoredTensor]  # what one rank saved


def read(builder: IndexBuilder) -> CheckpointIndex:
    world = _world(builder)
    held = {rank: _weights(builder, saved, file) for rank, (file, saved) in _load(builder, "model", world).items()}
    sharded = {rank: {n: t for n, t in own.items() if isinstance(t, DTensor)} for rank, own in held.items()}
    weights, optimizers = _entries(builder, held), _load(builder, "optim", world)
    is_sharded = any(sharded.values())
    _require_placed(builder, weights, is_sharded)
    builder.table.order(weights)
    for own in held.values():
        for alias, owner in storage_ties({name: _local(tensor) for name, tensor in own.items()}).items():
            builder.table.tie(alias, owner)
            weights.pop(alias, None)

    stages: dict[tuple[str, ...], list[int]] = {}  # each numbers its optimizer's positions from 0
    for rank, own in held.items():
        stages.setdefault(tuple(own), []).append(rank)
    groups: list[Group] = []
    for names, ranks in stages.items():
        candidates = (sharded[ranks[0]] or names) if _only_dtensors(optimizers) else names
        owners = {name: weights[name] for name in candidates if name in weights}
        prefix = f"optimizer.rank{ranks[0]}." if len(stages) > 1 else "optimizer."
        groups += _place_optimizer(builder, prefix, {r: optimizers[r] for r in ranks if r in optimizers}, owners)
    place_weights(builder, weights, groups)

    degrees = recorded_degrees(sharded, world) or infer_degrees(weights, world, trained_names(groups))
    folders = (STEP_FOLDER.fullmatch(folder.name) for folder in (builder.folder, builder.folder.parent))
    step = next((int(match[1]) for match in folders if match), None)
    return finish(builder, "dtensor", weights, groups, degrees, _values(builder, world), step)


def _world(builder: IndexBuilder) -> int:
    worlds = {file: int(match[2]) for match, file in builder.folder.matching(RANK_FILE)}
    require_one_series(builder, "world sizes", worlds)
    if not 0 < (world := max(worlds.values())) <= MAX_RANKS:
        raise DamagedError(f"{builder} has files of world size {world}, which no job has. Restore their names.")
    return world


def _load(builder: IndexBuilder, part: str, world: int) -> dict[int, tuple[File, Any]]:
    """Each rank's file of this part, and its contents. A part that no rank saved is not missing."""
    names = [f"{part}_world_size_{world}_rank_{rank}.pt" for rank in range(world)]
    files = {rank: builder.folder.files[name] for rank, name in enumerate(names) if name in builder.folder.files}
    for rank, name in enumerate(names):
        if files and rank not in files:
            builder.missing(name, rank)
    loaded = builder.load_all([(file, rank) for rank, file in files.items()], ROLES[part])
    return {rank: (file, saved) for (rank, file), saved in zip(files.items(), loaded, strict=True) if saved is not None}


def _held(state: Mapping[str, Any], file: File) -> Held:
    held: Held = {}
    for key, value in state.items():
        if is_dtensor(value):
            held[key] = parse_dtensor(value, f"{file}: {key!r}")
        elif is_sharded_tensor(value):
            held[key] = parse_sharded_tensor(value, file, f"{file}: {key!r}")
        else:
            held |= tensors_in({key: value}, file)
    return held


def _weights(builder: IndexBuilder, saved: Any, file: File) -> Held:
    held = _held(fields(saved), file)
    rename = unwrapper(held, builder)
    return {rename(name): tensor for name, tensor in held.items()}


def _local(tensor: DTensor | StoredTensor) -> StoredTensor:
    return tensor.local if isinstance(tensor, DTensor) else tensor


def _entries(builder: IndexBuilder, held: Mapping[int, Held]) -> dict[str, TensorEntry]:
    """Gather the ranks' tensors by name. A plain tensor is taken as a copy of the whole."""
    entries: dict[str, TensorEntry] = {}
    seen: set[object] = set()
    for rank, own in held.items():
        for name, tensor in own.items():
            local = _local(tensor)
            if isinstance(tensor, DTensor):
                whole, offset, size = tensor.shape, tensor.offset, tensor.size
            else:
                whole, offset, size = local.shape, (0,) * len(local.shape), local.shape
            entry = entries.setdefault(name, TensorEntry(local.dtype, whole, []))
            fits = local.shape == size or not (local.numel or all(size))  # an empty share may have any shape
            if not fits or (entry.dtype, entry.shape) != (local.dtype, whole):
                file = local.record.file
                message = f"{file} holds {name!r} as {local!r}, which is not its share of {entry.dtype} {entry.shape}."
                builder.fault("foreign-file", f"{message} It may belong to another save.", file, rank, name)
                continue
            entry.chunks.append(Chunk(offset, size, rank, local, (name, offset, size) in seen))
            seen.add((name, offset, size))
    return entries


def _require_placed(builder: IndexBuilder, weights: Mapping[str, TensorEntry], is_sharded: bool) -> None:
    for name, entry in weights.items():
        copies = [chunk.tensor for chunk in entry.chunks if chunk.tensor]
        if "flat_param" in name or (not is_sharded and len(entry.shape) > 1 and largest_difference(copies)):
            raise UnsupportedError(
                f"{builder} holds {name!r} as a tensor of each rank's own, as FSDP's LOCAL_STATE_DICT does, and "
                "nothing says where each belongs. Save a sharded or a full state dict."
            )


def _only_dtensors(optimizers: Mapping[int, tuple[File, Any]]) -> bool:
    """Whether every trained parameter is a DTensor, so that no plain tensor takes a position."""
    states = (fields(fields(saved).get("state")).values() for _, saved in optimizers.values())
    values = (value for own in states for state in own for value in fields(state).values())
    return not any(isinstance(value, StoredTensor) and value.shape for value in values)


def _place_optimizer(
    builder: IndexBuilder, prefix: str, by_rank: Mapping[int, tuple[File, Any]], weights: Mapping[str, TensorEntry]
) -> list[Group]:
    if not by_rank:
        return []
    require_agreement(builder, "a step count of", {file: _step_count(saved) for file, saved in by_rank.values()})
    held = {rank: _held(_states(saved), file) for rank, (file, saved) in by_rank.items() if is_optimizer(saved)}
    if not any(isinstance(tensor, DTensor) for own in held.values() for tensor in own.values()) and len(by_rank) > 1:
        for rank, (_, saved) in by_rank.items():  # FSDP 1 keeps flat buffers, each rank its own
            builder.place_unnamed(f"optimizer.rank{rank}", saved, rank)
        held = {}
    first = next(iter(by_rank.values()))[1]
    groups = plain(first["param_groups"]) if is_optimizer(first) else []
    states = scalars_of(_states(first)) if is_optimizer(first) else {}
    tensors = _entries(builder, held)
    return place_optimizer(builder, prefix, tensors, groups, weights if held else {}, states, ordered=True).groups


def _step_count(optimizer: Any) -> int | None:
    states = fields(fields(optimizer).get("state")).values()
    return step_count(fields(next(iter(states), None)).get("step"))


def _states(optimizer: Any) -> dict[str, Any]:
    states = fields(fields(optimizer)["state"]).items()
    return {f"{key}.{state}": value for key, own in states for state, value in fields(own).items()}


def _values(builder: IndexBuilder, world: int) -> dict[str, Any]:
    """The first rank's scheduler and random state, and the settings that verl keeps beside them."""
    values = builder.side_files(["fsdp_config", "lora_train_meta"])
    extras = builder.folder.matching(re.compile(rf"extra_state_world_size_{world}_rank_([0-9]+)\.pt"))
    for match, file in extras:
        builder.note(file, "metadata", int(match[1]))
    if extras:
        values |= plain(fields(builder.load(extras[0][1], "metadata", int(extras[0][0][1]))))
    if config := builder.folder.find("huggingface/config.json"):
        values["config"] = builder.load(config, "metadata", parse=File.json)
    return values
