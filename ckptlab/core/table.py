"""The table of pieces. A piece says: this rank saved this region of this tensor, and its bytes are there.

A row of the table is a run of pieces: a region, dealt out evenly to consecutive holders. So a tensor that ZeRO has cut
for a thousand ranks takes one row, and a tensor that was saved whole is a run of one piece.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.regions import Ints, Regions, Shape, inner_sizes, padded, ranges
from ckptlab.core.topology import AXES, UNKNOWN

WEIGHT, MASTER, UNNAMED = "weight", "master", "unnamed"
REMAINDER = "master_remainder"  # the 16 bits of an fp32 master that its bf16 weight lacks
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
NO_RANK = -1  # the files do not say who wrote it


class Role(enum.IntEnum):
    PRIMARY = 0  # what reads use
    REPLICA = 1  # should equal the primary
    COPY = 2  # healthy runs let it differ


def state_order(state: str) -> tuple[int, str]:
    return {WEIGHT: 0, MASTER: 1, UNNAMED: 3}.get(state, 2), state


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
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
    """The boxes that runs narrow. `offset`, `size` and `strides` have a column per axis."""

    tensor: Ints
    offset: Ints
    size: Ints
    strides: Ints  # of the box's elements in their record


@dataclass(frozen=True)
class Holders:
    """The places in which pieces lie. Each is a record of one rank's, from element `offset` on."""

    rank: NDArray[np.int32]
    record: NDArray[np.int32]  # -1 in a plan, which has no bytes
    offset: Ints


COLUMNS = {
    "box": np.int32,
    "start": np.int64,
    "stop": np.int64,
    "role": np.int8,
    "holder": np.int32,
    "origin": np.int64,
    "width": np.int64,
    "lead": np.int64,
}


@dataclass(frozen=True, eq=False)
class Table:
    """Columns with a row per run, sorted by tensor. No run is empty.

    A run is the elements of a box from `start` to `stop`. Its piece number k lies with holder `holder + k`, and has
    `width` elements, except that the first has `lead` fewer and the last has what is left. Element `index` of the box
    is element `origin - k * width + index @ strides` of that holder. `origin` may be negative.
    """

    tensors: list[TensorInfo]
    ties: Mapping[str, str]  # an alias, and the name that holds the pieces
    boxes: Boxes
    holders: Holders
    box: NDArray[np.int32]
    start: Ints
    stop: Ints
    role: NDArray[np.int8]
    holder: NDArray[np.int32]
    origin: Ints
    width: Ints
    lead: Ints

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
        """Tensor t has the rows from `bounds[t]` to `bounds[t + 1]`."""
        return np.searchsorted(self.tensor, np.arange(len(self.tensors) + 1, dtype=np.int32))

    @cached_property
    def shapes(self) -> Ints:
        return padded([info.shape for info in self.tensors], self.axes, 1)

    @cached_property
    def counts(self) -> Ints:
        """The number of pieces in each run."""
        return -(-(self.lead + self.stop - self.start) // self.width)

    @cached_property
    def itemsizes(self) -> Ints:
        """The bytes of an element of each tensor."""
        return np.array([info.itemsize for info in self.tensors], np.int64)

    @cached_property
    def by_name(self) -> dict[str, dict[str, int]]:
        """Each name's tensors by state, in model order. An alias follows its owner and shares its entry."""
        owners: dict[str, dict[str, int]] = {}
        for index, info in enumerate(self.tensors):
            owners.setdefault(info.name, {})[info.state] = index
        if not self.ties:
            return owners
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
        """Return what `pick` gives for each name that has the state."""
        best, other = (MASTER, WEIGHT) if state is None else (state, state)
        return {name: at for name, held in self.by_name.items() if (at := held.get(best, held.get(other))) is not None}

    def primaries(self, tensor: int) -> Ints:
        first, last = self.bounds[tensor : tensor + 2]
        return first + np.flatnonzero(self.role[first:last] == Role.PRIMARY)

    def runs(self, rows: Ints) -> Spans:
        return Spans(self, rows, self.start[rows], self.stop[rows])

    def pieces(self, rows: Ints | None = None) -> Pieces:
        """List the pieces of some runs; by default of all, which may be very many."""
        rows = np.arange(len(self)) if rows is None else rows
        number, which = ranges(np.zeros(len(rows), np.int64), self.counts[rows])
        return self.pieces_at(rows[which], number)

    def pieces_at(self, rows: Ints, number: Ints) -> Pieces:
        """Return one piece of each of `rows`, by its number in its run."""
        start, width, holder = self.start[rows], self.width[rows], self.holder[rows] + number
        passed = number * width
        first, origin = start - self.lead[rows] + passed, self.origin[rows] + self.holders.offset[holder] - passed
        return Pieces(self, rows, np.maximum(first, start), np.minimum(first + width, self.stop[rows]), holder, origin)

    def with_rows(self, rows: NDArray[Any]) -> Table:
        return replace(self, **{column: getattr(self, column)[rows] for column in COLUMNS})

    def with_tensors(self, kept: NDArray[np.bool_]) -> Table:
        table, boxes = self.with_rows(kept[self.tensor]), self.boxes
        tensors, used = list(itertools.compress(self.tensors, kept.tolist())), kept[boxes.tensor]
        names = {info.name for info in tensors}
        return replace(
            table,
            tensors=tensors,
            ties={alias: owner for alias, owner in self.ties.items() if owner in names},
            boxes=Boxes(
                (np.cumsum(kept) - 1)[boxes.tensor[used]], boxes.offset[used], boxes.size[used], boxes.strides[used]
            ),
            box=(np.cumsum(used) - 1)[table.box].astype(np.int32),
        )

    def with_runs(self, rows: Ints, first: Ints, last: Ints) -> Table:
        """Return a table whose rows are the pieces of `rows` from number `first` up to, but without, number `last`."""
        table = self.with_rows(rows)
        corner = table.start - table.lead
        return replace(
            table,
            start=np.maximum(corner + first * table.width, table.start),
            stop=np.minimum(corner + last * table.width, table.stop),
            holder=(table.holder + first).astype(np.int32),
            origin=table.origin - first * table.width,
            lead=np.where(first, 0, table.lead),
        )

    def held_by(self, chosen: NDArray[np.bool_]) -> Table:
        """Return the table of the pieces that lie with some holders. `chosen` has a value for each holder."""
        if chosen.all():
            return self
        low, high = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).T
        stretch, rows = ranges(high.searchsorted(self.holder, "right"), low.searchsorted(self.holder + self.counts))
        holder = self.holder[rows]
        first, last = np.maximum(low[stretch] - holder, 0), np.minimum(high[stretch] - holder, self.counts[rows])
        return self.with_runs(rows, first, last)

    def bytes_by_holder(self, rows: NDArray[Any] | slice = slice(None)) -> Ints:
        """Return how many bytes of some runs each holder has, without listing their pieces."""
        first, counts, size = self.holder[rows], self.counts[rows], self.itemsizes[self.tensor[rows]]
        width, lead, length = self.width[rows], self.lead[rows], len(self.holders.rank) + 1
        unused = counts * width - lead - (self.stop[rows] - self.start[rows])  # of the last piece's width
        steps = sum_by(first, width * size, length) - sum_by(first + counts, width * size, length)
        short = sum_by(first, lead * size, length) + sum_by(first + counts - 1, unused * size, length)
        return (steps.cumsum() - short)[:-1]

    def records_of(self, rows: NDArray[Any]) -> list[int]:
        """Return the numbers of the records that hold some runs."""
        return np.unique(self.holders.record[self.bytes_by_holder(rows) > 0]).tolist()

    @cached_property
    def unbroken(self) -> tuple[Ints, Ints]:
        """The record of each tensor that one primary piece holds in row-major order, or else -1; and its origin."""
        rows = self.flat_rows[self.flat_rows >= 0]
        rows = rows[self.counts[rows] == 1]
        pieces = self.pieces_at(rows, np.zeros_like(rows))
        records, origins = np.full(len(self.tensors), -1), np.zeros(len(self.tensors), np.int64)
        records[pieces.tensor], origins[pieces.tensor] = pieces.record, pieces.origin
        return records, origins

    @cached_property
    def flat_rows(self) -> Ints:
        """The row of each tensor whose primaries are one run of all its elements in row-major order, or else -1."""
        shapes, found = self.shapes[self.tensor], np.full(len(self.tensors), -1)
        is_dense = ((self.boxes.strides[self.box] == inner_sizes(shapes)) | (shapes == 1)).all(1)
        rows = np.flatnonzero(is_dense & (self.role == Role.PRIMARY) & (self.stop - self.start == shapes.prod(1)))
        found[self.tensor[rows]] = rows
        return found

    def flat_pieces(self, row: int, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield the record, origin, start and stop of each piece of one of `flat_rows`, within a range of it."""
        width, lead = self.width.item(row), self.lead.item(row)
        for number in range((start + lead) // width, -(-(stop + lead) // width)):
            holder, passed = self.holder.item(row) + number, number * width
            origin = self.origin.item(row) + self.holders.offset.item(holder) - passed
            yield self.holders.record.item(holder), origin, max(passed - lead, start), min(passed - lead + width, stop)

    @cached_property
    def contiguous_base(self) -> Ints:
        """Where each box starts in its tensor, if it is one unbroken run of it; otherwise -1."""
        strides = inner_sizes(self.shapes[self.boxes.tensor])
        unbroken = ((self.boxes.size - 1) * strides).sum(1) + 1 == self.boxes.size.prod(1)
        return np.where(unbroken, (self.boxes.offset * strides).sum(1), -1)


@dataclass(frozen=True)
class Spans:
    """Flat ranges of the boxes of some of a table's rows."""

    table: Table
    row: Ints
    start: Ints
    stop: Ints

    def __len__(self) -> int:
        return len(self.row)

    @property
    def box(self) -> NDArray[np.int32]:
        return self.table.box[self.row]

    @property
    def tensor(self) -> NDArray[np.int32]:
        return self.table.tensor[self.row]

    @property
    def nbytes(self) -> Ints:
        return (self.stop - self.start) * self.table.itemsizes[self.tensor]

    def regions(self, picks: Ints | slice = slice(None)) -> Regions:
        boxes, box = self.table.boxes, self.table.box[self.row[picks]]
        return Regions(boxes.offset[box], boxes.size[box], self.start[picks], self.stop[picks])

    def hull(self) -> tuple[Ints, Ints]:
        """Return, for each, the smallest flat range of its tensor that holds it."""
        base = self.table.contiguous_base[self.box]
        low, high = base + self.start, base + self.stop
        if len(strided := np.flatnonzero(base < 0)):
            low[strided], high[strided] = self.regions(strided).hull(self.table.shapes[self.tensor[strided]])
        return low, high


@dataclass(frozen=True)
class Pieces(Spans):
    """Single pieces. Element `index` of a piece's box is element `origin + index @ strides` of its record."""

    holder: Ints
    origin: Ints

    @property
    def rank(self) -> NDArray[np.int32]:
        return self.table.holders.rank[self.holder]

    @property
    def record(self) -> NDArray[np.int32]:
        return self.table.holders.record[self.holder]

    @property
    def role(self) -> NDArray[np.int8]:
        return self.table.role[self.row]


def sum_by(keys: NDArray[Any], values: NDArray[Any], length: int) -> Ints:
    """Sum `values` exactly, for each key from 0 to `length`."""
    sums = np.zeros(length, np.int64)
    np.add.at(sums, keys, values)
    return sums


def stage_of_tensors(table: Table, coordinates: Ints) -> Ints:
    """Return the first pipeline stage that holds a primary piece of each tensor."""
    none, primary = np.iinfo(np.int64).max, table.role == Role.PRIMARY
    stage_of_rank = np.append(coordinates[:, AXES.index("pp")], UNKNOWN)  # NO_RANK picks the last
    of_holder = np.where(stage_of_rank < 0, none, stage_of_rank)[table.holders.rank]
    first, stages = table.holder[primary], np.full(len(table.tensors), none)
    for stage in np.unique(of_holder)[::-1].tolist():
        passed = np.append(0, np.cumsum(of_holder == stage))  # the stage's holders before each holder
        stages[table.tensor[primary][passed[first + table.counts[primary]] > passed[first]]] = stage
    return np.where(stages == none, UNKNOWN, stages)
