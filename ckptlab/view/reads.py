"""Read plans, which are the strided copies from files that fill a buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.regions import Shape, boxes_of_range, dense_strides, dot, spans
from ckptlab.storage.buffers import reused
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.fetching import Extent
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import read_strided, span
from ckptlab.view.expressions import Expression


class StridedCopy(NamedTuple):
    """A copy of a box from a record into a buffer, counted in elements."""

    record: Record
    shape: Shape
    source: int
    source_strides: Shape
    target: int
    target_strides: Shape

    @property
    def is_unbroken(self) -> bool:
        return self.source_strides == self.target_strides == (1,)

    def count_before(self, position: int) -> int:
        """Return how many of its elements land before `position` of the buffer."""
        rest, count = max(0, position - self.target), 0
        for size, stride, dense in zip(self.shape, self.target_strides, dense_strides(self.shape), strict=True):
            index, rest = divmod(rest, stride)
            if index >= size:
                return count + size * dense
            count += index * dense
        return count

    def span(self, start: int, stop: int) -> Iterator[StridedCopy]:
        """Yield the copies of a flat range of its box."""
        axes = zip(self.shape, dense_strides(self.shape), self.source_strides, self.target_strides, strict=True)
        if all(size == 1 or own == source == target for size, own, source, target in axes):
            yield StridedCopy(self.record, (stop - start,), self.source + start, (1,), self.target + start, (1,))
            return
        for corner, shape in boxes_of_range(self.shape, start, stop):
            source, target = dot(corner, self.source_strides), dot(corner, self.target_strides)
            yield self._replace(shape=shape, source=self.source + source, target=self.target + target)


@dataclass(frozen=True, slots=True)
class ReadPlan(Expression):
    """The copies that fill a tensor. It is plain data, so it can be run anywhere, and more than once."""

    label: str
    copies: tuple[StridedCopy, ...]

    @classmethod
    def of_bytes(cls, record: Record, start: int = 0, nbytes: int | None = None) -> ReadPlan:
        """Plan to read bytes that are no piece, such as a side file. By default they are the whole record."""
        shape = (record.nbytes if nbytes is None else nbytes,)
        return cls(shape, "uint8", record.file.name, (StridedCopy(record, shape, start, (1,), 0, (1,)),))

    @property
    def name(self) -> str:
        return self.label

    @property
    def is_copy(self) -> bool:
        return True

    @property
    def is_in_order(self) -> bool:
        """Whether its parts read separate bytes. Each part of a transposed or compressed tensor reads most of it."""
        steps = ([s for n, s in zip(copy.shape, copy.source_strides, strict=True) if n > 1] for copy in self.copies)
        plain = all(copy.record.disk_bytes == copy.record.nbytes for copy in self.copies)
        return plain and all(strides == sorted(strides, reverse=True) for strides in steps)

    @property
    def extents(self) -> Iterator[Extent]:
        size = itemsize(self.dtype)
        for copy in self.copies:
            yield copy.record, copy.source * size, (copy.source + span(copy.shape, copy.source_strides)) * size

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        strides, count = dense_strides(self.shape), math.prod(size)
        if span(size, strides) != count:
            return Expression.narrowed(self, offset, size)
        return replace(self.span(start := dot(offset, strides), start + count), shape=size)

    def span(self, start: int, stop: int) -> ReadPlan:
        """Return the plan of a flat range of its elements."""
        copies: list[StridedCopy] = []
        for copy in (one for one in self.copies if one.target < stop):
            if copy.is_unbroken:  # the usual case, and several times quicker
                first, last = max(start - copy.target, 0), min(stop - copy.target, copy.shape[0])
                source, target = copy.source + first, copy.target + first - start
                copies += [StridedCopy(copy.record, (last - first,), source, (1,), target, (1,))] * (first < last)
            elif (first := copy.count_before(start)) < (last := copy.count_before(stop)):
                copies += copy._replace(target=copy.target - start).span(first, last)
        return ReadPlan((stop - start,), self.dtype, self.label, tuple(copies))

    def slices(self, limit: int | None) -> Iterator[ReadPlan]:
        """Yield its parts of at most `limit` bytes, where that reads nothing twice."""
        if limit is None or self.nbytes <= limit or not self.is_in_order:
            return iter([self])
        return (self.span(start, stop) for start, stop in spans(0, self.numel, limit // itemsize(self.dtype)))

    def fill(self, out: NDArray[np.uint8]) -> None:
        size = itemsize(self.dtype)
        if sum(math.prod(copy.shape) for copy in self.copies) < self.numel:
            out[:] = 0
        kind = f"u{size}" if size <= 8 else f"V{size}"
        for file, copies in itertools.groupby(self.copies, attrgetter("record.file")):
            with file.open() as handle:
                for copy in copies:
                    record, shape, source, source_strides, target, target_strides = copy
                    if copy.is_unbroken:
                        record.readinto(handle, source * size, out[target * size : (target + shape[0]) * size].data)
                    else:
                        room = np.ndarray(shape, kind, out, target * size, [step * size for step in target_strides])
                        read_strided(record, handle, source, source_strides, room)

    def read(self) -> NDArray[np.uint8]:
        self.fill(out := np.empty(self.nbytes, np.uint8))
        return out


def filled(reads: Sequence[ReadPlan]) -> list[NDArray[np.uint8]]:
    """Return the bytes of each, in buffers that this thread's next call fills again."""
    buffers = [reused(slot, read.nbytes) for slot, read in enumerate(reads)]
    for read, buffer in zip(reads, buffers, strict=True):
        read.fill(buffer)
    return buffers
