"""The arithmetic on one chunk of a tensor. The same code takes numpy's arrays and a GPU's tensors.

Each kernel returns the figures that `NON_FINITE`, `LARGEST` and `NORM` index, and after them perhaps a sketch. A sketch
adds the elements, each with a fixed random sign, into a few buckets (a count sketch). It is linear, so the distance
between two steps' sketches estimates that between their weights, and neither step has to be read again.
"""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.analysis.stats_moments import SAFE_EXPONENT, as_real
from ckptlab.core.regions import spans
from ckptlab.storage.probes import numbers

NON_FINITE, LARGEST, NORM, SKETCH = 0, 1, 2, slice(3, None)
BUCKETS = 256  # a distance has a relative standard error of 1 / sqrt(2 * BUCKETS)
BLOCK = 2**16  # each block of this many elements takes its signs from another place in the table
Floats = NDArray[np.float64]


def weight_figures(library: Any, start: int, values: Any) -> Floats:
    """Measure and sketch the finite elements of a chunk that begins at `start` of its tensor."""
    values, non_finite, largest = _finite(library, values)
    scale = 1.0
    if abs(math.frexp(largest)[1]) > SAFE_EXPONENT:  # their squares would overflow
        values, scale = library.asarray(values, dtype=library.float64) / largest, largest
    lead, signs = start % BUCKETS, _signs(library, values.device)
    room = library.empty(-(-(lead + len(values)) // BUCKETS) * BUCKETS, dtype=values.dtype, device=values.device)
    room[:lead], room[lead + len(values) :], signed = 0, 0, room[lead : lead + len(values)]
    for first, stop in spans(-(start % BLOCK), len(values), BLOCK):
        block, skipped = (start + first) // BLOCK, max(-first, 0)
        place = zlib.crc32(hashlib.sha256(b"%d" % block).digest()) % BLOCK + skipped
        first += skipped
        library.multiply(values[first:stop], signs[place : place + stop - first], out=signed[first:stop])
    sketch = room.reshape(-1, BUCKETS).sum(0)
    room *= room
    sketch = np.asarray(sketch if library is np else sketch.cpu(), np.float64)
    return np.concatenate([[non_finite, largest, math.sqrt(room.sum()) * scale], sketch * scale])


def adam_figures(epsilon: float, library: Any, start: int, mean: Any, squares: Any) -> Floats:
    """Measure the ratio of Adam's first moment to the root of its second. The count is of the moments themselves."""
    non_finite = _finite(library, mean)[1] + _finite(library, squares)[1]
    ratio = library.sqrt(squares)
    ratio += epsilon
    library.divide(mean, ratio, out=ratio)
    ratio *= ratio
    total = float(ratio.sum())
    return np.array([non_finite, 0, math.sqrt(total if math.isfinite(total) else ratio[library.isfinite(ratio)].sum())])


def other_figures(library: Any, start: int, values: Any) -> Floats:
    """Count the elements that are not finite."""
    return np.array([_finite(library, values)[1], 0, 0], np.float64)


def _finite(library: Any, values: Any) -> tuple[Any, int, float]:
    """Return the values with 0 for each that is not finite, how many those are, and the largest magnitude left."""
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return values, 0, max(abs(low), abs(high))
    is_finite = library.isfinite(values)
    values = library.where(is_finite, values, 0)
    return values, len(values) - int(library.count_nonzero(is_finite)), float(abs(values).max())


@functools.cache
def _signs(library: Any, device: Any) -> Any:
    """Return the table of signs. A hash makes it, as a random generator may change with its library's version."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"signs").digest(2 * BLOCK // 8), np.uint8))
    return library.asarray(bits.astype(np.float32) * 2 - 1, device=device)


@dataclass(frozen=True)
class OnBytes:
    """A kernel as the function of a raw scan, which imports no torch."""

    kernel: Callable[..., Floats]
    dtypes: tuple[str, ...]

    def __call__(self, start: int, *chunks: NDArray[np.uint8]) -> Floats:
        arrays = map(numbers, chunks, self.dtypes)
        with np.errstate(all="ignore"):
            return self.kernel(np, start, *(one.astype(np.float32) if one.itemsize < 4 else one for one in arrays))


@dataclass(frozen=True)
class OnDevice:
    """A kernel as the function of a scan on any device."""

    kernel: Callable[..., Floats]

    def __call__(self, start: int, *chunks: Any) -> Any:
        import torch

        library: Any = np if chunks[0].is_cpu else torch  # for the reason that `moments` gives
        with np.errstate(all="ignore"):
            return torch.from_numpy(self.kernel(library, start, *(library.asarray(as_real(one)) for one in chunks)))


def error_scale(sizes: Any) -> Any:
    """Return what each figure's rounding error follows. Counts and extremes are exact."""
    scale = sizes.new_full(sizes.shape, float(sizes[NORM]))
    scale[:NORM] = 0
    return scale
