"""Dealing a model's tensors out to the ranks of a layout. The result is a table of pieces with no bytes behind it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ckptlab.layout.builder import TableBuilder
from ckptlab.layout.regions import Ints, Shape
from ckptlab.layout.shards import REPLICATED, Cut, Shard
from ckptlab.layout.table import MASTER, UNNAMED, WEIGHT, Role, Table, TensorInfo
from ckptlab.layout.topology import Grid
from ckptlab.layout.zero import Spread, flat_partitions, per_parameter_partitions


@dataclass(frozen=True)
class Scheme:
    """How a model lies on a grid of ranks."""

    grid: Grid
    zero_stage: int | None  # None: every tensor is cut evenly over the data ranks
    partitions_optimizer: bool  # as ZeRO does from stage 1, and BF16_Optimizer always
    shapes: Mapping[str, Shape]  # whole, in model order, without aliases
    cuts: Mapping[str, Cut]  # replicated if left out
    stages: Mapping[str, int]
    shared: frozenset[str]  # held by the last stage too
    groups: Sequence[Sequence[str]]  # of the trained names
    buffers: frozenset[str]
    weight_dtype: tuple[str, int]  # with its size, for weights that the source has only as masters

    @cached_property
    def shards(self) -> dict[str, list[Shard]]:
        splits: dict[tuple[Cut, Shape], list[Shard]] = {}  # blocks repeat their shapes
        for name, shape in self.shapes.items():
            key = self.cuts.get(name, REPLICATED), shape
            if key not in splits:
                splits[key] = key[0].split(shape, self.grid.tp)
        return {name: splits[self.cuts.get(name, REPLICATED), shape] for name, shape in self.shapes.items()}

    def holds(self, stage: int, name: str) -> bool:
        return self.stages[name] == stage or (name in self.shared and stage == self.grid.pp - 1)

    def parts(self) -> Iterator[tuple[int, int]]:
        """Each (tensor rank, stage)."""
        return ((tp_rank, stage) for stage in range(self.grid.pp) for tp_rank in range(self.grid.tp))

    def local_groups(self, tp_rank: int, stage: int) -> list[dict[str, int]]:
        """The elements of each trained name that a model-parallel rank holds, by group."""
        return [
            {name: self.shards[name][tp_rank].numel for name in group if self.holds(stage, name)}
            for group in self.groups
        ]


def place(source: Table, scheme: Scheme) -> tuple[Table, Ints]:
    """What each rank would save; and for each tensor of that table, the tensor of `source` that it is made from."""
    builder, origins = TableBuilder(), dict[tuple[str, str], int]()
    builder.order(scheme.shapes)
    trained = {name for group in scheme.groups for name in group}
    states = {name: _target_states(source, scheme, name, name in trained) for name in scheme.shapes}
    for tp_rank, stage in scheme.parts():
        spreads, ranks = _spreads(scheme, tp_rank, stage), scheme.grid.data_group(tp_rank, stage)
        for name in (name for name in scheme.shapes if scheme.holds(stage, name)):
            shard, borrowed = scheme.shards[name][tp_rank], scheme.stages[name] != stage
            repeated = borrowed or (tp_rank and scheme.cuts.get(name, REPLICATED).axis is None)
            role = Role.REPLICA if repeated else Role.PRIMARY
            for info, origin in states[name]:
                origins[name, info.state] = origin
                spread = spreads.get(name) if info.state != WEIGHT or scheme.zero_stage in (None, 3) else None
                if spread:
                    builder.add(info, shard, rank=ranks[spread.part], role=role, span=(spread.start, spread.stop))
                elif not (borrowed and info.state == WEIGHT):  # a pipeline writes a tied layer once
                    builder.add(info, shard, rank=int(ranks[0]), role=role)
                if name in scheme.buffers and scheme.zero_stage == 3 and len(ranks) > 1:
                    builder.add(info, shard, rank=ranks[1:], role=Role.COPY)
    _place_unnamed(source, scheme, builder, origins)
    for alias, owner in source.ties.items():
        builder.tie(alias, owner)
    table = builder.build()
    return table, np.array([origins[info.name, info.state] for info in table.tensors], np.int64)


def _target_states(source: Table, scheme: Scheme, name: str, trained: bool) -> list[tuple[TensorInfo, int]]:
    """Stage 3 saves no weight beside a master; the other stages do, and from stage 1 they need a master."""
    origins = dict(source.by_name[name])
    infos = {state: replace(source.tensors[index], shape=scheme.shapes[name]) for state, index in origins.items()}
    if scheme.zero_stage is not None and trained and infos.keys() != {WEIGHT}:
        if MASTER not in infos and WEIGHT in infos and scheme.partitions_optimizer:
            infos[MASTER] = replace(infos[WEIGHT], state=MASTER, dtype="float32", itemsize=4)
            origins[MASTER] = origins[WEIGHT]
        if scheme.zero_stage == 3:
            infos.pop(WEIGHT, None)
        elif WEIGHT not in infos and MASTER in infos:
            dtype, itemsize = scheme.weight_dtype
            infos[WEIGHT] = replace(infos[MASTER], state=WEIGHT, dtype=dtype, itemsize=itemsize)
            origins[WEIGHT] = origins[MASTER]
        if not scheme.partitions_optimizer and infos[WEIGHT].dtype == "float32":
            infos.pop(MASTER, None)
    return [(info, origins[state]) for state, info in infos.items()]


def _spreads(scheme: Scheme, tp_rank: int, stage: int) -> dict[str, Spread]:
    """How the data ranks share each name that they partition."""
    if scheme.zero_stage in (None, 3):
        whole = scheme.buffers if scheme.zero_stage else frozenset()
        names = [name for name in scheme.shapes if scheme.holds(stage, name) and name not in whole]
        numels = [scheme.shards[name][tp_rank].numel for name in names]
        return dict(zip(names, per_parameter_partitions(numels, scheme.grid.dp).spreads, strict=True))
    return {
        name: spread
        for group in (scheme.local_groups(tp_rank, stage) if scheme.partitions_optimizer else ())
        for name, spread in zip(group, flat_partitions(list(group.values()), scheme.grid.dp).spreads, strict=True)
    }


def _place_unnamed(source: Table, scheme: Scheme, builder: TableBuilder, origins: dict[tuple[str, str], int]) -> None:
    """State that has no parameter has no place either. It is spread evenly, so that the sizes add up."""
    writes = scheme.zero_stage is None or scheme.partitions_optimizer
    ranks = np.flatnonzero(writes | (scheme.grid.coordinates()[:, 2] == 0))
    for index, info in enumerate(source.tensors):
        if info.state == UNNAMED:
            (spread,) = per_parameter_partitions([info.numel], len(ranks)).spreads
            builder.add(info, Shard.entire(info.shape), rank=ranks[spread.part], span=(spread.start, spread.stop))
            origins[info.name, info.state] = index
