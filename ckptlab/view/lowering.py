"""Lowering, which turns an expression into plain data that a worker can run.

Whatever only picks and joins stored elements becomes one `ReadPlan`. The nodes above those stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Regions, Shape, boxes_of_range, count_before, dense_strides, dot
from ckptlab.errors import DamagedError
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.records import Record
from ckptlab.view.expressions import Concat, Expression, FlatSlice, Slice, Stored, UnitAxis, concat, reshape
from ckptlab.view.reads import ReadPlan, StridedCopy


def lowered(expression: Expression) -> Expression:
    if expression.is_copy:
        return read_plan(expression)
    if isinstance(expression, FlatSlice):
        source, start = expression.inputs[0], expression.start
        parts = (source.part(*box) for box in boxes_of_range(source.shape, start, start + expression.numel))
        return concat([reshape(lowered(part), (part.numel,)) for part in parts])
    return replace(expression, inputs=tuple(map(lowered, expression.inputs)))


def read_plan(expression: Expression) -> ReadPlan:
    """Return the copies that fill an expression whose `is_copy` is true."""
    copies = _copies(expression, 0, expression.numel, 0, dense_strides(expression.shape))
    return ReadPlan(expression.shape, expression.dtype, expression.name, tuple(copies))


class JoinedBytes:
    """The bytes of stored tensors, one after another. Those that are neighbours in their file are read as one."""

    def __init__(self) -> None:
        self.nbytes, self._name = 0, ""
        self._parts: list[tuple[Record, int, int]] = []  # with the first byte and the count

    def add(self, tensor: object, nbytes: int) -> bool:
        """Append a tensor of `nbytes`, unless it is anything but a stored one that lies unbroken in one record."""
        if not (isinstance(tensor, Stored) and nbytes):
            return False
        index, number = tensor.index, tensor.tensor
        records, origins = index.table.unbroken
        if (at := records.item(number)) < 0:
            return False
        require_whole(index, number)
        self._parts.append((index.records[at], origins.item(number) * itemsize(tensor.dtype), nbytes))
        self.nbytes, self._name = self.nbytes + nbytes, self._name or tensor.name
        return True

    def plan(self) -> ReadPlan:
        runs: list[list[Any]] = []
        file, end = None, None  # of the last run, if it is plain bytes
        for record, start, count in self._parts:
            is_plain = type(record) is Record and 0 <= start <= record.nbytes - count
            if is_plain and record.file is file and record.start + start == end:
                runs[-1][2] += count
                runs[-1][3] = True
            else:
                runs.append([record, start, count, False])
            file, end = record.file, record.start + start + count if is_plain else None
        copies, target = [], 0
        for record, start, count, is_widened in runs:
            record = Record(record.file, record.start, start + count) if is_widened else record
            copies.append(StridedCopy(record, (count,), start, (1,), target, (1,)))
            target += count
        return ReadPlan((self.nbytes,), "uint8", self._name, tuple(copies))


def require_whole(index: CheckpointIndex, tensor: int) -> None:
    """Refuse a tensor whose pieces leave a gap, which would read as zeros, or overlap."""
    if fault := index.coverage_fault(tensor):
        info = index.table.tensors[tensor]
        raise DamagedError(
            f"{index.path}: the {info.state} of {info.name!r} cannot be read, as {fault[1]}. A file is missing or "
            "of another save; restore it, or use an earlier save.",
            index.path,
        )


def _copies(node: Expression, start: int, stop: int, target: int, strides: Shape) -> Iterator[StridedCopy]:
    """Yield the copies of a flat range of `node`, whose element `i` belongs at `target + i @ strides`."""
    match node:
        case _ if start >= stop:
            pass
        case Stored():
            yield from _from_pieces(node, (0,) * len(node.shape), node.shape, start, stop, target, strides)
        case Slice(inputs=[Stored() as source]):
            yield from _from_pieces(source, node.offset, node.shape, start, stop, target, strides)
        case FlatSlice(inputs=[source], start=first):
            yield from _copies(source, first + start, first + stop, target - first, dense_strides(source.shape))
        case UnitAxis(inputs=[source]):
            yield from _copies(source, start, stop, target, node.fitted(strides, node.numel))
        case Concat():
            for corner, part in zip(node.corners, node.inputs, strict=True):
                first, last = (count_before(position, node.shape, corner, part.shape) for position in (start, stop))
                yield from _copies(part, first, last, target + dot(corner, strides), strides)
        case ReadPlan() if strides == dense_strides(node.shape):
            yield from (one._replace(target=one.target + target + start) for one in node.span(start, stop).copies)
        case _:
            raise ValueError(f"{node.name!r} is not a plain copy")


def _from_pieces(
    source: Stored, offset: Shape, size: Shape, start: int, stop: int, target: int, strides: Shape
) -> Iterator[StridedCopy]:
    require_whole(source.index, source.tensor)
    table = source.index.table
    if (row := table.flat_rows.item(source.tensor)) >= 0 and (size == source.shape or table.counts.item(row) == 1):
        # The pieces are ranges of the tensor, or there is only one, so no boxes need to be intersected.
        steps = dense_strides(source.shape)
        for record, origin, first, last in table.flat_pieces(row, start, stop):
            whole = StridedCopy(source.index.records[record], size, origin + dot(offset, steps), steps, target, strides)
            yield from whole.span(first, last)
        return
    pieces, wanted = table.pieces(table.primaries(source.tensor)), Regions.one(offset, size, start, stop, table.axes)
    common, strides = pieces.regions().intersect(wanted), (*strides, *[1] * (table.axes - len(strides)))
    hits = np.flatnonzero(common.count)
    box, corner = pieces.box[hits], common.offset[hits]
    sources = pieces.origin[hits] + ((corner - table.boxes.offset[box]) * table.boxes.strides[box]).sum(1)
    targets = target + (corner - wanted.offset) @ strides
    columns = pieces.record[hits], common.size[hits], sources, table.boxes.strides[box], targets
    rows = zip(*(column.tolist() for column in (*columns, common.start[hits], common.stop[hits])), strict=True)
    for record, shape, origin, source_strides, first_target, first, last in rows:
        whole = StridedCopy(
            source.index.records[record], tuple(shape), origin, tuple(source_strides), first_target, strides
        )
        yield from whole.span(first, last)
