"""Reading part of a whole tensor, from whichever pieces hold it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.overlap import coverage_fault
from ckptlab.core.regions import Regions, Shape, boxes_of_range, dense_strides
from ckptlab.core.shards import Block
from ckptlab.errors import DamagedError
from ckptlab.formats.output import Raw, Values
from ckptlab.storage.buffers import reused
from ckptlab.storage.fetching import Extent
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import read_strided, span


def spans(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    most = max(1, most)
    return ((first, min(first + most, stop)) for first in range(start, stop, most))


class StridedCopy(NamedTuple):
    """A strided copy from a record into a gather's output, counted in elements."""

    record: Record
    shape: Shape
    source: int
    source_strides: Shape
    target: int
    target_strides: Shape

    def count_before(self, position: int) -> int:
        """How many of its elements land before `position` of the output."""
        rest, count = max(0, position - self.target), 0
        for size, stride, dense in zip(self.shape, self.target_strides, dense_strides(self.shape), strict=True):
            index, rest = divmod(rest, stride)
            if index >= size:
                return count + size * dense
            count += index * dense
        return count


@dataclass(frozen=True)
class ReadPlan:
    """The moves that fill `count` elements. Plain data: it can be run anywhere, and more than once."""

    name: str
    dtype: str
    itemsize: int
    count: int
    copies: tuple[StridedCopy, ...]

    @classmethod
    def raw(cls, raw: Raw) -> ReadPlan:
        return cls(
            raw.record.file.name,
            "uint8",
            1,
            raw.nbytes,
            (StridedCopy(raw.record, (raw.nbytes,), raw.start, (1,), 0, (1,)),),
        )

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def is_in_order(self) -> bool:
        """Its parts read separate bytes. Those of a transposed or a compressed tensor would each read most of it."""
        steps = ([s for n, s in zip(copy.shape, copy.source_strides, strict=True) if n > 1] for copy in self.copies)
        plain = all(copy.record.disk_bytes == copy.record.nbytes for copy in self.copies)
        return plain and all(strides == sorted(strides, reverse=True) for strides in steps)

    @property
    def extents(self) -> Iterator[Extent]:
        for copy in self.copies:
            stop = copy.source + span(copy.shape, copy.source_strides)
            yield copy.record, copy.source * self.itemsize, stop * self.itemsize

    def slices(self, limit: int | None) -> Iterator[ReadPlan]:
        """Its parts of at most `limit` bytes, where that reads nothing twice."""
        if limit is None or self.nbytes <= limit or not self.is_in_order:
            return iter([self])
        return (self.part(start, stop) for start, stop in spans(0, self.count, limit // self.itemsize))

    def part(self, start: int, stop: int) -> ReadPlan:
        copies: list[StridedCopy] = []
        for copy in self.copies:
            if copy.target < stop and (first := copy.count_before(start)) < (last := copy.count_before(stop)):
                copies += _narrowed(copy._replace(target=copy.target - start), first, last)
        return replace(self, count=stop - start, copies=tuple(copies))

    @property
    def is_padded(self) -> bool:
        return sum(math.prod(copy.shape) for copy in self.copies) < self.count

    def fill(self, out: NDArray[np.uint8]) -> None:
        size = self.itemsize
        if self.is_padded:
            out[:] = 0
        for copy in self.copies:
            strides = [stride * size for stride in copy.target_strides]
            target = np.ndarray(copy.shape, f"u{size}" if size <= 8 else f"V{size}", out, copy.target * size, strides)
            with copy.record.file.open() as handle:
                read_strided(copy.record, handle, copy.source, copy.source_strides, target)

    def read(self) -> NDArray[np.uint8]:
        out = np.empty(self.nbytes, np.uint8)
        self.fill(out)
        return out


def filled(reads: Sequence[ReadPlan]) -> list[NDArray[np.uint8]]:
    """The bytes of each, in buffers that this thread's next call fills again."""
    buffers = [reused(slot, gather.nbytes) for slot, gather in enumerate(reads)]
    for gather, buffer in zip(reads, buffers, strict=True):
        gather.fill(buffer)
    return buffers


def require_whole(index: CheckpointIndex, tensor: int) -> None:
    """A gap must never read as zeros, nor an overlap as whichever piece came last."""
    if tensor in index.found_whole:
        return
    if fault := coverage_fault(index.table, tensor):
        info = index.table.tensors[tensor]
        raise DamagedError(
            f"{index.path}: the {info.state} of {info.name!r} cannot be read, as {fault}. A file is missing or "
            "of another save; restore it, or use an earlier save."
        )
    index.found_whole.add(tensor)


def gather(index: CheckpointIndex, values: Values) -> ReadPlan:
    """How to read `values` in the source's dtype."""
    require_whole(index, values.tensor)
    info = index.table.tensors[values.tensor]
    copies = tuple(copy for block in values.shard.blocks for copy in _moves(index, values, block))
    return ReadPlan(info.name, info.dtype, info.itemsize, values.stop - values.start, copies)


def _moves(index: CheckpointIndex, values: Values, block: Block) -> Iterator[StridedCopy]:
    table, rows = index.table, index.table.primaries(values.tensor)
    start, stop = values.shard.span_in(block, values.start, values.stop)
    wanted = Regions.one(block.offset, block.size, int(np.sum(start)), int(np.sum(stop)), table.axes)
    common = table.regions(rows).intersect(wanted)
    strides = dense_strides((*values.shard.shape, *[1] * (table.axes - len(block.size))))
    first = _dot(block.local_offset, strides) - values.start
    for hit in np.flatnonzero(common.count).tolist():
        row, offset = rows[hit], common.offset[hit]
        box = table.box[row]
        whole = StridedCopy(
            index.records[table.record[row]],
            tuple(common.size[hit].tolist()),
            int(table.origin[row] + (offset - table.boxes.offset[box]) @ table.boxes.strides[box]),
            tuple(table.boxes.strides[box].tolist()),
            first + int((offset - wanted.offset[0]) @ strides),
            strides,
        )
        yield from _narrowed(whole, int(common.start[hit]), int(common.stop[hit]))


def _narrowed(copy: StridedCopy, start: int, stop: int) -> Iterator[StridedCopy]:
    """The moves that copy a flat range of `copy`'s box."""
    dense = dense_strides(copy.shape)
    axes = zip(copy.shape, dense, copy.source_strides, copy.target_strides, strict=True)
    if all(size == 1 or own == source == target for size, own, source, target in axes):
        yield StridedCopy(copy.record, (stop - start,), copy.source + start, (1,), copy.target + start, (1,))
        return
    for corner, shape in boxes_of_range(copy.shape, start, stop):
        source, target = _dot(corner, copy.source_strides), _dot(corner, copy.target_strides)
        yield copy._replace(shape=shape, source=copy.source + source, target=copy.target + target)


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=False))
