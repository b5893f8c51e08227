"""How ZeRO deals a group of parameters out to data ranks. Readers and previews share this arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ckptlab.core.regions import Ints
from ckptlab.core.shards import FlatPartition

T = TypeVar("T")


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
    """Partition as stages 1 and 2 do. The parameters, each followed by its gap, are joined and then cut evenly."""
    sizes = [numel + gap for numel, gap in zip(numels, gaps or [0] * len(numels), strict=True)]
    length, spreads, first = flat_length(sum(sizes), parts), [], 0
    needed = np.zeros(parts, np.int64)
    for numel, size in zip(numels, sizes, strict=True):
        spreads.append(spread := FlatPartition(numel, max(length, 1), first))
        for part in spread.parts:
            needed[part] = min(first + numel - part * length, length)
        first += size
    return Partitions(length, needed, spreads)


def per_parameter_partitions(numels: Sequence[int], parts: int) -> Partitions:
    """Partition as stage 3 does. Each parameter is padded and cut on its own, and a partition joins its fragments."""
    length, spreads = 0, []
    for numel in numels:
        width = -(-numel // parts)
        spreads.append(FlatPartition(numel, max(width, 1), position=length))
        length += width
    return Partitions(length, np.full(parts, length), spreads)


def row_partitions(shape: Sequence[int], parts: int) -> FlatPartition:
    """Partition as FSDP2 does. Each rank has the same number of rows, until they run out."""
    rows, row = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    return FlatPartition(rows * row, max(-(-rows // parts) * row, 1))
