"""Abridging a mixture of experts, so that a layout's costs take no pass over all its names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from ckptlab.basics.collector import collector_paused
from ckptlab.core.index import CheckpointIndex
from ckptlab.models.experts import EXPERT_NAME
from ckptlab.models.layers import layers_of
from ckptlab.sharding.plan import FrameworkState

FEWEST_ABRIDGED = 3  # experts in a layer


@dataclass(frozen=True)
class Abridged:
    """A model in which the first expert of a layer stands for all of them.

    `index` has only the first and the last, whose number tells how many there are. It can be planned for, and its
    plans have the same problems as the whole model's.
    """

    whole: CheckpointIndex
    index: CheckpointIndex
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # for each name of such an expert, the first's
    numbers: Mapping[str, int] = field(default_factory=dict)  # and its own number

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.stand_ins.values())

    def repeats(self, name: str) -> int:
        """Return for how many of the whole model's tensors a name of `index` stands. The last expert's is for none."""
        return self._counts[name] if name in self.stand_ins else 1


@collector_paused()
def abridged(index: CheckpointIndex) -> Abridged:
    """Abridge each layer whose experts differ in nothing but their numbers."""
    state, table = index.framework_state, index.table
    if isinstance(state, FrameworkState) and state.needs_every_expert:
        return Abridged(index, index)
    mixtures: dict[str, dict[str, dict[int, str]]] = {}  # names, by what precedes the number, what follows it, and it
    for name in table.by_name:
        if "experts." in name and (match := EXPERT_NAME.fullmatch(name)):
            before, number, after = match.groups()
            mixtures.setdefault(before, {}).setdefault(after, {})[int(number)] = name
    are_alike, stand_ins, numbers, left_out = _likeness(index), dict[str, str](), dict[str, int](), set[str]()
    for roles in mixtures.values():
        count = 1 + max(map(max, roles.values()))
        if count >= FEWEST_ABRIDGED and all(
            len(names) == count and are_alike(names.values()) for names in roles.values()
        ):
            for names in roles.values():
                stand_ins |= dict.fromkeys(names.values(), names[0])
                numbers.update(zip(names.values(), names, strict=True))
                left_out.update(names[number] for number in range(1, count - 1))
    return Abridged(index, _without(index, left_out) if left_out else index, stand_ins, numbers)


def _likeness(index: CheckpointIndex) -> Callable[[Collection[str]], bool]:
    """Return a function that says whether some names agree in all that a plan or its costs can learn of them."""
    table, training, hints = index.table, index.training, index.hints
    kinds = list(map(attrgetter("state", "shape", "dtype"), table.tensors))
    special = {*table.ties, *table.ties.values(), *training.pipeline_shared, *index.summed}
    facts: list[Callable[[str], object]] = [
        lambda name: [*map(kinds.__getitem__, table.by_name[name].values())],
        layers_of(table).of.get,
        {name: number for number, group in enumerate(training.groups) for name in group.names}.get,
        training.buffers.__contains__,
        index.cuts.get,
        index.shards.get,
        *([index.stages.get] if (index.topology.pp or 1) > 1 else []),
        *([hints.axis_of] if hints.split_axis is not None else []),
    ]

    def are_alike(names: Collection[str]) -> bool:
        columns = (list(map(fact, names)) for fact in facts)
        return special.isdisjoint(names) and all(column.count(column[0]) == len(column) for column in columns)

    return are_alike


def _without(index: CheckpointIndex, names: set[str]) -> CheckpointIndex:
    groups = [
        group._replace(names=tuple(name for name in group.names if name not in names))
        for group in index.training.groups
    ]
    return replace(
        index,
        table=index.table.with_tensors(np.array([info.name not in names for info in index.table.tensors], bool)),
        cuts={name: cut for name, cut in index.cuts.items() if name not in names},
        shards={name: shards for name, shards in index.shards.items() if name not in names},
        training=replace(index.training, groups=groups, buffers=index.training.buffers - names),
    )
