"""The optimizer of a torch_dist checkpoint: under the weights' keys, or in nameless buckets."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptlab.core.index import Group
from ckptlab.core.shards import REPLICATED
from ckptlab.core.table import MASTER, REMAINDER, UNNAMED
from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import note_unnamed
from ckptlab.formats.dcp.metadata import Blob, Metadata, TensorEntry
from ckptlab.formats.megatron import groups, names
from ckptlab.formats.megatron.buckets import (
    Buffer,
    LocalParameter,
    Stretch,
    are_remainders,
    assume_remainder_order,
    gathered_buffers,
    place_buffers,
    state_name,
)
from ckptlab.formats.megatron.job import MegatronJob, chained
from ckptlab.formats.megatron.names import OPTIMIZER_KEY
from ckptlab.formats.megatron.stacked import Whole, as_stored, unflattened, unstacked, weight_keys
from ckptlab.models.experts import expert_number
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.folders import natural_key
from ckptlab.storage.probes import rounds_to

NAMED = re.compile(OPTIMIZER_KEY.pattern + r"state\.(\w+)\.(.+)")
RANK_GROUP = rf"({OPTIMIZER_KEY.pattern}distributed\.dp_group_idx_[0-9]+)\."
BUCKET = re.compile(RANK_GROUP + r"(gbuf_idx_.*\.bucket_idx_[0-9]+)\.(\w+)")
GATHERED, SETTINGS, SCALER = (
    re.compile(rf"{RANK_GROUP}{key}/shard_0_1") for key in ("param_state", "optimizer", "grad_scaler")
)
Weights = Mapping[str, Whole]


def load_object(builder: IndexBuilder, stored: Metadata, key: str) -> Any:
    """Return the object under a key, or None if it is lost."""
    if (blob := stored.blobs.get(key)) is None:
        return None
    try:
        return unlisted(blob)
    except DamagedError as error:
        builder.fault("damaged-file", str(error), blob.file, blob.rank)
        return None


def unlisted(blob: Blob) -> Any:
    """Load an object, without the list that Megatron wraps it in."""
    value = blob.load()
    return value[0] if isinstance(value, list) and value else value


def saved_optimizers(builder: IndexBuilder, stored: Metadata, common: Mapping[str, Any]) -> list[Mapping[Any, Any]]:
    """Return each optimizer's dict. With nameless buckets, each group of ranks saves one, and a loss scale."""
    keys = sorted(filter(SETTINGS.fullmatch, stored.blobs), key=natural_key)
    scalers = [{"grad_scaler": load_object(builder, stored, key)} for key in stored.blobs if SCALER.fullmatch(key)]
    return [*chained(common.get("optimizer")), *(fields(load_object(builder, stored, key)) for key in keys), *scalers]


def place_optimizer(
    builder: IndexBuilder, job: MegatronJob, stored: Metadata, optimizers: Sequence[Mapping[Any, Any]], weights: Weights
) -> list[Group]:
    entries = {key: entry for key, entry in stored.tensors.items() if OPTIMIZER_KEY.match(key)}
    gathered = {key: load_object(builder, stored, key) for key in stored.blobs if GATHERED.fullmatch(key)}
    if gathered or any(map(BUCKET.fullmatch, entries)):
        trained = _place_buckets(builder, job, stored, entries, gathered, weights)
    else:
        reads = any(one.get("param_state_sharding_type") == "fully_reshardable" for one in optimizers)
        trained = _place_named(builder, job, stored, entries, weights, verify=reads)
    if trained is None:
        note_unnamed(builder, job.dtypes.values())
        for key, entry in entries.items():
            _place_unnamed(builder, key, entry)
        for key, value in gathered.items():
            builder.place_unnamed(key.partition("/")[0], value, stored.blobs[key].rank)
    return groups.by_rule(job, [group for one in optimizers for group in groups.settings_of(one)], trained or ())


def _place_unnamed(builder: IndexBuilder, key: str, entry: TensorEntry) -> None:
    whole = as_stored(entry)
    if stretches := BUCKET.fullmatch(key) and _stretches(entry):  # its last padding may reach past its end
        whole = whole._replace(shape=(stretches[-1].start + stretches[-1].tensor.numel,))
    whole.place(builder, key, UNNAMED)


def _place_named(
    builder: IndexBuilder,
    job: MegatronJob,
    stored: Metadata,
    entries: Mapping[str, TensorEntry],
    weights: Weights,
    verify: bool,
) -> set[str] | None:
    """Place state that lies under the weights' keys, and return their names, or None if the masters do not fit.

    `verify` is for state that was gathered first, which some releases then cut up at the wrong offsets.
    """
    states: dict[tuple[str, str], Whole] = {}
    others, keys = dict(entries), weight_keys(stored)
    for key, entry in entries.items():
        match = NAMED.fullmatch(key)
        flat = fields(fields(stored.attributes.get("mcore_data")).get(key)).get("nd_reformulated_orig_global_shape")
        stack = unflattened(entry, tuple(flat)) if flat else as_stored(entry)
        if match and match[2] in keys and stack.shape == stored.tensors[match[2]].shape:
            wholes = unstacked(keys[match[2]], stack, job.args)
            states |= {(name, state_name(match[1])): whole for name, whole in wholes.items()}
            del others[key]
    masters = {name: whole for (name, state), whole in states.items() if state == MASTER}
    firsts = [first for whole in masters.values() if (first := whole.corner((0,) * len(whole.shape)))]
    if are_remainders(firsts) and all(weights[name].dtype == "bfloat16" for name in masters):
        states = {(name, REMAINDER if state == MASTER else state): whole for (name, state), whole in states.items()}
        if verify and firsts[0].dtype != "int16":
            assume_remainder_order(builder)
    elif any(whole.dtype not in TRAINING_FLOATS for whole in masters.values()) or (
        verify and not all(_begin_alike(whole, weights[name]) for name, whole in masters.items())
    ):
        return None
    for (name, state), whole in states.items():
        whole.place(builder, name, state)
    for key, entry in others.items():
        _place_unnamed(builder, key, entry)
    return {name for name, _ in states}


def _begin_alike(master: Whole, weight: Whole) -> bool:
    ours, theirs = (whole.corner((0,) * len(whole.shape)) for whole in (master, weight))
    return not (ours and theirs and weight.dtype in TRAINING_FLOATS) or rounds_to(ours, theirs)


def _place_buckets(
    builder: IndexBuilder,
    job: MegatronJob,
    stored: Metadata,
    entries: Mapping[str, TensorEntry],
    gathered: Mapping[str, Any],
    weights: Weights,
) -> set[str] | None:
    by_group: dict[str, dict[str, Buffer]] = defaultdict(dict)
    for key in sorted(entries, key=natural_key):
        match, stretches = BUCKET.fullmatch(key), _stretches(entries[key])
        if not (match and stretches):
            return None
        by_group[match[1]].setdefault(match[2], {})[state_name(match[3])] = stretches
    buffers = [list(buckets.values()) for buckets in by_group.values()]
    buffers += [gathered_buffers(gathered[key], stored.blobs[key].rank) for key in sorted(gathered, key=natural_key)]
    if not job.placed or not all(one and MASTER in one[0] for one in buffers):
        return None
    ranks = [(list(_held(builder, job, weights, b[0][MASTER][0].rank)), b) for b in buffers]
    return place_buffers(builder, ranks, job.grid.ep > 1)


def _stretches(entry: TensorEntry) -> list[Stretch] | None:
    """Return the chunks of a flat buffer, or None unless they are all there and fill it."""
    stretches, end = [], 0
    for chunk in (chunk for chunk in entry.chunks if all(chunk.size) and not chunk.repeat):
        if chunk.tensor is None or chunk.offset != (end,):
            return None
        stretches.append(Stretch(end, chunk.tensor, chunk.rank))
        end += chunk.tensor.numel
    return stretches if (end,) >= entry.shape else None


def _held(builder: IndexBuilder, job: MegatronJob, weights: Weights, rank: int) -> Iterator[LocalParameter]:
    """The parameters of `rank`, as its buffers have them: chunk by chunk, each last to first."""
    tp_rank, stage, dp_rank, ep_rank = job.coordinates[rank].tolist()
    places = {name: job.coordinates[whole.pieces[0].rank] for name, whole in weights.items() if whole.pieces}
    mine = [
        name
        for name in job.shapes
        if name in places and places[name][1] == stage and (expert_number(name) is None or places[name][3] == ep_rank)
    ]
    if stage == job.grid.pp - 1 and names.EMBEDDING in weights and names.EMBEDDING not in mine:
        mine.append(names.EMBEDDING)  # a tied copy stands where the output layer would
    for name in (name for chunk in _chunks(mine) for name in reversed(chunk)):
        degree = job.grid.tp if expert_number(name) is None else job.expert_tp
        shards = builder.cuts.get(name, REPLICATED).split(weights[name].shape, degree)
        shard = shards[(dp_rank * job.grid.tp + tp_rank) % degree]
        if weight := weights[name].corner(shard.blocks[0].offset):
            yield LocalParameter(name, shard, weight)


def _chunks(held: list[str]) -> list[list[str]]:
    """A stage's names by virtual stage: each has a run of consecutive layers."""
    layers = [(at, layer) for at, name in enumerate(held) if (layer := names.layer_of(name))]
    breaks = [at for (_, a), (at, b) in itertools.pairwise(layers) if a[0] == b[0] and b[1] > a[1] + 1]
    return [held[start:stop] for start, stop in itertools.pairwise([0, *breaks, len(held)])]
