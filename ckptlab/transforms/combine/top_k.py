"""Keeping exactly the k largest elements of a delta, in memory that does not depend on its size.

The bits of an fp32 magnitude sort as the magnitude does. So one pass counts the values of the high 16 bits, and a
second counts those of the low 16 where the high ones are at the cut. That gives the k-th magnitude exactly. Of the
elements that equal it, the first in row-major order are kept, and a short third pass finds the last of those.
Everything is counted in integers, so neither the device nor the size of the chunks changes the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.engine.passes import Passes, Statistic
from ckptlab.engine.scan import ChunkResult, Scan
from ckptlab.errors import CkptlabError
from ckptlab.transforms.combine.method import Terms
from ckptlab.transforms.combine.task_arithmetic import deltas_of, positions_in
from ckptlab.view.expressions import flat
from ckptlab.view.positioned import Box

PASSES = 3
DIGIT_BITS = 16
DIGITS = 2**DIGIT_BITS
MOST_SECTIONS = 16  # the second pass counts each section of a tensor apart, so that the third reads only one


@dataclass(frozen=True)
class Cut:
    """Keeps the magnitudes above `magnitude`, and those equal to it up to the position `last`."""

    magnitude: float
    last: float = math.inf

    def __call__(self, box: Box, delta: Any) -> None:
        sizes = delta.abs().float()
        if box.last <= self.last:
            delta.mul_(sizes.ge_(self.magnitude))
        elif box.first > self.last:
            delta.mul_(sizes.gt_(self.magnitude))
        else:
            is_early = positions_in(box, delta.device) <= self.last
            delta.mul_((sizes > self.magnitude) | ((sizes == self.magnitude) & is_early))


class _Boundary(NamedTuple):
    """The k-th largest magnitude of a delta. The last element to keep is the `rank`-th that has it in a section."""

    bits: int
    rank: int = 0  # from 1; or 0 if all that have it are kept
    start: int = 0
    stop: int = 0

    @property
    def magnitude(self) -> float:
        return float(np.int32(self.bits).view(np.float32))


def find_cuts(tensors: Sequence[Terms], counts: Sequence[int], passes: Passes) -> list[list[Cut]]:
    """Return, for each tensor and each of its deltas, the cut that keeps the tensor's count."""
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
    return [[Cut(one.magnitude, next(lasts) if one.rank else math.inf) for one in own] for own in boundaries]


def _high_digits(terms: Terms, count: int) -> Statistic:
    return Statistic(Scan(_count_high, terms, join=_added), partial(_choose_high, len(terms) - 1, count))


def _boundaries(terms: Terms, highs: Sequence[Sequence[int]]) -> Statistic:
    digits, ranks = zip(*highs, strict=True)
    scan = Scan(partial(_count_low, digits), terms, join=_added)
    return Statistic(scan, partial(_choose_low, digits, ranks, terms[0].numel))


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


def _count_low(highs: Sequence[int], *tensors: Any) -> Any:
    # What is left after the xor is the low digit, where the high digit is the one that is sought.
    rests = [bits.bitwise_xor_(high << DIGIT_BITS) for bits, high in zip(_magnitude_bits(*tensors), highs, strict=True)]
    return _histograms([rest[rest < DIGITS] for rest in rests])


def _histograms(digits: Sequence[Any]) -> Any:
    """Return two rows: the bins that are not empty, and their counts. Each model has a bin for each digit."""
    import torch

    columns = []
    for model, own in enumerate(digits):
        counts = own.bincount()
        seen = counts.nonzero().flatten()
        columns.append(torch.stack([seen + model * DIGITS, counts[seen]]))
    return torch.cat(columns, dim=1)


def _mark_equal(bits: int, tuned: Any, base: Any) -> Any:
    """Return a bit for each element, as `numpy.packbits` would."""
    import torch

    (own,) = _magnitude_bits(tuned, base)
    marks = torch.nn.functional.pad(own.eq_(bits), (0, -len(own) % 8)).view(-1, 8)
    return (marks * marks.new_tensor([128, 64, 32, 16, 8, 4, 2, 1])).sum(dim=1).to(torch.uint8)


def _added(histograms: Sequence[Any]) -> NDArray[Any]:
    """Return the sum of a task's histograms, in the same two rows."""
    bins, counts = np.concatenate([one.numpy() for one in histograms], axis=1)
    total = np.bincount(bins, counts)  # in fp64, which counts exactly up to 2**53
    rows = np.stack([seen := np.flatnonzero(total), total[seen].astype(np.int64)])
    return rows.astype(np.min_scalar_type(rows.max(initial=0)))


# These take the chunks of one tensor, in order.


def _choose_high(models: int, count: int, chunks: Iterator[ChunkResult]) -> list[tuple[int, int]]:
    counts = np.zeros((models, DIGITS), np.int64)
    for chunk in chunks:
        bins, times = chunk.result
        counts.flat[bins] += times.astype(np.int64)
    return [_digit_at(own, count) for own in counts]


def _choose_low(
    highs: Sequence[int], ranks: Sequence[int], numel: int, chunks: Iterator[ChunkResult]
) -> list[_Boundary]:
    starts, sections = list[int](), list[NDArray[np.int64]]()
    for chunk in chunks:
        if not starts or chunk.start - starts[-1] >= numel / MOST_SECTIONS:
            starts.append(chunk.start)
            sections.append(np.zeros((len(highs), DIGITS), np.int64))
        bins, times = chunk.result
        sections[-1].flat[bins] += times.astype(np.int64)
    edges, boundaries = [*starts, numel], []
    for model, (high, rank) in enumerate(zip(highs, ranks, strict=True)):
        low, wanted = _digit_at(sum(section[model] for section in sections), rank)
        bits, equal = high << DIGIT_BITS | low, np.array([section[model, low] for section in sections])
        if bits == 0 or wanted == equal.sum():  # to keep a zero is to drop it
            boundaries.append(_Boundary(bits))
        else:
            at, within = _bin_at(equal, wanted)
            boundaries.append(_Boundary(bits, within, edges[at], edges[at + 1]))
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


def _bin_at(counts: NDArray[np.int64], rank: int) -> tuple[int, int]:
    """Return the bin of the `rank`-th element, and its rank within that bin. Ranks count from 1."""
    reached = counts.cumsum()
    if (at := int(reached.searchsorted(rank))) == len(counts):
        raise _inconsistent()
    return at, int(rank - reached[at] + counts[at])


def _inconsistent() -> CkptlabError:
    return CkptlabError("A tensor gave other values when it was read again. See that nothing is writing to the models.")
