"""Predicting the stages and optimizer groups that a trainer would build at other degrees.

DeepSpeed saves neither rule. So each rule that we know is tried on the source, and counts only if it gives what was
saved there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import even_widths
from ckptlab.models.layers import EMBEDDING, layers_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.unpickling import fields

Groups = list[list[str]]
MOST_TRAILING_LAYERS = 3  # that have no state, and so no file


def number_of(name: str) -> int:
    return int(name.partition(".")[0])


def _balanced_bounds(weights: Sequence[int], parts: int) -> list[int]:
    """Cut layers as DeepSpeed does: with the least spread between the stages' weights, and then as late as can be."""
    if len(weights) <= parts:
        return [min(part, len(weights)) for part in range(parts + 1)]
    sums = [0, *itertools.accumulate(weights)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, math.inf, [0])}  # by end: heaviest, lightest, bounds
    for _ in range(parts):
        extended = {}
        for end in range(min(best) + 1, len(sums)):
            options = [
                (max(high, sums[end] - sums[start]), min(low, sums[end] - sums[start]), [*bounds, end])
                for start, (high, low, bounds) in best.items()
                if start < end
            ]
            extended[end] = min(reversed(options), key=lambda option: option[0] - option[1])
        best = extended
    return best[len(weights)][2]


def _methods(index: CheckpointIndex, plan: ShardingPlan) -> Iterator[Callable[[int, int], list[int]]]:
    """The partition methods that the trainer may use. Each gives the stage bounds for a tp and a pp."""
    args = fields(index.metadata.get("args"))
    named = str(
        args.get("pp_partition_method") or args.get("pipe_partition_method") or ("type:" if args else "")
    ).lower()
    layers: list[list[str]] = [[] for _ in range(max(map(number_of, plan.shapes)) + 1)]
    for name in plan.shapes:
        layers[number_of(name)].append(name)
    layers += [list(plan.shared)] * bool(plan.shared)  # runs last, and writes no file

    def by_type(tp: int, pp: int) -> list[int]:
        labels = [layers_of(index.table).of[names[0]] if names else "" for names in layers]
        blocks = [any(len(plan.shapes[name]) > 1 for name in names) for names in layers]
        counted = [label.isdecimal() or (label == EMBEDDING and "embedding" in named) for label in labels]
        return _balanced_bounds([block and counts for block, counts in zip(blocks, counted, strict=True)], pp)

    def by_parameters(tp: int, pp: int) -> list[int]:
        cut = {name for name, one in plan.cuts.items() if one.axis is not None}
        sizes = {name: math.prod(plan.shapes[name]) // (tp if name in cut else 1) for name in plan.trained}
        return _balanced_bounds([sum(sizes.get(name, 0) for name in names) for names in layers], pp)

    def uniform(count: int) -> Callable[[int, int], list[int]]:
        return lambda tp, pp: [0, *itertools.accumulate(even_widths(count, pp))]

    if named in ("", "parameters"):
        yield by_parameters
    if named in ("", "uniform"):
        yield from map(uniform, range(len(layers), len(layers) + MOST_TRAILING_LAYERS + 1))
    if named.startswith("type:"):
        yield by_type


def possible_stages(index: CheckpointIndex, plan: ShardingPlan) -> list[dict[str, int]]:
    """The distinct stages that the methods which explain the source give at the plan's degrees."""

    def stages(bounds: Sequence[int]) -> dict[str, int]:
        return {name: sum(number_of(name) >= bound for bound in bounds[1:-1]) for name in plan.shapes}

    source, found = index.topology, []
    saved = {name: stage for name, stage in index.stages.items() if name in plan.shapes}
    for method in _methods(index, plan):
        explains = saved.items() <= stages(method(source.tp or 1, source.pp or 1)).items()
        if explains and (target := stages(method(plan.grid.tp, plan.grid.pp))) not in found:
            found.append(target)
    return found


def regrouped(
    index: CheckpointIndex, plan: ShardingPlan, saved: Sequence[Groups], tied: Collection[str]
) -> list[Groups] | None:
    """Each new stage's groups, or None if no rule explains the `saved` stages'. `tied` has the tied modules' names."""
    order = sorted(plan.shapes, key=lambda name: name not in tied)  # a stage registers its tied modules first
    members, settings = [set(group) for group in plan.groups], [group.settings for group in index.training.groups]

    def by_membership(held: Sequence[str]) -> Groups:
        return [[name for name in held if name in group] for group in members]

    def by_halves(held: Sequence[str]) -> Groups:
        """BLOOM's trainer splits each stage's decayed parameters into two groups of equal count."""
        decayed = [name for name in held if name in members[0] | members[1]]
        return [decayed[: len(decayed) // 2], decayed[len(decayed) // 2 :], *by_membership(held)[2:]]

    kinds = {(name.partition(".")[2], len(plan.shapes[name]), at) for at, group in enumerate(members) for name in group}
    by_kind = len(kinds) == len({kind[:2] for kind in kinds})  # the same tensor of every block is in the same group
    rules = [by_halves] * (len(settings) > 1 and settings[0] == settings[1]) + [by_membership] * by_kind
    for rule in rules:
        if all(rule([n for n in order if any(n in group for group in groups)]) == groups for groups in saved):
            return [rule([name for name in order if plan.holds(stage, name)]) for stage in range(plan.grid.pp)]
    return None
