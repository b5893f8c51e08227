"""Which ranks share a ring. A main program does not list them, so the degrees are found from what the ranks do."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptlab.analysis.programs.collectives import DP, GLOBAL, PP, SHARDING, TP
from ckptlab.analysis.programs.ranks import RankProgram

AXES = (TP, SHARDING, PP, DP)  # the fastest first


@dataclass(frozen=True)
class Rings:
    degrees: Mapping[str, int]

    @property
    def world(self) -> int:
        return math.prod(self.degrees.values())

    def _stride(self, axis: str) -> int:
        return math.prod(self.degrees[faster] for faster in AXES[: AXES.index(axis)])

    def place(self, rank: int, axis: str) -> int:
        return rank // self._stride(axis) % self.degrees[axis]

    def members(self, rank: int, axis: str) -> range | None:
        """Return the ranks on a rank's ring; None for a ring that static sharding does not define."""
        if axis not in AXES:
            return range(self.world) if axis == GLOBAL else None
        stride = self._stride(axis)
        first = rank - self.place(rank, axis) * stride
        return range(first, first + stride * self.degrees[axis], stride)

    def __str__(self) -> str:
        return ", ".join(f"{axis} {degree}" for axis, degree in self.degrees.items() if degree > 1) or "one rank"


def _factorings(world: int, used: Sequence[bool]) -> Iterator[tuple[int, ...]]:
    """Yield each way to split `world` ranks into degrees that are above 1 on just the axes that are `used`."""
    if not used:
        yield from [()] * (world == 1)
        return
    for degree in range(2, world + 1) if used[0] else (1,):
        if world % degree == 0:
            yield from ((degree, *rest) for rest in _factorings(world // degree, used[1:]))


def fitting_rings(ranks: Sequence[RankProgram], tp: int | None) -> list[Rings]:
    """The layouts that fit best: one, unless programs are missing or say too little."""
    axes = {one.axis for rank in ranks for one in rank.live}
    tp = tp or next((rank.tp for rank in ranks if rank.tp), None)
    used = [(tp > 1 if axis == TP and tp else axis in axes) for axis in AXES]
    layouts = [Rings(dict(zip(AXES, degrees, strict=True))) for degrees in _factorings(ranks[-1].rank + 1, used)]
    # The least over the ranks, so that one wild root is a disagreement and not a larger job.
    roots = {
        axis: min(max((one.root or 0 for one in rank.live if one.axis == axis), default=0) for rank in ranks)
        for axis in (SHARDING, DP)
    }
    layouts = [
        rings
        for rings in layouts
        if tp in (None, rings.degrees[TP]) and all(root < rings.degrees[axis] for axis, root in roots.items())
    ]
    places = [(rank.rank, axis, at) for rank in ranks for axis in roots if (at := rank.place_on(axis)) is not None]
    stages = {rank.rank: frozenset((one.op, one.ring) for one in rank.live if one.axis == PP) for rank in ranks}
    misfits = [
        sum(rings.place(rank, axis) != at for rank, axis, at in places) + _stage_misfits(rings, stages)
        for rings in layouts
    ]
    return [rings for rings, misfit in zip(layouts, misfits, strict=True) if misfit == min(misfits)]


def _stage_misfits(rings: Rings, stages: Mapping[int, object]) -> int:
    """Count the ranks that do not fit their pipeline stage in this layout.

    A stage is known by the rings on which it sends and receives: alike within a stage, unlike between them.
    """
    votes: dict[int, Counter[object]] = defaultdict(Counter)
    for rank, stage in stages.items():
        votes[rings.place(rank, PP)][stage] += 1
    winners = dict(counter.most_common(1)[0] for counter in votes.values())
    return len(stages) - sum(winners.values())
