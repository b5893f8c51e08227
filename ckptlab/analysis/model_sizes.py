"""What the costs of training need of a model, worked out once for all the layouts that are tried."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ckptlab.analysis.abridging import Abridged, abridged
from ckptlab.analysis.workload import Workload
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.models.experts import experts_of
from ckptlab.models.layers import EMBEDDING, HEAD, layers_of
from ckptlab.models.splits import convention_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import blocks_of, whole_shapes
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize


class Alike(NamedTuple):
    """Names of one stage that cost the same."""

    name: str  # the first
    layers: list[str]
    positions: list[int]  # in `ModelSizes.names`
    experts: int  # for which each name stands; 1 if it stands for itself
    group: int | None
    shards: Sequence[Shard]


class Uses(NamedTuple):
    """Each use of a weight in a forward and then a backward pass. A tied weight has two in each."""

    position: Ints  # in `ModelSizes.names`, of the weight or its stand-in
    expert: Ints  # its number if it has a stand-in, and otherwise 0
    earlier: Ints  # the weight's use before this one, or -1


class ModelSizes:
    """What no layout changes, and what many layouts have in common. Plans must be made for its abridged `index`."""

    def __init__(self, whole: CheckpointIndex, workload: Workload) -> None:
        # ZeRO 3 may run out of room for persistent parameters, and then equal ones fare differently.
        self._is_ordered = workload.zero["model_persistence_threshold"] < whole.table.shapes.prod(1).sum()
        self.abridged = model = Abridged(whole, whole) if self._is_ordered else abridged(whole)
        index = model.index
        table, layers, shapes = index.table, layers_of(index.table), whole_shapes(index)
        position = {label: at for at, label in enumerate(layers.labels)}
        self.index, self.convention = index, convention_of(shapes, index.model)
        self.blocks, self.experts = frozenset(blocks_of(index, shapes)), experts_of(shapes)
        self.names = sorted(shapes, key=lambda name: position[layers.of[name]])
        self._layers = layers.of
        self.sizes = dict.fromkeys(shapes, itemsize(workload.dtype)) | {
            info.name: info.itemsize
            for info in table.tensors
            if info.state == WEIGHT and not (workload.casts and info.dtype in TRAINING_FLOATS)
        }
        matrices = [name for name in self.names if len(shapes[name]) == 2 and name not in index.training.buffers]

        def largest(layer: str) -> str | None:
            return max((n for n in matrices if layers.of[n] == layer), key=lambda n: math.prod(shapes[n]), default=None)

        self.embedding = largest(EMBEDDING)
        self.head = largest(HEAD) or self.embedding
        widths = Counter(width for name in matrices for width in shapes[name] * model.repeats(name))
        usual = shapes[self.embedding][1] if self.embedding else max(widths, key=widths.__getitem__, default=0)
        self.hidden = index.model.hidden or usual
        self._has_single_experts = any(name not in model.stand_ins for name in self.experts)
        self._staged: dict[object, list[list[Alike]]] = {}

    @cached_property
    def moment_sizes(self) -> dict[str, int]:
        """The bytes of optimizer state, masters aside, for each element of the names that have any."""
        sizes = Counter[str]()
        for info in self.index.table.tensors:
            if info.state not in (WEIGHT, MASTER, UNNAMED):
                sizes[info.name] += info.itemsize
        return dict(sizes)

    @cached_property
    def uses(self) -> Uses:
        table, stand_ins, numbers = self.abridged.whole.table, self.abridged.stand_ins, self.abridged.numbers
        layers = layers_of(table)
        order, position = ({one: at for at, one in enumerate(ordered)} for ordered in (layers.labels, self.names))
        used = [table.owner(name) for name in sorted(table.select(), key=lambda name: order[layers.of[name]])]
        forward = [
            pd.factorize(np.array(used, object))[0],
            [position[stand_ins.get(name, name)] for name in used],
            [numbers.get(name, 0) for name in used],
        ]
        weights, positions, experts = (np.array(np.append(one, one[::-1]), np.int64) for one in forward)
        by_weight, earlier = np.argsort(weights, kind="stable"), np.full(len(weights), -1)
        earlier[by_weight[1:]] = np.where(np.diff(weights[by_weight]), -1, by_weight[:-1])
        return Uses(positions, experts, earlier)

    @cached_property
    def kinds(self) -> list[int]:
        """A number for each of `names`. Those that share it cost the same, if a plan cuts and groups them alike."""
        table, numbers = self.index.table, dict[object, int]()
        ends = {self.embedding, self.head}

        def facts(name: str) -> object:
            if self._is_ordered or name in ends or self._layers[name] not in self.blocks:
                return name
            expert = self.experts.get(name)
            states = self.sizes[name], self.moment_sizes.get(name), MASTER in table.by_name[name]
            return *states, expert and expert.count, self.abridged.repeats(name), name in self.index.training.buffers

        return [numbers.setdefault(facts(name), len(numbers)) for name in self.names]

    def staged(self, plan: ShardingPlan) -> list[list[Alike]]:
        """Return what each stage holds. Expert ranks hold equal shares, so the first stands for all."""
        grid, groups = plan.grid, tuple(tuple(map(tuple, groups)) for groups in plan.stage_groups or ())
        key = grid.tp, grid.pp, self._has_single_experts and grid.ep, plan.alignment, groups, *plan.stages.values()
        if key not in self._staged:  # many layouts differ in none of these
            self._staged[key] = self._sorted_into_stages(plan)
        return self._staged[key]

    def _sorted_into_stages(self, plan: ShardingPlan) -> list[list[Alike]]:
        last = plan.grid.pp - 1
        groups = [*map(_group_numbers, plan.stage_groups or ())] or [_group_numbers(plan.groups)] * (last + 1)
        staged: list[dict[object, Alike]] = [{} for _ in groups]
        for position, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True)):
            if name in plan.experts and plan.experts[name].rank(plan.grid.ep):
                continue
            if not (experts := self.abridged.repeats(name)):
                continue
            is_apart = name in plan.shared or plan.alignment > 1
            saved = (shard.shape for shard in plan.saved_shards.get(name, ()))
            facts = name if is_apart else kind, plan.shapes[name], plan.cuts.get(name), *saved
            for stage in {plan.stages[name], last} if name in plan.shared else (plan.stages[name],):
                group = groups[stage].get(name)
                if (alike := staged[stage].get((group, facts))) is None:
                    alike = staged[stage][group, facts] = Alike(name, [], [], experts, group, plan.shards_of(name))
                alike.layers.append(self._layers[name])
                alike.positions.append(position)
        return [list(kinds.values()) for kinds in staged]


def _group_numbers(groups: Sequence[Sequence[str]]) -> dict[str, int]:
    return {name: number for number, group in enumerate(groups) for name in group}
