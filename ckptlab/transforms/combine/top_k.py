"""Keeping exactly the k largest elements of a delta, in memory that does not depend on its size.

The bits of an fp32 magnitude sort as the magnitude does. So one pass counts the values of the high 16 bits, and a
second counts those of the low 16 where the high ones are at the cut. That gives the k-th magnitude exactly. Of the
elements that equal it, the first in row-major order are kept, and a short third pass finds the last of those.
Everything is counted in integers, so neither the device nor the size of the chunks changes the result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.regions import dense_strides
from ckptlab.engine.passes import Passes, Statistic
from ckptlab.engine.scan import ChunkResult, Scan
from ckptlab.errors import CkptlabError
from ckptlab.transforms.combine.method import Terms
from ckptlab.transforms.combine.task_arithmetic import deltas_of
from ckptlab.view.expressions import flat
from ckptlab.view.positioned import Box

PASSES = 3
DIGIT_BITS = 16
DIGITS = 2**DIGIT_BITS
MOST_SECTIONS = 16  # the second pass counts each section of a tensor apart, so that the third reads only one
LEAST_SECTION = 2**17  # elements


@dataclass(frozen=True)
class Threshold:
    """Keeps the magnitudes above `magnitude`, and those equal to it up to the position `last`."""

    magnitude: float
    last: float = math.inf

    def __call__(self, box: Box, delta: Any) -> None:
        if not box.first <= self.last < box.last:
            self._trim(delta, keeps_equal=box.last <= self.last)
            return
        ahead = int(self.last) - box.first
        for stride in dense_strides(box.whole):  # along each axis, only one row can lie on both sides of `last`
            row, ahead = divmod(ahead, stride)
            self._trim(delta[:row], keeps_equal=True)
            if row >= len(delta):
                return
            self._trim(delta[row + 1 :], keeps_equal=False)
            delta = delta[row]
        self._trim(delta, keeps_equal=True)

    def _trim(self, delta: Any, keeps_equal: bool) -> None:
        import torch

        if delta.dtype == torch.float32 and math.isfinite(self.magnitude):  # one step does it, and keeps a NaN
            below = float(np.nextafter(np.float32(self.magnitude), np.float32(0)))
            torch.ops.aten.hardshrink.out(delta, below if keeps_equal else self.magnitude, out=delta)
        else:
            sizes = delta.abs().float()
            delta.mul_(sizes.ge_(self.magnitude) if keeps_equal else sizes.gt_(self.magnitude))


class _Boundary(NamedTuple):
    """The k-th largest magnitude of a delta. The last element to keep is the `rank`-th that has it in a section."""

    bits: int
    rank: int = 0  # from 1; or 0 if all that have it are kept
    start: int = 0
    stop: int = 0

    @property
    def magnitude(self) -> float:
        return float(np.int32(self.bits).view(np.float32))


def find_thresholds(tensors: Sequence[Terms], counts: Sequence[int], passes: Passes) -> list[list[Threshold]]:
    """Return, for each tensor and each of its deltas, the threshold that keeps the tensor's count."""
    highs = passes.run([_high_digits(terms, count) for terms, count in zip(tensors, counts, strict=True)])
    found = passes.run([_boundaries(terms, high) for terms, high in zip(tensors, highs, strict=True)])
    boundaries = [[_Boundary(*one) for one in of_tensor] for of_tensor in found]
    shared = [
        _last_kept((term, terms[-1]), boundary)
        for terms, of_tensor in zip(tensors, boundaries, strict=True)
        for term, boundary in zip(terms[:-1], of_tensor, strict=True)
        if boundary.rank
    ]
    lasts = iter(passes.run(shared))
    return [[Threshold(one.magnitude, next(lasts) if one.rank else math.inf) for one in own] for own in boundaries]


def _high_digits(terms: Terms, count: int) -> Statistic:
    return Statistic(Scan(_count_high, terms, join=_added), partial(_choose_high, len(terms) - 1, count))


def _boundaries(terms: Terms, highs: Sequence[Sequence[int]]) -> Statistic:
    digits, ranks = zip(*highs, strict=True)
    length = max(LEAST_SECTION, -(-terms[0].numel // MOST_SECTIONS))
    scan = Scan(partial(_count_low, digits, length), terms, takes_start=True, join=_added)
    return Statistic(scan, partial(_choose_low, digits, ranks, length, terms[0].numel))


def _last_kept(terms: Terms, boundary: _Boundary) -> Statistic:
    section = tuple(flat(term, boundary.start, boundary.stop) for term in terms)
    return Statistic(Scan(partial(_mark_equal, boundary.bits), section), partial(_choose_last, boundary))


# These run on a worker: the counting on its device, chunk by chunk.


def _magnitude_bits(*tensors: Any) -> list[Any]:
    import torch

    # Clearing the sign's bit is `abs`, and is sure to clear a NaN's too.
    return [delta.float().view(torch.int32).bitwise_and_(0x7FFF_FFFF) for delta in deltas_of(*tensors)]


def _count_high(*tensors: Any) -> Any:
    return _histograms([bits.bitwise_right_shift_(DIGIT_BITS) for bits in _magnitude_bits(*tensors)])


def _count_low(highs: Sequence[int], length: int, start: int, *tensors: Any) -> Any:
    """Return a histogram for each model, in each section of `length` elements that the chunk meets."""
    # What is left after the xor is the low digit, where the high digit is the one that is sought.
    rests = [bits.bitwise_xor_(high << DIGIT_BITS) for bits, high in zip(_magnitude_bits(*tensors), highs, strict=True)]
    edges = range(-(start % length), len(rests[0]), length)
    pieces = [rest[max(edge, 0) : edge + length] for edge in edges for rest in rests]
    lows = [piece.index_select(0, _places(operator.lt, piece, DIGITS)) for piece in pieces]
    return _histograms(lows, first=start // length * len(highs))


def _histograms(digits: Sequence[Any], first: int = 0) -> Any:
    """Return two rows: the bins that are not empty, and their counts. Each histogram has a bin for each digit."""
    import torch

    columns = []
    for number, own in enumerate(digits, first):
        counts = own.bincount()
        seen = _places(operator.gt, counts, 0)
        columns.append(torch.stack([seen + number * DIGITS, counts.index_select(0, seen)]))
    return torch.cat(columns, dim=1)


def _places(compare: Callable[[Any, int], Any], values: Any, bound: int) -> Any:
    """Return the indices at which a comparison holds. On the CPU, numpy finds them several times as quickly."""
    import torch

    if values.is_cpu:
        return torch.from_numpy(np.flatnonzero(compare(values.numpy(), bound)))
    return compare(values, bound).nonzero().flatten()


def _mark_equal(bits: int, tuned: Any, base: Any) -> Any:
    """Return a bit for each element, as `numpy.packbits` would."""
    import torch

    (own,) = _magnitude_bits(tuned, base)
    marks = torch.nn.functional.pad(own.eq_(bits), (0, -len(own) % 8)).view(-1, 8)
    return (marks * marks.new_tensor([128, 64, 32, 16, 8, 4, 2, 1])).sum(dim=1).to(torch.uint8)


def _added(histograms: Sequence[Any]) -> NDArray[Any]:
    """Return the sum of histograms, in the same two rows."""
    bins, counts = np.concatenate([np.asarray(one, np.int64) for one in histograms], axis=1)
    seen, places = np.unique(bins, return_inverse=True)
    rows = np.stack([seen, np.bincount(places, counts).astype(np.int64)])  # fp64 counts exactly up to 2**53
    return rows.astype(np.min_scalar_type(rows.max(initial=0)))


# These take the chunks of one tensor, in order.


def _choose_high(models: int, count: int, chunks: Iterator[ChunkResult]) -> list[tuple[int, int]]:
    counts = np.zeros((models, DIGITS), np.int64)
    for chunk in chunks:
        bins, times = chunk.result
        counts.flat[bins] += times.astype(np.int64)
    return [_digit_at(own, count) for own in counts]


def _choose_low(
    highs: Sequence[int], ranks: Sequence[int], length: int, numel: int, chunks: Iterator[ChunkResult]
) -> list[_Boundary]:
    bins, times = reduce(lambda *two: _added(two), (chunk.result for chunk in chunks)).astype(np.int64)
    sections, models, lows = np.unravel_index(bins, (MOST_SECTIONS, len(highs), DIGITS))
    boundaries = []
    for model, (high, rank) in enumerate(zip(highs, ranks, strict=True)):
        own = models == model
        low, wanted = _digit_at(np.bincount(lows[own], times[own], DIGITS), rank)
        own &= lows == low
        bits, equal = high << DIGIT_BITS | low, np.bincount(sections[own], times[own])
        if bits == 0 or wanted == equal.sum():  # to keep a zero is to drop it
            boundaries.append(_Boundary(bits))
        else:
            at, within = _bin_at(equal, wanted)
            boundaries.append(_Boundary(bits, within, at * length, min((at + 1) * length, numel)))
    return boundaries


def _choose_last(boundary: _Boundary, chunks: Iterator[ChunkResult]) -> int:
    rank = boundary.rank
    for chunk in chunks:
        places = np.flatnonzero(np.unpackbits(chunk.result.numpy()))
        if rank <= len(places):
            return boundary.start + chunk.start + int(places[rank - 1])
        rank -= len(places)
    raise _inconsistent()


def _digit_at(counts: Any, rank: int) -> tuple[int, int]:
    """Return the digit of the `rank`-th largest element, and its rank among those with that digit."""
    from_top, within = _bin_at(counts[::-1], rank)
    return DIGITS - 1 - from_top, within


def _bin_at(counts: NDArray[Any], rank: int) -> tuple[int, int]:
    """Return the bin of the `rank`-th element, and its rank within that bin. Ranks count from 1."""
    reached = counts.cumsum()
    if (at := int(reached.searchsorted(rank))) == len(counts):
        raise _inconsistent()
    return at, int(rank - reached[at] + counts[at])


def _inconsistent() -> CkptlabError:
    return CkptlabError("A tensor gave other values when it was read again. See that nothing is writing to the models.")
