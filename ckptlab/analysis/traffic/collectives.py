"""A collective, the ranks that take part in it, and what it puts on the wire."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ckptlab.core.regions import Ints
from ckptlab.core.topology import Grid

RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "reduce": 1, "broadcast": 1, "all_to_all": 1}


class Ring(NamedTuple):
    """Groups of `size` ranks that lie `stride` apart on the grid."""

    axis: str
    stride: int
    size: int
    direction: int = 1

    @classmethod
    def data(cls, grid: Grid, copies: int) -> Ring:
        """The data ranks that hold one tensor."""
        return cls("dp", grid.tp * (grid.dp // copies), copies)

    def inner(self, size: int) -> Ring:
        return self._replace(size=size)

    def outer(self, size: int) -> Ring:
        """Return the rings that run across the inner groups of that size."""
        return self._replace(stride=self.stride * size, size=self.size // size)

    def member(self, ranks: Ints, steps: int | Ints) -> Ints:
        """The rank that is `steps` further round the ring than each of `ranks`."""
        place = ranks // self.stride % self.size
        return ranks + ((place + steps * self.direction) % self.size - place) * self.stride

    def first(self, ranks: Ints) -> Ints:
        return ranks - ranks // self.stride % self.size * self.stride


class Collective(NamedTuple):
    ring: Ring
    op: str
    what: str
    calls: int
    payload_bytes: int
    paper: int | None = None  # the payload times the ring passes, where the method's paper has another

    def times(self, count: int) -> Collective:
        paper = None if self.paper is None else self.paper * count
        return self._replace(calls=self.calls * count, payload_bytes=self.payload_bytes * count, paper=paper)

    def plus(self, other: Collective) -> Collective:
        paper = sum(c.payload_bytes * RING_PASSES.get(c.op, 1) if c.paper is None else c.paper for c in (self, other))
        payload = self.payload_bytes + other.payload_bytes
        return self._replace(calls=self.calls + other.calls, payload_bytes=payload, paper=paper)

    @property
    def wire_bytes(self) -> int:
        if self.op in RING_PASSES:
            return self._round_the_ring(self.payload_bytes * RING_PASSES[self.op])
        return self.payload_bytes if self.op == "send" else 0

    @property
    def paper_bytes(self) -> int:
        if self.paper is None:
            return self.wire_bytes
        return self._round_the_ring(self.paper) if self.op in RING_PASSES else self.paper * (self.op == "send")

    def _round_the_ring(self, size: int) -> int:
        return round(size * (self.ring.size - 1) / self.ring.size)

    def receivers(self, ranks: Ints) -> Ints:
        """A row for each of `ranks`, of those that get equal shares of what it sends."""
        steps = np.arange(1, self.ring.size if self.op == "all_to_all" else 2)
        return self.ring.member(ranks[:, None], steps)
