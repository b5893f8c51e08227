"""One piece of the table: where it is, and how to read it or what should equal it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape, dense_strides
from ckptlab.core.table import MASTER, NO_RANK, WEIGHT, TensorInfo
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.files import File
from ckptlab.view.expressions import Expression, flat, stored
from ckptlab.view.lowering import read_plan
from ckptlab.view.reads import ReadPlan, StridedCopy


@dataclass(frozen=True)
class Piece:
    index: CheckpointIndex
    row: int

    @property
    def tensor(self) -> int:
        return int(self.index.table.tensor[self.row])

    @property
    def info(self) -> TensorInfo:
        return self.index.table.tensors[self.tensor]

    @property
    def file(self) -> File:
        return self.index.records[self.index.table.record[self.row]].file

    @property
    def span(self) -> tuple[int, int]:
        return int(self.index.table.start[self.row]), int(self.index.table.stop[self.row])

    def __str__(self) -> str:
        return f"the {self.info.state} of {self.info.name!r}"

    def own(self) -> ReadPlan:
        """Its elements, whatever its role."""
        table, info = self.index.table, self.info
        size, strides = self._of_box(table.boxes.size), self._of_box(table.boxes.strides)
        record = self.index.records[table.record[self.row]]
        copy = StridedCopy(record, size, int(table.origin[self.row]), strides, 0, dense_strides(size))
        return ReadPlan(size, info.dtype, info.name, (copy,)).span(*self.span)

    def region_of(self, tensor: int) -> ReadPlan:
        """The same elements, from the primaries of a whole tensor of the same shape."""
        return read_plan(self.within(stored(self.index, tensor)))

    def within(self, whole: Expression) -> Expression:
        """The same elements of any tensor of the same shape."""
        table, axes = self.index.table, len(self.info.shape)
        offset, size = self._of_box(table.boxes.offset)[:axes], self._of_box(table.boxes.size)[:axes]
        return flat(whole.part(offset, size), *self.span)

    def finding(self, severity: Any, code: str, message: str) -> Finding:
        rank = int(self.index.table.rank[self.row])
        return Finding(severity, code, message, self.info.name, None if rank == NO_RANK else rank, str(self.file))

    def _of_box(self, column: Any) -> Shape:
        return tuple(column[self.index.table.box[self.row]].tolist())


def masters_of_weights(index: CheckpointIndex) -> dict[int, int]:
    """For each whole weight that should be a whole master rounded, that master."""
    table, pairs = index.table, {}
    for states in table.by_name.values():
        if WEIGHT in states and MASTER in states:
            weight, master = both = states[WEIGHT], states[MASTER]
            usable = all(table.tensors[t].dtype in TRAINING_FLOATS and not index.coverage_fault(t) for t in both)
            if usable and table.tensors[weight].shape == table.tensors[master].shape:
                pairs[weight] = master
    return pairs
