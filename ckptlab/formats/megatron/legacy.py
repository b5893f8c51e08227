"""Reading Megatron's legacy format (`--ckpt-format torch`), and models from before Megatron-Core."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.core.shards import Shard
from ckptlab.core.table import WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.cuts import Cutter
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import OptimizerState, find_order, is_optimizer, named_states, note_unnamed
from ckptlab.formats.megatron import groups, names
from ckptlab.formats.megatron.buckets import LocalParameter, Roles, gathered_buffers, place_buffers
from ckptlab.formats.megatron.framework_state import Loader, MegatronState
from ckptlab.formats.megatron.job import MegatronJob, chained
from ckptlab.formats.megatron.rank_files import MegatronRank, read_parts
from ckptlab.models.experts import expert_number
from ckptlab.models.megatron_layers import INTERLEAVED, defined_cut
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.probes import largest_difference
from ckptlab.storage.tensors import StoredTensor

OLD_TIE = ("word_embeddings_for_head.weight", f"language_model.{names.EMBEDDING}")
Shards = Mapping[str, Sequence[Shard]]  # by tensor rank


def read(builder: IndexBuilder) -> CheckpointIndex:
    job, parts = read_parts(builder)
    _refuse_unknown_orders(builder, job, parts)
    _tie(builder, job, parts)
    shards, roles = _cut(builder, job, parts), Roles()
    for part in parts:
        for name, tensor in part.weights.items():
            shard = shards[name][part.tp_rank]
            builder.place(name, WEIGHT, tensor, shard, rank=part.rank, role=roles.take(name, WEIGHT, shard))
            job.dtypes[name] = tensor.dtype
    return job.finish(
        builder, "megatron-legacy", _place_optimizers(builder, job, parts, shards), _framework_state(job, parts)
    )


def _framework_state(job: MegatronJob, parts: Sequence[MegatronRank]) -> MegatronState:
    def held(value: Any) -> Loader:
        return lambda: value

    extras = {name: value for part in reversed(parts) for chunk in part.extra_states for name, value in chunk.items()}
    seeded = [part for part in parts if part.saved.get("rng_state")]
    return MegatronState(
        top=next((part.saved for part in parts if part.saved), {}),
        optimizers=[one for part in parts for one in chained(part.saved.get("optimizer"))],
        extra_states={name: held(value) for name, value in extras.items()},
        generators={(part.stage, part.tp_rank, part.ep_rank): held(part.saved["rng_state"]) for part in seeded},
        generators_by_data_rank=job.grid.ep > 1 or (job.metadata.get("checkpoint_version") or 0) > 3,
    )


def _refuse_unknown_orders(builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank]) -> None:
    held = {name for part in parts for name in part.weights}
    version = job.metadata.get("checkpoint_version") or 0
    if version < 2 and any("key_value." in name for name in held):
        raise UnsupportedError(
            f"{builder} has checkpoint_version {version}, whose query_key_value rows are in an older order that is "
            "not read. Load it with Megatron-LM and save it again."
        )
    for kind, pattern in INTERLEAVED.items():
        if job.grid.tp * job.grid.ep > 1 and any(map(pattern.search, held)):
            raise UnsupportedError(f"{builder} has {kind}, whose shards are not joined. Convert it with Megatron-LM.")


def _tie(builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank]) -> None:
    """Tie the output layer to the embedding, and give the last stage's copy the embedding's name."""
    first_ranks = {name: tensor for part in reversed(parts) for name, tensor in part.weights.items()}
    copies, embedding, output = dict([OLD_TIE]), first_ranks.get(names.EMBEDDING), first_ranks.get(names.OUTPUT)
    untied = job.args.get("untie_embeddings_and_output_weights")
    if untied is None and embedding and output:
        untied = embedding.shape != output.shape or largest_difference([embedding, output]) > 0
    if not untied and embedding and (output or untied is False or _lists_output(parts)):
        builder.table.tie(names.OUTPUT, names.EMBEDDING)
        copies[names.OUTPUT] = names.EMBEDDING
    stages: dict[str, int] = {}
    for part in parts:
        part.chunks = [{copies.get(name, name): tensor for name, tensor in chunk.items()} for chunk in part.chunks]
        job.shared |= {name for name in part.weights if stages.setdefault(name, part.stage) != part.stage}


def _lists_output(parts: Sequence[MegatronRank]) -> bool:
    """Say whether the model has an output layer. One that is tied has no weight, but still its `_extra_state`."""
    return any(names.OUTPUT_STATE in fields(part.saved.get("model")) for part in parts)


def _cut(builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank]) -> Shards:
    values: dict[str, list[StoredTensor | None]] = {}
    for index in range(max(len(part.chunks) for part in parts)):
        for part in (part for part in parts if index < len(part.chunks)):
            for name, tensor in part.chunks[index].items():
                by_rank = values.setdefault(name, [None] * job.grid.tp)
                by_rank[part.tp_rank] = by_rank[part.tp_rank] or tensor
    if job.grid.ep > 1:  # the experts of a layer come from several files
        values = {name: values[name] for name in sorted(values, key=names.model_order)}
    local = {name: next(filter(None, by_rank)).shape for name, by_rank in values.items()}
    cuts = {name: cut for name in local if (cut := defined_cut(name, local, builder.hints.gated))}
    # Megatron cuts evenly, so a shard of another shape is damage, which placing it reports.
    shards = {name: cut.join([local[name]] * job.grid.tp) for name, cut in cuts.items() if cut.axis is not None}
    rest = {
        name: [tensor.shape if tensor and name not in cuts else local[name] for tensor in by_rank]
        for name, by_rank in values.items()
        if name not in shards
    }
    shards |= Cutter(builder, rest, values, job.facts(builder, local), cuts.get).shards()
    builder.cuts |= cuts
    job.shapes = {name: shards[name][0].whole for name in values}
    builder.table.order(job.shapes)
    return shards


def _place_optimizers(
    builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank], shards: Shards
) -> list[Group]:
    saved = [(part, one) for part in parts if part.chunks for one in chained(part.saved.get("optimizer")) if one]
    if saved and not any("state" in groups.torch_state(one) for _, one in saved):
        settings = [group for _, one in saved for group in groups.settings_of(one)]
        return groups.by_rule(job, settings, _place_flat(builder, job, parts, shards))
    orders = [_order(builder, part, one) for part, one in saved]
    if not all(orders):  # a tensor needs the shards of all ranks
        for part in parts:
            builder.place_unnamed(f"{part.folder}.optimizer", part.saved.get("optimizer"), part.rank)
        note_unnamed(builder, job.dtypes.values())
        return groups.by_rule(job, [group for _, one in saved for group in groups.settings_of(one)], ())
    roles, found = Roles(), list[Group]()
    for (part, one), (optimizer, order) in zip(saved, filter(None, orders), strict=True):
        for name, state, value in named_states(optimizer, order, {}):
            shard = shards[name][part.tp_rank]
            if isinstance(value, StoredTensor) and value.shape == shard.shape:
                builder.place(name, state, value, shard, rank=part.rank, role=roles.take(name, state, shard))
            else:
                builder.place_unnamed(f"{part.folder}.optimizer.{name}.{state}", value, part.rank)
        found += map(Group, map(tuple, order), groups.settings_of(one))
    return groups.joined(found, job.shapes)


def _order(
    builder: IndexBuilder, part: MegatronRank, saved: Mapping[str, Any]
) -> tuple[OptimizerState, list[list[str]]] | None:
    """The names of one rank's optimizer, whose state is keyed by position."""
    inner, masters = groups.torch_state(saved), saved.get("fp32_from_fp16_params") or ()
    if not is_optimizer(inner):
        return None
    optimizer = OptimizerState.parse(inner, masters)
    if masters and list(map(len, masters)) != list(map(len, optimizer.slots)):
        return None
    kinds = {groups.is_of_experts(settings) for settings in optimizer.settings}
    apart = len(chained(part.saved["optimizer"])) > 1 and len(kinds) == 1 and _has_expert_groups(part)
    weights = {n: w for n, w in part.weights.items() if not apart or (expert_number(n) is not None) in kinds}
    order = find_order(builder, optimizer, weights)
    return None if order is None else (optimizer, order)


def _has_expert_groups(part: MegatronRank) -> bool:
    return any(groups.is_of_experts(g) for one in chained(part.saved["optimizer"]) for g in groups.settings_of(one))


def _place_flat(builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank], shards: Shards) -> set[str]:
    """Place the distributed optimizer's state, from the files beside the weights, and return its names."""
    files = [(part, builder.folder.find(f"{part.folder}/{names.FLAT_FILE}")) for part in parts]
    if not any(file for _, file in files):
        builder.assume(f"The folder has no {names.FLAT_FILE}, so it is read as weights alone, without fp32 masters.")
        return set()
    saved = []
    for part, file in files:
        if file:
            saved.append((part, builder.load(file, "optimizer", part.rank)))
        elif not part.ep_rank or any(expert_number(name) is not None for name in part.weights):
            builder.missing(f"{part.folder}/{names.FLAT_FILE}", part.rank)
    ranks = [(list(_held(part, shards)), gathered_buffers(one, part.rank)) for part, one in saved if part.chunks]
    if placed := place_buffers(builder, ranks, job.grid.ep > 1):
        return placed
    for part, one in saved:
        builder.place_unnamed(f"{part.folder}.distrib_optim", one, part.rank)
    note_unnamed(builder, job.dtypes.values())
    return set()


def _held(part: MegatronRank, shards: Shards) -> Iterator[LocalParameter]:
    for chunk in part.chunks:
        yield from (LocalParameter(name, shards[name][part.tp_rank], chunk[name]) for name in reversed(chunk))
