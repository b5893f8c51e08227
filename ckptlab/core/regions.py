"""Regions of tensors. A region is a box, narrowed to a flat range of the box's row-major elements.

Row-major order is the same in every box of a tensor. So a flat range of one box is a flat range of any box
inside it, and the intersection of two regions is again a region.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Shape = tuple[int, ...]


def dense_strides(size: Sequence[int]) -> Shape:
    return tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))


def padded(rows: Sequence[Sequence[int]], axes: int, fill: int) -> Ints:
    """Stack shapes or offsets of any length in one array. Trailing axes of size 1 do not change row-major order."""
    full = [row if len(row) == axes else (*row, *[fill] * (axes - len(row))) for row in rows]
    return np.fromiter(itertools.chain.from_iterable(full), np.int64).reshape(len(rows), axes)


def ranges(starts: NDArray[np.integer], stops: NDArray[np.integer]) -> tuple[Ints, Ints]:
    """Return every number of every range, and the range that each came from."""
    lengths = np.maximum(stops - starts, 0)
    which = np.arange(len(starts)).repeat(lengths)
    return np.arange(len(which)) + (starts - lengths.cumsum() + lengths)[which], which


def inner_sizes(size: Ints) -> Ints:
    """Return the `dense_strides` of each row."""
    inner = np.ones_like(size)
    inner[:, :-1] = np.cumprod(size[:, :0:-1], axis=1)[:, ::-1]
    return inner


@dataclass(frozen=True)
class Regions:
    """A row per region. `offset` and `size` have a column per axis; a single row broadcasts."""

    offset: Ints
    size: Ints
    start: Ints
    stop: Ints

    @classmethod
    def one(cls, offset: Shape, size: Shape, start: int, stop: int, axes: int) -> Regions:
        return cls(padded([offset], axes, 0), padded([size], axes, 1), np.array([start]), np.array([stop]))

    @property
    def count(self) -> Ints:
        return np.maximum(self.stop - self.start, 0)

    def intersect(self, other: Regions) -> Regions:
        offset = np.maximum(self.offset, other.offset)
        size = np.maximum(np.minimum(self.offset + self.size, other.offset + other.size) - offset, 0)
        start = np.maximum(*(side.count_before(side.start, offset, size) for side in (self, other)))
        stop = np.minimum(*(side.count_before(side.stop, offset, size) for side in (self, other)))
        return Regions(offset, size, start, stop)

    def count_before(self, position: Ints, offset: Ints, size: Ints) -> Ints:
        """Count the elements of the box (`offset`, `size`) that come before flat `position` of this region's box."""
        if (size == self.size).all() and (offset == self.offset).all():  # as for ZeRO's partitions
            return np.minimum(position, size.prod(1))
        own_inner, inner = np.maximum(inner_sizes(self.size), 1), inner_sizes(size)
        count, inside = np.zeros(1, np.int64), np.ones(1, bool)
        for axis in range(size.shape[1]):
            index, position = np.divmod(position, own_inner[:, axis])
            index = index + self.offset[:, axis] - offset[:, axis]
            count = count + inside * np.minimum(np.maximum(index, 0), size[:, axis]) * inner[:, axis]
            inside = inside & (index >= 0) & (index < size[:, axis])
        return count

    def hull(self, whole: Ints) -> tuple[Ints, Ints]:
        """Return the smallest flat range of the whole tensor that holds each region. No region may be empty."""
        origin = np.zeros_like(whole)
        return self.count_before(self.start, origin, whole), self.count_before(self.stop - 1, origin, whole) + 1


def boxes_of_range(size: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a flat range of a box into boxes (corner, size), in order. There are at most two for each axis."""
    if start >= stop:
        return
    if not size:
        yield (), ()
        return
    inner = math.prod(size[1:])
    first, last = -(-start // inner), stop // inner  # the rows that the range holds whole

    def within(row: int) -> Iterator[tuple[Shape, Shape]]:
        for corner, part in boxes_of_range(size[1:], max(start - row * inner, 0), min(stop - row * inner, inner)):
            yield (row, *corner), (1, *part)

    if start % inner:
        yield from within(first - 1)
    if first < last:
        yield (first, *[0] * (len(size) - 1)), (last - first, *size[1:])
    if stop % inner and last >= first:
        yield from within(last)


def dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, index, strides))


def count_before(position: int, whole: Shape, corner: Shape, size: Shape) -> int:
    """Return how many elements of the box (`corner`, `size`) come before flat `position` of the `whole`."""
    count = 0
    for stride, inner, first, length in zip(dense_strides(whole), dense_strides(size), corner, size, strict=True):
        index, position = divmod(position, stride)
        count += min(max(index - first, 0), length) * inner
        if not first <= index < first + length:
            break
    return count


def spans(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    most = max(1, most)
    return ((first, min(first + most, stop)) for first in range(start, stop, most))


def bands(shape: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a tensor into unbroken boxes (corner, size) of at most `most` elements, in order.

    A band has a power of two of rows, so that bands seldom part an attention head or a block of a quantised weight.
    """
    if math.prod(shape) <= (most := max(most, 1)):
        yield (0,) * len(shape), shape
        return
    axis, inner = next((axis, inner) for axis, inner in enumerate(dense_strides(shape)) if inner <= most)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start, stop in spans(0, shape[axis], 2 ** ((most // inner).bit_length() - 1)):
            yield (*outer, start, *[0] * len(shape[axis + 1 :])), (*[1] * axis, stop - start, *shape[axis + 1 :])
