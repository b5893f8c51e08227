"""How ZeRO deals a group of parameters out to data ranks. Readers and previews share this arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ckptlab.basics.limits import MAX_PIECES
from ckptlab.core.regions import Ints
from ckptlab.errors import UnsupportedError

T = TypeVar("T")


class FlatPartition(NamedTuple):
    """One parameter's fragments: partition `part[i]` holds its elements from `start[i]` to `stop[i]`."""

    part: Ints
    start: Ints
    stop: Ints
    position: Ints  # of each fragment in its partition

    def span_of(self, part: int) -> tuple[int, int]:
        """Return the range of elements that one partition holds, which may be empty."""
        at = part - int(self.part[0]) if len(self.part) else -1  # a parameter's partitions are consecutive
        return (int(self.start[at]), int(self.stop[at])) if 0 <= at < len(self.part) else (0, 0)


class Partitions(NamedTuple):
    length: int  # of each partition, with its padding
    needed: Ints  # of each partition, without the padding at its end
    spreads: list[FlatPartition]


def round_robin(items: Sequence[T], parts: int) -> list[T]:
    """Put names in the flat order of `round_robin_gradients`: 0, N, 2N, ..., 1, N + 1, ..."""
    return [item for part in range(parts) for item in items[part::parts]]


def by_precision(names: Iterable[str], fp32: Collection[str]) -> list[list[str]]:
    """Split a group as stage 3 does: the 16-bit names, then those kept in `fp32`. An empty run is left out."""
    runs: list[list[str]] = [[], []]
    for name in names:
        runs[name in fp32].append(name)
    return [run for run in runs if run]


def sub_groups(numels: Mapping[str, int], fp32: Collection[str], parts: int, limit: float) -> Iterator[list[str]]:
    """Split a group into stage 3's flat buffers. Each has one dtype, and ends once a rank's share reaches `limit`."""
    for run in by_precision(numels, fp32):
        first, share = 0, 0
        for end, name in enumerate(run, 1):
            share += -(-numels[name] // parts)
            if share >= limit or end == len(run):
                yield run[first:end]
                first, share = end, 0


def flat_length(total: int, parts: int) -> int:
    return 2 * -(-total // (2 * parts))  # even, so that 16-bit partitions start at multiples of 4 bytes


def flat_partitions(numels: Sequence[int], parts: int, gaps: Sequence[int] | None = None) -> Partitions:
    """Stages 1 and 2: the parameters, each followed by its gap, are joined and then cut evenly."""
    sizes = [numel + gap for numel, gap in zip(numels, gaps or [0] * len(numels), strict=True)]
    length, spreads, first = flat_length(sum(sizes), parts), [], 0
    needed = np.zeros(parts, np.int64)
    for numel, size in zip(numels, sizes, strict=True):
        part = np.arange(first // length, -(-(first + numel) // length)) if numel else np.arange(0)
        start, stop = (np.clip(bound * length - first, 0, numel) for bound in (part, part + 1))
        spreads.append(FlatPartition(part, start, stop, first + start - part * length))
        needed[part] = first + stop - part * length
        first += size
    return Partitions(length, needed, spreads)


def per_parameter_partitions(numels: Sequence[int], parts: int) -> Partitions:
    """Partition as stage 3 does. Each parameter is padded and cut on its own, and a partition joins its fragments."""
    if sum(min(numel, parts) for numel in set(numels)) > MAX_PIECES:
        raise UnsupportedError(f"{parts:,} partitions would make over {MAX_PIECES:,} pieces. Use fewer ranks.")
    fragments: dict[int, tuple[Ints, Ints, Ints]] = {}  # a model has few distinct sizes
    length, spreads = 0, []
    for numel in numels:
        width = -(-numel // parts)
        if numel not in fragments:
            part = np.arange(-(-numel // width) if numel else 0)
            fragments[numel] = part, part * width, np.minimum((part + 1) * width, numel)
        spreads.append(FlatPartition(*fragments[numel], np.broadcast_to(length, fragments[numel][0].shape)))
        length += width
    return Partitions(length, np.full(parts, length), spreads)


def row_partitions(shape: Sequence[int], parts: int) -> FlatPartition:
    """FSDP2: each rank has the same number of rows, until they run out."""
    rows, row = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    part, width = np.arange(parts), -(-rows // parts)
    start, stop = (np.minimum(bound * width, rows) * row for bound in (part, part + 1))
    return FlatPartition(part, start, stop, np.zeros(parts, np.int64))
