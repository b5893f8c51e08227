"""Whether one tensor is another with its elements moved: transposed, or in another order along one axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ckptlab.analysis.diff import chunks
from ckptlab.analysis.diff.batched_scans import Inquiry, Question, box, holds
from ckptlab.core.regions import Ints, Shape
from ckptlab.core.shards import with_axis
from ckptlab.engine.scan import Scan
from ckptlab.view.expressions import Expression

TILE_ELEMENTS = 2**19
PROBE_SIDE = 16
LONGEST_AXIS = 2**21  # a fingerprint is kept for each place along it


def _tiles(shape: Shape, tile: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the size and the offset of each tile of `shape`."""
    for offset in itertools.product(*(range(0, length, step) for length, step in zip(shape, tile, strict=True))):
        yield tuple(min(step, length - at) for length, step, at in zip(shape, tile, offset, strict=True)), offset


def _band(shape: Shape) -> Shape:
    """The largest tile that is one unbroken run of the tensor."""
    return tuple(min(n, max(1, TILE_ELEMENTS // math.prod(shape[axis + 1 :]))) for axis, n in enumerate(shape))


def _shaped(function: Callable[..., Any], dtype: str, *tiles: Expression) -> Scan:
    return Scan(chunks.Rounded(function, dtype), tiles, whole=True)


def is_transposed(a: Expression, b: Expression, dtype: str) -> Inquiry[bool]:
    shape, side = a.shape, math.isqrt(TILE_ELEMENTS)
    if len(shape) != 2 or shape[::-1] != b.shape:
        return False
    for part in (tuple(min(n, PROBE_SIDE) for n in shape), shape):
        scans = [
            _shaped(chunks.is_transpose, dtype, box(a, size, offset), box(b, size[::-1], offset[::-1]))
            for size, offset in _tiles(part, (side, side))
        ]
        if not (yield from holds(scans)):
            return False
    return True


def reordering(a: Expression, b: Expression, dtype: str) -> Inquiry[tuple[int, int] | None]:
    """Find the axis along which `b` is `a` in another order, and the number of blocks.

    Fingerprints only suggest an order: every element is compared.
    """
    for axis, (ours, theirs) in (yield from _fingerprints(a, b, dtype)).items():
        source = np.empty(len(ours), np.int64)
        source[np.argsort(theirs, kind="stable")] = np.argsort(ours, kind="stable")
        starts = [0, *(np.flatnonzero(np.diff(source) != 1) + 1).tolist()]
        plausible = len(starts) > 1 and np.array_equal(ours[source], theirs)
        if plausible and (yield from holds(list(_proof(a, b, dtype, axis, source, starts)))):
            return axis, len(starts)
    return None


def _fingerprints(a: Expression, b: Expression, dtype: str) -> Inquiry[dict[int, Ints]]:
    """Return, by axis, a number for each slice along it: a row for `a`, and one for `b`."""
    shape = a.shape
    axes = tuple(axis for axis, length in enumerate(shape) if 1 < length <= LONGEST_AXIS)
    tiles = list(_tiles(shape, _band(shape))) if axes else []

    def add(sums: dict[int, Ints], at: int, result: Any) -> dict[int, Ints]:
        (size, offset), rest = tiles[at], result.numpy()
        for axis in axes:
            sums[axis][:, offset[axis] : offset[axis] + size[axis]] += rest[:, : size[axis]]
            rest = rest[:, size[axis] :]
        return sums

    scans = [_shaped(chunks.Fingerprints(axes), dtype, box(a, *tile), box(b, *tile)) for tile in tiles]
    return (yield Question(scans, {axis: np.zeros((2, shape[axis]), np.int64) for axis in axes}, add))


def _proof(a: Expression, b: Expression, dtype: str, axis: int, source: Ints, starts: list[int]) -> Iterator[Scan]:
    shape, band = a.shape, _band(a.shape)
    if band[axis] == shape[axis]:
        for tile in _tiles(shape, band):
            yield _shaped(chunks.IsPermutation(axis, source), dtype, box(a, *tile), box(b, *tile))
        return
    for start, stop in itertools.pairwise([*starts, shape[axis]]):
        size = with_axis(shape, axis, stop - start)
        ours, theirs = (with_axis((0,) * len(shape), axis, at) for at in (int(source[start]), start))
        yield Scan(chunks.Rounded(chunks.all_same, dtype), (box(a, size, ours), box(b, size, theirs)))
