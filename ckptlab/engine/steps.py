"""Finding the steps that fill any range of an output file, without going through the rest of the file."""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptlab.basics.limits import current_limits
from ckptlab.core.regions import Shape, bands, boxes_of_range, dense_strides, spans
from ckptlab.engine.compute import Compute
from ckptlab.engine.segments import LazySegments, Segment, sizes_of
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import Cast, Expression, flat
from ckptlab.view.lowering import JoinedBytes, lowered, read_plan
from ckptlab.view.reads import ReadPlan

CRC_BYTES = 4
BANDS_PER_PART = 4  # a band that straddles two parts of an upload is computed for both, so it had better be small

Content = bytes | ReadPlan | Compute


class Checksum(NamedTuple):
    """A CRC-32 of a range of a file. Tasks give their shares of it, and it is written last."""

    end: int  # of the range
    places: tuple[int, ...]


class Step(NamedTuple):
    """`nbytes` of a content, from its byte `skip` on."""

    offset: int  # in the file
    nbytes: int
    content: Content
    checksum: Checksum | None = None
    skip: int = 0

    @property
    def reads(self) -> list[ReadPlan]:
        if isinstance(self.content, Compute):
            return self.content.reads
        return [self.content] if isinstance(self.content, ReadPlan) else []


Leaf = tuple[int, int, bytes | Expression, Checksum | None]  # with where it starts and ends in the file


class Layout:
    """Where each of some segments lies, if the first is at `offset` of its file."""

    def __init__(self, segments: Iterable[Segment], offset: int = 0, checksum: Checksum | None = None) -> None:
        self._segments, self._checksum = list(segments), checksum
        self._starts = list(itertools.accumulate(sizes_of(self._segments), initial=offset))
        self._begun: dict[int, Layout] = {}  # the lazy segments that the next range will want too

    @property
    def end(self) -> int:
        return self._starts[-1]

    def steps(self, start: int, stop: int, is_exact: bool) -> tuple[tuple[Step, ...], tuple[Checksum, ...]]:
        """Return the steps of a range; and if it `is_exact`, the checksums that have a place in it.

        Otherwise a band of a computed tensor goes whole to the range in which it starts.
        """
        holes: dict[Checksum, None] = {}
        leaves = self._leaves(start, stop, holes if is_exact else None)
        return tuple(_steps(leaves, start, stop, is_exact)), tuple(holes)

    def _leaves(self, start: int, stop: int, holes: dict[Checksum, None] | None) -> Iterator[Leaf]:
        if holes is not None:
            low, high = (bisect_left(self._places, (at,)) for at in (start - CRC_BYTES + 1, stop))
            holes.update((checksum, None) for _, checksum in self._places[low:high])
        starts, count = self._starts, len(self._segments)
        first = bisect_left(starts, start)
        for at in range(max(0, first - (starts[first] > start)), bisect_left(starts, stop, hi=count)):
            if not isinstance(segment := self._segments[at], LazySegments):
                yield starts[at], starts[at + 1], segment, self._checksum
                continue
            inner = self._begun.pop(at, None) or Layout(segment.segments(), starts[at], self._checksum_of(at))
            if excess := inner.end - starts[at + 1]:
                raise ValueError(f"a run of segments is {excess} bytes off the size that it was laid out with")
            if inner.end > stop:
                self._begun[at] = inner
            yield from inner._leaves(start, stop, holes)

    def _checksum_of(self, at: int) -> Checksum | None:
        if isinstance(segment := self._segments[at], LazySegments) and segment.crc_at and segment.nbytes:
            return Checksum(self._starts[at + 1], tuple(self._starts[at] + place for place in segment.crc_at))
        return self._checksum

    @functools.cached_property
    def _places(self) -> list[tuple[int, Checksum]]:
        """The places of its own segments' CRCs, in order."""
        checksums = (one for one in map(self._checksum_of, range(len(self._segments))) if one != self._checksum)
        places = sorted((place, one) for one in checksums if one for place in one.places)
        if places and not self._starts[0] <= places[0][0] <= places[-1][0] <= self.end - CRC_BYTES:
            raise ValueError("a CRC lies outside the run of segments that holds its range")
        return places


def _steps(leaves: Iterable[Leaf], start: int, stop: int, is_exact: bool) -> Iterator[Step]:
    """Small stored tensors that follow each other become one step, as a step costs more than their bytes do."""
    most, joined = current_limits().output_slice_bytes, JoinedBytes()
    joined_at, joined_checksum = start, None
    for offset, end, segment, checksum in leaves:
        fits = start <= offset and end <= stop and end - offset <= most
        if joined.nbytes:
            if fits and checksum == joined_checksum and end - joined_at <= most and joined.add(segment, end - offset):
                continue
            yield Step(joined_at, joined.nbytes, joined.plan(), joined_checksum)
            joined = JoinedBytes()
        if fits and joined.add(segment, end - offset):
            joined_at, joined_checksum = offset, checksum
        elif end > offset:
            low, high = max(start - offset, 0), min(stop, end) - offset
            for first, last, content, skip in _contents(segment, low, high, is_exact):
                yield Step(offset + first, last - first, content, checksum, skip)
    if joined.nbytes:
        yield Step(joined_at, joined.nbytes, joined.plan(), joined_checksum)


def _contents(
    segment: bytes | Expression, low: int, high: int, is_exact: bool
) -> Iterator[tuple[int, int, Content, int]]:
    """Cut a range of a segment's bytes into parts that each read and write about `task_bytes` at most.

    Yield each part's range, its content, and how many bytes of the content come before the range.
    """
    if isinstance(segment, bytes):
        yield low, high, segment[low:high], 0
        return
    size, most = itemsize(segment.dtype), segment.numel * current_limits().task_bytes // segment.footprint
    first, last = low // size, -(-high // size)
    if segment.is_copy or (isinstance(segment, Cast) and segment.inputs[0].is_copy):
        for begin, end in spans(first, last, most):
            part = flat(segment, begin, end)
            content = read_plan(part) if segment.is_copy else Compute((lowered(part),))
            yield max(low, begin * size), min(high, end * size), content, max(low - begin * size, 0)
        return
    for begin, end in _bands_around(segment.shape, most // BANDS_PER_PART if is_exact else most, first, last):
        if is_exact or begin * size >= low:
            (box,) = boxes_of_range(segment.shape, begin, end)
            stop = min(high, end * size) if is_exact else end * size
            yield max(low, begin * size), stop, Compute((lowered(segment.part(*box)),)), max(low - begin * size, 0)


def _bands_around(shape: Shape, most: int, first: int, last: int) -> Iterator[tuple[int, int]]:
    """Yield the flat range of each of a tensor's `bands` that holds an element from `first` to `last`."""
    step = math.prod(next(bands(shape, most))[1])
    period = min(one for one in (math.prod(shape), *dense_strides(shape)) if one >= step)  # after which they start anew
    begin = first - first % period % step
    while begin < last:
        end = min(begin + step, begin - begin % period + period)
        yield begin, end
        begin = end
