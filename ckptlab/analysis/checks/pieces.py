"""One piece of the table: where it is, and how to read it or what should equal it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints, Shape, dense_strides
from ckptlab.core.table import MASTER, NO_RANK, WEIGHT, Pieces, Table, TensorInfo
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.files import File
from ckptlab.view.expressions import Expression, flat, stored
from ckptlab.view.lowering import read_plan
from ckptlab.view.reads import ReadPlan, StridedCopy

RUNS_AT_ONCE = 256


@dataclass(frozen=True)
class Piece:
    index: CheckpointIndex
    tensor: int
    box: int
    start: int
    stop: int
    rank: int
    role: int
    record: int
    origin: int

    @property
    def info(self) -> TensorInfo:
        return self.index.table.tensors[self.tensor]

    @property
    def file(self) -> File:
        return self.index.records[self.record].file

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"the {self.info.state} of {self.info.name!r}"

    def own(self) -> ReadPlan:
        """Return the read of this piece's own bytes, whatever its role."""
        table, info = self.index.table, self.info
        size, strides = self._of_box(table.boxes.size), self._of_box(table.boxes.strides)
        copy = StridedCopy(self.index.records[self.record], size, self.origin, strides, 0, dense_strides(size))
        return ReadPlan(size, info.dtype, info.name, (copy,)).span(self.start, self.stop)

    def region_of(self, tensor: int) -> ReadPlan:
        """Return the read of the same elements of another tensor of this shape, from its primaries."""
        return read_plan(self.within(stored(self.index, tensor)))

    def within(self, whole: Expression) -> Expression:
        """Narrow any tensor of the same shape to this piece's elements."""
        table, axes = self.index.table, len(self.info.shape)
        offset, size = self._of_box(table.boxes.offset)[:axes], self._of_box(table.boxes.size)[:axes]
        return flat(whole.part(offset, size), self.start, self.stop)

    def finding(self, severity: Any, code: str, message: str) -> Finding:
        rank = None if self.rank == NO_RANK else self.rank
        return Finding(severity, code, message, self.info.name, rank, str(self.file))

    def _of_box(self, column: Any) -> Shape:
        return tuple(column[self.box].tolist())


def each_piece(index: CheckpointIndex, pieces: Pieces) -> Iterator[Piece]:
    columns = (getattr(pieces, field.name).tolist() for field in fields(Piece)[1:])
    return (Piece(index, *values) for values in zip(*columns, strict=True))


def pieces_of(index: CheckpointIndex, rows: Ints, table: Table | None = None) -> Iterator[Piece]:
    """Yield the pieces of some runs of the index's table, or of a part of it. Only a few runs are listed at a time."""
    table = index.table if table is None else table
    for first in range(0, len(rows), RUNS_AT_ONCE):
        yield from each_piece(index, table.pieces(rows[first : first + RUNS_AT_ONCE]))


def pieces_in(index: CheckpointIndex, records: Sequence[int]) -> Iterator[Piece]:
    """Yield the pieces that lie in some records."""
    table = index.table.held_by(np.isin(index.table.holders.record, records))
    return pieces_of(index, np.arange(len(table)), table)


def masters_of_weights(index: CheckpointIndex) -> dict[int, int]:
    """For each whole weight that should be a whole master rounded, that master."""
    table, pairs = index.table, {}
    index.find_whole()
    for states in table.by_name.values():
        if WEIGHT in states and MASTER in states:
            weight, master = both = states[WEIGHT], states[MASTER]
            usable = all(table.tensors[t].dtype in TRAINING_FLOATS and not index.coverage_fault(t) for t in both)
            if usable and table.tensors[weight].shape == table.tensors[master].shape:
                pairs[weight] = master
    return pairs
