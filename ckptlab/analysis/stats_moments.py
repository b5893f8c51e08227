"""The statistics of a chunk, and how those of two chunks add up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

SAMPLE_STEP = 17  # the mean of such a sample is within about 4 deviations of the true one, at worst
SAFE_EXPONENT = 30  # values within this many powers of two of 1 can be squared and summed in fp32


class Moments(NamedTuple):
    """All but the last two fields are of the finite elements."""

    finite: float = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0
    std: float = 0  # not its square, which could overflow
    zeros: float = 0
    nans: float = 0
    infs: float = 0

    def merged(self, other: Moments) -> Moments:
        """Add up the moments of two chunks by Chan's update, which never subtracts two large sums."""
        finite = self.finite + other.finite
        ours, theirs = self.finite / max(finite, 1), other.finite / max(finite, 1)
        half_gap = other.mean / 2 - self.mean / 2
        between = half_gap * (2 * math.sqrt(ours * theirs))
        return Moments(
            finite,
            min(self.low, other.low),
            max(self.high, other.high),
            self.mean + half_gap * theirs + half_gap * theirs if self.finite else other.mean,
            math.hypot(self.std * math.sqrt(ours), other.std * math.sqrt(theirs), between),
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infs + other.infs,
        )

    def cells(self) -> tuple[float, ...]:
        """Return numel, min, max, mean, std, norm, zeros, nans and infs."""
        spread = (self.low, self.high, self.mean, self.std) if self.finite else (math.nan,) * 4
        norm = math.hypot(self.mean, self.std) * math.sqrt(self.finite)
        return self.finite + self.nans + self.infs, *spread, norm, self.zeros, self.nans, self.infs


def as_real(values: torch.Tensor) -> torch.Tensor:
    """Convert to fp32 if that holds the values, and otherwise to fp64. A complex number counts as its magnitude."""
    import torch

    if values.is_complex():
        return values.to(torch.complex128).abs()
    return values.float() if values.is_floating_point() and values.itemsize <= 4 else values.double()


def moments(chunk: torch.Tensor) -> torch.Tensor:
    """Measure a chunk, as the fields of `Moments`."""
    import torch

    # On the CPU numpy is quicker, as torch would share out each small slice among cores that our workers already use.
    library: Any = np if chunk.is_cpu else torch
    values, nans = library.asarray(as_real(chunk)), 0
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, values = int(library.isnan(values).sum()), values[library.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if len(values) else (math.inf, -math.inf)
    count = len(values)
    mean, std = _mean_and_std(values, max(-low, high)) if low < high else (low if count else 0, 0)
    zeros = int(library.count_nonzero(values == 0)) if low <= 0 <= high else 0
    return torch.tensor([count, low, high, mean, std, zeros, nans, len(chunk) - count - nans], dtype=torch.float64)


def error_scale(sizes: torch.Tensor) -> torch.Tensor:
    """Return how far each figure of `moments` may be off, relatively. Counts and extremes are exact."""
    found = Moments(*sizes.tolist())
    return sizes.new_tensor(Moments(low=0, high=0, mean=found.mean + found.std, std=found.std))


def _mean_and_std(values: Any, largest: float) -> tuple[float, float]:
    """Sums are taken about a first estimate of the mean, so that a large mean costs no digits."""
    exponent, count, scale = math.frexp(largest)[1], len(values), 1.0
    if abs(exponent) > SAFE_EXPONENT:
        limit = 120 if values.itemsize == 4 else 1000  # so that the dtype holds the scale
        scale = 2.0 ** -max(-limit, min(exponent, limit))
        values = values * scale
    estimate = values[::SAMPLE_STEP].mean()
    centred = values - estimate
    rest = float(centred.sum()) / count
    centred *= centred
    variance = float(centred.sum()) / count - rest**2
    return (float(estimate) + rest) / scale, math.sqrt(max(variance, 0)) / scale


@dataclass(frozen=True)
class Binning:
    """Counts the finite elements between these edges. The last bin includes its right edge."""

    edges: tuple[float, ...]

    def __call__(self, chunk: torch.Tensor) -> torch.Tensor:
        import torch

        values = as_real(chunk).double()
        bins = torch.bucketize(values[values.isfinite()], values.new_tensor(self.edges[1:-1]), right=True)
        return bins.bincount(minlength=len(self.edges) - 1)
