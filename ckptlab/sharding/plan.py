"""Sharding plans, which deal a model's tensors out to ranks. The result is a table of pieces with no bytes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ckptlab.basics.collector import collector_paused
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints, Shape
from ckptlab.core.shards import REPLICATED, FlatPartition, Shard, ShardSpec
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, Role, Table, TensorInfo
from ckptlab.core.table_builder import Holder, TableBuilder
from ckptlab.core.topology import Grid
from ckptlab.models.experts import Expert
from ckptlab.sharding.zero import flat_partitions, per_parameter_partitions, round_robin, row_partitions

# How data ranks share what they save: not at all; optimizer state in flat groups, as ZeRO 1 and 2; every tensor on
# its own, as ZeRO 3; every tensor by rows, as FSDP2.
Partition = Literal["none", "groups", "tensors", "rows"]
_split = functools.lru_cache(1024)(ShardSpec.split)  # layers and experts repeat a few shapes


@dataclass(frozen=True)
class ShardingPlan:
    """How a model lies on a grid of ranks."""

    grid: Grid
    zero_stage: int | None
    partition: Partition
    shapes: Mapping[str, Shape]  # whole, in model order, without aliases
    cuts: Mapping[str, ShardSpec]  # replicated if left out
    stages: Mapping[str, int]
    shared: frozenset[str]  # held by the last stage too
    groups: Sequence[Sequence[str]]  # of the trained names
    buffers: frozenset[str]
    weight_dtype: tuple[str, int]  # with its size, for weights that the source has only as masters
    experts: Mapping[str, Expert]  # empty unless expert ranks share them out
    stages_given: bool = False  # by the user
    saved_shards: Mapping[str, Sequence[Shard]] = field(default_factory=dict)  # to be kept, unequal as they may be
    stage_groups: Sequence[Sequence[Sequence[str]]] | None = None  # where a stage's are not `groups`, filtered
    alignment: int = 1  # in a flat group, each parameter starts at a multiple of this
    round_robin: bool = False  # flat groups are in that order
    saves_shared_weight_twice: bool = False
    saves_gathered: bool = False  # the first data rank saves what all of them share
    # Of what is no expert, and is saved unpartitioned.
    expert_ranks_repeat: Literal["nothing", "weights", "optimizer", "all"] = "nothing"

    @cached_property
    def shards(self) -> dict[str, Sequence[Shard]]:
        """Each name's shard on every tensor rank."""
        return {name: self.shards_of(name) for name in self.shapes}

    def shards_of(self, name: str) -> Sequence[Shard]:
        return self.saved_shards.get(name) or _split(self.cuts.get(name, REPLICATED), self.shapes[name], self.grid.tp)

    @cached_property
    def trained(self) -> frozenset[str]:
        return frozenset(name for group in self.groups for name in group)

    def holds(self, stage: int, name: str, dp_rank: int | None = None) -> bool:
        staged = self.stages[name] == stage or (name in self.shared and stage == self.grid.pp - 1)
        return staged and (dp_rank is None or dp_rank in self.data_ranks(name))

    def data_ranks(self, name: str) -> range:
        """Return the data ranks that hold `name`. That is all of them, unless it is an expert's."""
        expert, ep = self.experts.get(name), self.grid.ep
        return range(self.grid.dp) if expert is None else range(expert.rank(ep), self.grid.dp, min(ep, expert.count))

    @cached_property
    def staged(self) -> list[list[str]]:
        """The names that each stage holds."""
        return [[name for name in self.shapes if self.holds(stage, name)] for stage in range(self.grid.pp)]

    @cached_property
    def _staged_groups(self) -> list[list[dict[str, range]]]:
        """For each stage and optimizer group, the data ranks of each name."""
        return [
            [{name: self.data_ranks(name) for name in group if self.holds(stage, name)} for group in groups]
            for stage, groups in enumerate(self.stage_groups or [self.groups] * self.grid.pp)
        ]

    def parts(self) -> Iterator[tuple[int, int]]:
        """Yield each pair of a tensor rank and a pipeline stage."""
        return ((tp_rank, stage) for stage in range(self.grid.pp) for tp_rank in range(self.grid.tp))

    def local_groups(self, tp_rank: int, stage: int, dp_rank: int = 0) -> list[dict[str, int]]:
        """Return, for each optimizer group, how many elements of each name a rank computes with."""
        held = [[name for name, ranks in group.items() if dp_rank in ranks] for group in self._staged_groups[stage]]
        if self.round_robin:
            held = [names and round_robin(names, len(self.data_ranks(names[0]))) for names in held]
        return [{name: self.shards[name][tp_rank].numel for name in names} for names in held]

    def gaps(self, group: Mapping[str, int]) -> list[int]:
        """Return the padding that follows each parameter of a flat group. The last has none."""
        return [-numel % self.alignment for numel in group.values()][:-1] + [0] * bool(group)

    def spreads(self, tp_rank: int, stage: int) -> dict[str, FlatPartition]:
        """Say how each partitioned name is shared among its `data_ranks`."""
        spreads, groups = dict[str, FlatPartition](), list[Iterable[str]]()
        if self.partition == "groups":
            for dp_rank in range(min(self.grid.ep, self.grid.dp)):
                groups += self.local_groups(tp_rank, stage, dp_rank)
        elif self.partition != "none":
            whole = self.buffers if self.zero_stage or self.partition == "rows" else ()
            groups.append(name for name in self.staged[stage] if name not in whole)
        for group in groups:
            by_holders = defaultdict[range, list[str]](list)
            for name in group:
                by_holders[self.data_ranks(name)].append(name)
            for holders, names in by_holders.items():
                if holders:
                    spreads |= zip(names, self._spreads(names, tp_rank, len(holders)), strict=True)
        return spreads

    def _spreads(self, names: Sequence[str], tp_rank: int, parts: int) -> list[FlatPartition]:
        numels = {name: self.shards[name][tp_rank].numel for name in names}
        if self.partition == "rows":
            return [row_partitions(self.shards[name][tp_rank].shape, parts) for name in names]
        if self.partition == "groups":
            return flat_partitions(list(numels.values()), parts, self.gaps(numels)).spreads
        return per_parameter_partitions(list(numels.values()), parts).spreads


class FrameworkState:
    """What a reader keeps for its framework's writer. A subclass also knows that framework's habits."""

    @property
    def needs_every_expert(self) -> bool:
        """Whether a plan or its problems can depend on more than the first and the last of a layer's equal experts."""
        return False

    def adapt(self, index: CheckpointIndex, plan: ShardingPlan) -> ShardingPlan:
        """Return `plan` as the framework would lay it out."""
        return plan


@collector_paused()
def place(source: Table, plan: ShardingPlan) -> tuple[Table, Ints]:
    """Return the table of what each rank would save, and the tensor of `source` that each of its tensors comes from."""
    builder, origins = TableBuilder(), dict[tuple[str, str], int]()
    holders_of = _numbering(builder)
    builder.order(plan.shapes)
    states = {name: target_states(source, plan, name, name in plan.trained) for name in plan.shapes}
    for tp_rank, stage in plan.parts():
        spreads = {} if plan.saves_gathered else plan.spreads(tp_rank, stage)
        group = plan.grid.data_ranks(tp_rank, stage)
        for name in plan.staged[stage]:
            shard, borrowed = plan.shards[name][tp_rank], plan.stages[name] != stage
            repeated = borrowed or (tp_rank and plan.cuts.get(name, REPLICATED).axis is None)
            role, holders = Role.REPLICA if repeated else Role.PRIMARY, plan.data_ranks(name)
            ranks = group[holders.start :: holders.step]
            for info, state in states[name]:
                origins[name, info.state] = source.by_name[name][state]
                if (spread := spreads.get(name)) and (info.state != WEIGHT or plan.partition != "groups"):
                    builder.add_partitioned(info, shard, spread, holders_of(ranks), role)
                elif len(ranks) and (info.state != WEIGHT or not borrowed or plan.saves_shared_weight_twice):
                    builder.add(info, shard, rank=ranks[0], role=role)
                    for other in _repeaters(plan, info, ranks):
                        builder.add(info, shard, rank=other, role=Role.COPY if name in plan.buffers else Role.REPLICA)
    _place_unnamed(source, plan, builder, origins)
    return _built(source, builder, origins)


class Share(NamedTuple):
    """A box of a tensor that a format saves once, and the ranks that share its rows."""

    info: TensorInfo
    origin: str  # the source's state that it is made from
    box: Shard
    ranks: range | tuple[int, ...]


@collector_paused()
def place_shares(source: Table, shares: Iterable[Share]) -> tuple[Table, Ints]:
    """Do as `place`, for a format that does not save what each rank holds."""
    builder, origins = TableBuilder(), dict[tuple[str, str], int]()
    holders_of = _numbering(builder)
    for info, origin, box, ranks in shares:
        origins[info.name, info.state] = source.by_name[info.name][origin]
        rows = row_partitions(box.shape, len(ranks))
        builder.add_partitioned(replace(info, shape=box.whole), box, rows, holders_of(ranks))
    return _built(source, builder, origins)


def _numbering(builder: TableBuilder) -> Callable[[range | tuple[int, ...]], int]:
    """Return a function that gives the first of the holders that some ranks are."""
    return functools.cache(lambda ranks: builder.holders([Holder(rank) for rank in ranks]))


def _built(source: Table, builder: TableBuilder, origins: Mapping[tuple[str, str], int]) -> tuple[Table, Ints]:
    for alias, owner in source.ties.items():
        builder.tie(alias, owner)
    table = builder.build()
    return table, np.array([origins[info.name, info.state] for info in table.tensors], np.int64)


def _repeaters(plan: ShardingPlan, info: TensorInfo, ranks: range) -> range:
    """Return the data ranks, after the first, that also save a tensor which is not partitioned."""
    if plan.zero_stage == 3:
        return ranks[1:]
    repeats = plan.expert_ranks_repeat in ("all", "weights" if info.state == WEIGHT else "optimizer")
    return ranks[1 : plan.grid.ep if repeats and info.name not in plan.experts else 1]


def target_states(source: Table, plan: ShardingPlan, name: str, trained: bool) -> list[tuple[TensorInfo, str]]:
    """Return each state that the target saves, with the source's state that it is made from.

    Stage 3 saves no weight beside a master; the other stages do, and from stage 1 they need a master.
    """
    held = source.by_name[name]
    origins = {state: state for state in held}
    infos, shape = {state: source.tensors[index] for state, index in held.items()}, plan.shapes[name]
    infos |= {state: replace(info, shape=shape) for state, info in infos.items() if info.shape != shape}
    if plan.zero_stage is not None and trained and infos.keys() != {WEIGHT}:
        if MASTER not in infos and WEIGHT in infos and plan.partition != "none":
            infos[MASTER] = TensorInfo(name, MASTER, shape, "float32", 4)
            origins[MASTER] = origins[WEIGHT]
        if plan.zero_stage == 3:
            infos.pop(WEIGHT, None)
        elif WEIGHT not in infos and MASTER in infos:
            infos[WEIGHT] = TensorInfo(name, WEIGHT, shape, *plan.weight_dtype)
            origins[WEIGHT] = origins[MASTER]
        if plan.partition == "none" and WEIGHT in infos and infos[WEIGHT].dtype == "float32":
            infos.pop(MASTER, None)
    return [(info, origins[state]) for state, info in infos.items()]


def _place_unnamed(
    source: Table, plan: ShardingPlan, builder: TableBuilder, origins: dict[tuple[str, str], int]
) -> None:
    """Spread the state that belongs to no known parameter evenly over the ranks, so that the sizes add up."""
    ranks = np.flatnonzero((plan.partition != "none") | (plan.grid.coordinates()[:, 2] == 0))
    holders = builder.holders([Holder(rank) for rank in ranks.tolist()])
    for index, info in enumerate(source.tensors):
        if info.state == UNNAMED:
            (spread,) = per_parameter_partitions([info.numel], len(ranks)).spreads
            builder.add_partitioned(info, Shard.entire(info.shape), spread, holders)
            origins[info.name, info.state] = index
