"""The table of pieces. A piece says: this rank saved this region of this tensor, and its bytes are there."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.regions import Ints, Regions, Shape, inner_sizes, padded
from ckptlab.core.topology import AXES, UNKNOWN

WEIGHT, MASTER, UNNAMED = "weight", "master", "unnamed"
REMAINDER = "master_remainder"  # the 16 bits of an fp32 master that its bf16 weight lacks
NO_RANK = -1  # the files do not say who wrote it
Rows = NDArray[Any] | slice


class Role(enum.IntEnum):
    PRIMARY = 0  # what reads use
    REPLICA = 1  # should equal the primary
    COPY = 2  # healthy runs let it differ


def state_order(state: str) -> tuple[int, str]:
    return {WEIGHT: 0, MASTER: 1, UNNAMED: 3}.get(state, 2), state


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One state of one whole tensor."""

    name: str
    state: str
    shape: Shape
    dtype: str
    itemsize: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


@dataclass(frozen=True)
class Boxes:
    """The boxes that pieces narrow: the thousand ZeRO partitions of a tensor share one. A column per axis."""

    tensor: Ints
    offset: Ints
    size: Ints
    strides: Ints  # of the box's elements in their record


@dataclass(frozen=True, eq=False)
class Table:
    """Columns with a row per piece, sorted by tensor. No piece is empty.

    Element `index` of a piece's box is element `origin + index @ strides` of its record. `origin` may lie before
    the record, when the piece starts inside its box.
    """

    tensors: list[TensorInfo]
    ties: Mapping[str, str]  # an alias, and the name that holds the pieces
    boxes: Boxes
    box: NDArray[np.int32]
    start: Ints
    stop: Ints
    rank: NDArray[np.int32]
    role: NDArray[np.int8]
    record: NDArray[np.int32]
    origin: Ints

    def __len__(self) -> int:
        return len(self.box)

    @property
    def axes(self) -> int:
        return self.boxes.size.shape[1]

    @cached_property
    def tensor(self) -> NDArray[np.int32]:
        return self.boxes.tensor.astype(np.int32)[self.box]

    @cached_property
    def bounds(self) -> Ints:
        """Tensor t has the pieces from `bounds[t]` to `bounds[t + 1]`."""
        return np.searchsorted(self.tensor, np.arange(len(self.tensors) + 1, dtype=np.int32))

    @cached_property
    def shapes(self) -> Ints:
        return padded([info.shape for info in self.tensors], self.axes, 1)

    @cached_property
    def nbytes(self) -> Ints:
        itemsizes = np.array([info.itemsize for info in self.tensors], np.int64)
        return (self.stop - self.start) * itemsizes[self.boxes.tensor][self.box]

    @cached_property
    def by_name(self) -> dict[str, dict[str, int]]:
        """Each name's tensors by state, in model order. An alias follows its owner and shares its entry."""
        owners: dict[str, dict[str, int]] = {}
        for index, info in enumerate(self.tensors):
            owners.setdefault(info.name, {})[info.state] = index
        aliases: dict[str, list[str]] = {}
        for alias, owner in self.ties.items():
            aliases.setdefault(owner, []).append(alias)
        return {name: states for owner, states in owners.items() for name in (owner, *aliases.get(owner, ()))}

    @cached_property
    def states(self) -> list[str]:
        return sorted({info.state for info in self.tensors}, key=state_order)

    def owner(self, name: str) -> str:
        """Return the name that holds the pieces of `name`. That is `name` itself, unless it is an alias."""
        return self.ties.get(name, name)

    def pick(self, name: str, state: str | None) -> int | None:
        """Return the number of a name's tensor. No state means the most precise copy of the weight."""
        states = self.by_name[name]
        return states.get(MASTER, states.get(WEIGHT)) if state is None else states.get(state)

    def select(self, state: str | None = None) -> dict[str, int]:
        return {name: index for name in self.by_name if (index := self.pick(name, state)) is not None}

    def primaries(self, tensor: int) -> Ints:
        first, last = self.bounds[tensor : tensor + 2]
        return first + np.flatnonzero(self.role[first:last] == Role.PRIMARY)

    def regions(self, rows: Rows) -> Regions:
        box = self.box[rows]
        return Regions(self.boxes.offset[box], self.boxes.size[box], self.start[rows], self.stop[rows])

    def hull(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return, for each piece, the smallest flat range of its tensor that holds it."""
        base = self._contiguous_base[self.box[rows]]
        low, high = base + self.start[rows], base + self.stop[rows]
        if len(strided := np.flatnonzero(base < 0)):
            low[strided], high[strided] = self.regions(rows[strided]).hull(self.shapes[self.tensor[rows[strided]]])
        return low, high

    @cached_property
    def _contiguous_base(self) -> Ints:
        """Where each box starts in its tensor, if it is one unbroken run of it; otherwise -1."""
        strides = inner_sizes(self.shapes[self.boxes.tensor])
        unbroken = ((self.boxes.size - 1) * strides).sum(1) + 1 == self.boxes.size.prod(1)
        return np.where(unbroken, (self.boxes.offset * strides).sum(1), -1)


def sum_by(keys: NDArray[Any], values: NDArray[Any], length: int) -> Ints:
    """Sum `values` exactly, for each key from 0 to `length`."""
    sums = np.zeros(length, np.int64)
    np.add.at(sums, keys, values)
    return sums


def stage_of_tensors(table: Table, coordinates: Ints) -> Ints:
    """Return the first pipeline stage that holds a primary piece of each tensor."""
    none, primary = np.iinfo(np.int64).max, table.role == Role.PRIMARY
    stage_of_rank = np.append(coordinates[:, AXES.index("pp")], UNKNOWN)  # NO_RANK picks the last
    stages = np.full(len(table.tensors), none)
    np.minimum.at(stages, table.tensor[primary], np.where(stage_of_rank < 0, none, stage_of_rank)[table.rank[primary]])
    return np.where(stages == none, UNKNOWN, stages)
