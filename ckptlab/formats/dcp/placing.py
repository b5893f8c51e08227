"""Putting chunked tensors into the table: weights, and optimizer state that is keyed by name or by position."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckptlab.core.index import Group
from ckptlab.core.regions import Shape
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, Role, TensorInfo
from ckptlab.errors import unless_unreadable
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import OptimizerState, ParameterState, find_order, group_settings, scalars_of
from ckptlab.formats.common.state_dicts import unwrapper
from ckptlab.formats.dcp.contents import SMALL_BLOB_BYTES, first_piece, load_values
from ckptlab.formats.dcp.metadata import Blob, TensorEntry
from ckptlab.models.family import architecture_of
from ckptlab.models.layers import EMBEDDING_NAME, HEAD_NAME
from ckptlab.models.ties import tied_names
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.probes import begin_alike
from ckptlab.storage.tensors import StoredTensor

Entries = Mapping[str, TensorEntry]


class Placed(NamedTuple):
    groups: list[Group]
    places: dict[str, tuple[str, str]]  # the name and state that each key was given


def place_entry(builder: IndexBuilder, name: str, state: str, entry: TensorEntry, repeats: Role = Role.REPLICA) -> None:
    """Lost chunks stay absent, so that reading the tensor fails."""
    record, roles = builder.record, (Role.PRIMARY, repeats)
    boxes = (
        (chunk.offset, chunk.size, one.strides, roles[chunk.repeat], chunk.rank, record(one.record), one.offset)
        for chunk in entry.chunks
        if (one := chunk.tensor) and all(one.shape)
    )
    builder.table.add_boxes(TensorInfo(name, state, entry.shape, entry.dtype, itemsize(entry.dtype)), boxes)


def is_cut(entry: TensorEntry) -> bool:
    return any(chunk.size != entry.shape for chunk in entry.chunks)


def place_weights(builder: IndexBuilder, weights: Entries, groups: Sequence[Group]) -> None:
    """What is neither cut nor trained may be a buffer, which each rank keeps for itself."""
    trained = trained_names(groups)
    for name, entry in weights.items():
        place_entry(builder, name, WEIGHT, entry, Role.REPLICA if name in trained or is_cut(entry) else Role.COPY)


def tie_copies(builder: IndexBuilder, weights: Entries, trained: set[str], config: Any) -> None:
    """FSDP stores a tied weight under each name. Tie the copies if the config says so, and otherwise point them out."""

    def chunks(name: str) -> dict[Shape, StoredTensor]:
        return {chunk.offset: chunk.tensor for chunk in weights[name].chunks if chunk.tensor and chunk.tensor.numel}

    def are_copies(alias: str, owner: str) -> bool:
        if alias not in weights or weights[alias].shape != weights[owner].shape or builder.table.owner(alias) != alias:
            return False
        ours, theirs = chunks(alias), chunks(owner)
        ends = [min(ours), max(ours)] if ours and ours.keys() == theirs.keys() else []
        with unless_unreadable():
            return bool(ends) and all(begin_alike(ours[at], theirs[at]) for at in ends)
        return False

    if builder.hints.ties is not None:
        return
    if isinstance(config, Mapping) and architecture_of(config):
        for alias, owner in tied_names(config, weights).items():
            if are_copies(alias, owner):
                theirs = chunks(owner)
                builder.tie_copy(alias, owner, [(one, theirs[at]) for at, one in chunks(alias).items()])
        return
    matrices = [name for name, entry in weights.items() if len(entry.shape) == 2]
    for alias, owner in product(filter(HEAD_NAME.search, matrices), filter(EMBEDDING_NAME.search, matrices)):
        if (
            alias != owner
            and not {alias, owner} <= trained
            and builder.table.owner(owner) == owner
            and are_copies(alias, owner)
        ):
            text = f"{alias} and {owner} begin alike, and may be one tied weight. They count as two"
            builder.assume(f"{text}, unless the hint 'ties' joins them.", hint="ties", is_usual=True)


def trained_names(groups: Sequence[Group]) -> set[str]:
    return {name for group in groups for name in group.names}


def place_optimizer(
    builder: IndexBuilder,
    prefix: str,
    tensors: Entries,
    groups: Sequence[Mapping[str, Any]],
    weights: Entries,
    values: Mapping[str, Any],
    *,
    ordered: bool,
) -> Placed:
    """`tensors` and the other `values` are keyed `<parameter>.<state>`, and a group lists its own in `params`."""
    keys = [str(key) for group in groups for key in group["params"]]
    if any(isinstance(key, int) for group in groups for key in group["params"]):
        names = _names_of_positions(builder, tensors, groups, weights, ordered)
    else:
        keys += [key.rpartition(".")[0] for key in tensors]
        rename = unwrapper(set(keys), builder)
        names = {key: rename(key) for key in keys if rename(key) in weights}
    places, others = {}, dict[str, dict[str, Any]]()
    for key, value in values.items():
        parameter, _, state = key.rpartition(".")
        others.setdefault(parameter, {})[state] = value
    for key, entry in tensors.items():
        (parameter, _, state), whole_key = key.rpartition("."), f"{prefix}state.{key}"
        if state != "step" and parameter in names and entry.shape == weights[names[parameter]].shape:
            places[whole_key] = names[parameter], state
        elif entry.shape:
            places[whole_key] = whole_key, UNNAMED
        else:
            others.setdefault(parameter, {})[state] = first_piece(entry)
            continue
        place_entry(builder, *places[whole_key], entry)
    found = [_group(builder, own, names, tensors)._replace(scalars=_scalars(builder, own, others)) for own in groups]
    return Placed(found, places)


def _scalars(
    builder: IndexBuilder, group: Mapping[str, Any], others: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Those of the group's first parameter that has any."""
    own = next((others[key] for key in map(str, group["params"]) if key in others), {})
    blobs = {state: value for state, value in own.items() if isinstance(value, Blob)}
    return scalars_of({**own, **load_values(builder, blobs, SMALL_BLOB_BYTES)})


def _group(builder: IndexBuilder, group: Mapping[str, Any], names: Mapping[str, str], tensors: Entries) -> Group:
    keys, aliases = [str(key) for key in group["params"]], builder.hints.ties or {}
    if any(key in names for key in keys):
        owners = (aliases.get(names[key], names[key]) for key in keys if key in names)
        return Group(tuple(dict.fromkeys(owners)), group_settings(group))
    moments = [tensors.get(f"{key}.exp_avg") for key in keys]
    return Group((), group_settings(group), sum(math.prod(entry.shape) for entry in moments if entry) or None)


def _names_of_positions(
    builder: IndexBuilder, tensors: Entries, groups: Sequence[Mapping[str, Any]], weights: Entries, ordered: bool
) -> dict[str, str]:
    states: dict[str, dict[str, StoredTensor]] = {}
    for key, outline in _outlines(tensors).items():
        position, _, state = key.rpartition(".")
        if state != MASTER:  # or its values would be probed, and an outline has none
            states.setdefault(position, {})[state] = outline
    slots = [[ParameterState(str(key), states.get(str(key), {})) for key in group["params"]] for group in groups]
    recorded = [list(group["param_names"]) for group in groups] if all("param_names" in g for g in groups) else None
    owners = _outlines(weights, skip=builder.hints.ties or ())
    order = find_order(builder, OptimizerState(slots, [{} for _ in groups], recorded), owners, ordered=ordered)
    keys = [slot.key for group in slots for slot in group]
    return {} if order is None else dict(zip(keys, (name for names in order for name in names), strict=True))


def _outlines(entries: Entries, skip: Collection[str] = ()) -> dict[str, StoredTensor]:
    """Tensors of the whole shapes, to fit positions to names. They repeat one element."""
    outlines = {}
    for key, entry in entries.items():
        pieces = (chunk.tensor for chunk in entry.chunks if chunk.tensor and chunk.tensor.numel)
        if key not in skip and (piece := next(pieces, None if math.prod(entry.shape) else first_piece(entry))):
            outlines[key] = StoredTensor(piece.record, entry.dtype, entry.shape, 0, [0] * len(entry.shape))
    return outlines
