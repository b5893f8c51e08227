"""Reading a DCP folder, or the Trainer's step, which has one for the model and one for the optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, Group, Training
from ckptlab.core.table import UNNAMED, WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.settings import STEP_KEYS, model_facts
from ckptlab.formats.common.side_files import read_side_files
from ckptlab.formats.common.state_dicts import EXTRA_STATE, storage_ties
from ckptlab.formats.dcp import contents as saved
from ckptlab.formats.dcp import megatron_fsdp
from ckptlab.formats.dcp.claims import TRAINER_MODEL, TRAINER_OPTIMIZER, is_dcp
from ckptlab.formats.dcp.degrees import Degrees, infer_degrees
from ckptlab.formats.dcp.framework_state import DcpState
from ckptlab.formats.dcp.metadata import Blob, Metadata, TensorEntry, read_metadata
from ckptlab.formats.dcp.placing import (
    Entries,
    is_cut,
    place_entry,
    place_optimizer,
    place_weights,
    tie_copies,
    trained_names,
)
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.dtypes import main_dtype

RUN_KEYS = ("train_state", "trainer_state", "meta", "app")  # where scripts keep their step count


def read(builder: IndexBuilder) -> CheckpointIndex:
    parts, metadata = _parts(builder), Metadata()
    for part in parts.values():
        metadata.tensors |= part.tensors
        metadata.blobs |= part.blobs
        metadata.paths |= part.paths
        metadata.files = metadata.files or part.files
        metadata.ranks = max(metadata.ranks, part.ranks)
    index, places = read_chunks(builder, "dcp", megatron_fsdp.joined(metadata))
    return replace(index, framework_state=DcpState(builder.folder, parts, places))


def _parts(builder: IndexBuilder) -> dict[str, Metadata]:
    if is_dcp(builder.folder):
        return {"": read_metadata(builder)}
    folders, roles = builder.folder.folders, {TRAINER_MODEL: "weights", TRAINER_OPTIMIZER: "optimizer"}
    if others := [name for name in folders if name not in roles and is_dcp(folders[name])]:
        builder.assume(f"The first model and optimizer are read, not {some(others)}. Open such a folder to read it.")
    return {f"{name}/": read_metadata(builder, folders[name], role) for name, role in roles.items() if name in folders}


def read_chunks(
    builder: IndexBuilder, format: str, metadata: Metadata
) -> tuple[CheckpointIndex, dict[str, tuple[str, str]]]:
    """Also gives the name and state of each key that is in the table."""
    contents = saved.sort_keys(builder, metadata)
    if not (metadata.tensors or builder.faults):
        raise UnsupportedError(
            f"{builder} lists no tensors, only pickled values ({some(list(metadata.blobs))}), as a nested state dict "
            "saved with flatten_state_dict=False does. Load it with torch and save it with the default planner."
        )
    builder.table.order(contents.weights)
    weights, groups = _without_aliases(builder, contents.weights), list[Group]()
    places = {key: (name, WEIGHT) for name, key in contents.keys.items()}
    for prefix, optimizer in contents.optimizers.items():
        param_groups = _parameter_groups(saved.load_values(builder, optimizer.settings))
        placed = place_optimizer(
            builder, prefix, optimizer.tensors, param_groups, weights, optimizer.values, ordered=bool(metadata.paths)
        )
        groups += placed.groups
        places |= placed.places
    place_weights(builder, weights, groups)
    for key, item in contents.rest.items():
        if isinstance(item, TensorEntry) and item.shape:
            place_entry(builder, key, UNNAMED, item)
            places[key] = key, UNNAMED
    if not contents.optimizers:
        for file, rank in metadata.files.items():
            builder.note(file, "weights", rank if rank >= 0 else None)
    degrees = infer_degrees(weights, metadata.ranks, trained_names(groups))
    return finish(builder, format, weights, groups, degrees, _values(builder, contents, metadata)), places


def _without_aliases(builder: IndexBuilder, weights: Entries) -> Entries:
    """Keys that point at the same chunks are tied. torch stores a tie twice, but our writer does not."""
    firsts = {name: piece for name, entry in weights.items() if (piece := saved.first_piece(entry))}
    ties = {
        alias: owner
        for alias, owner in storage_ties(firsts).items()
        if _stored(weights[alias]) == _stored(weights[owner])
    }
    for alias, owner in ties.items():
        builder.table.tie(alias, owner)
    return {name: entry for name, entry in weights.items() if name not in ties}


def _stored(entry: TensorEntry) -> object:
    return entry.shape, [(chunk.offset, chunk.tensor and chunk.tensor.identity) for chunk in entry.chunks]


def _parameter_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """torch's `param_groups`. torchtitan saves each parameter's settings instead: equal ones then make a group."""
    by_key: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        owner, _, setting = key.rpartition(".")
        by_key.setdefault(owner, {})[setting] = value
    whole = by_key.pop("", {}).get("")  # early releases keep the list in one piece
    if whole or all("params" in group for group in by_key.values()):
        return whole or list(by_key.values())
    groups: dict[str, dict[str, Any]] = {}
    for name, own in by_key.items():
        if not name.isdecimal():  # a numbered group whose `params` are lost
            own.pop("param_names", None)
            groups.setdefault(repr(own), own | {"params": []})["params"].append(name)
    return list(groups.values())


def _values(builder: IndexBuilder, contents: saved.DcpContents, metadata: Metadata) -> dict[str, Any]:
    """What was saved beside the weights. Of the step counts, one for each parameter, only the first is read."""
    shown = {key: item for key, item in contents.rest.items() if EXTRA_STATE not in key}
    values = saved.nest(saved.load_values(builder, shown, saved.MAX_BLOB_BYTES), metadata.paths)
    for optimizer in contents.optimizers.values():
        states: dict[str, Blob | TensorEntry] = {**optimizer.tensors, **optimizer.values}
        counts = [item for key, item in states.items() if key.endswith(".step")]
        if counts:
            values = saved.load_values(builder, {"optimizer_step": counts[0]}) | values
    if file := builder.folder.files.get("meta.pt"):  # Lightning's
        values["meta"] = plain(builder.load(file, "metadata"))
    return values


def finish(
    builder: IndexBuilder,
    format: str,
    weights: Entries,
    groups: Sequence[Group],
    degrees: Degrees,
    values: Mapping[str, Any],
    step: int | None = None,
) -> CheckpointIndex:
    metadata = {**values, **read_side_files(builder)}
    tie_copies(builder, weights, trained_names(groups), metadata.get("config"))
    groups = [group._replace(names=tuple(dict.fromkeys(map(builder.table.owner, group.names)))) for group in groups]
    builder.cuts |= degrees.cuts
    shards, dp, trained = degrees.shards, degrees.topology.dp, trained_names(groups)
    is_fsdp = bool(shards and shards > 1)
    # FSDP cuts every parameter, so what it leaves whole and does not train is a buffer.
    whole = [name for name, entry in weights.items() if not is_cut(entry) and name not in trained]
    buffers = [name for name in whole if (is_fsdp and trained) or "float" not in weights[name].dtype]
    config = {"dp_shard": shards, "dp_replicate": dp // shards if dp else None} if shards and is_fsdp else {}
    return builder.finish(
        format,
        topology=degrees.topology,
        coordinates=degrees.coordinates,
        step=first_whole([metadata, *map(metadata.get, RUN_KEYS)], STEP_KEYS) if step is None else step,
        metadata=metadata,
        model=model_facts(builder.hints, metadata.get("config"), metadata.get("args")),
        training=Training(
            framework="fsdp" if is_fsdp else None,
            config=config,
            dtype=main_dtype((entry.dtype, math.prod(entry.shape)) for entry in weights.values()),
            groups=groups,
            buffers=frozenset(buffers),
        ),
    )
