"""What is computed of two chunks, on the job's device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

MIXER = -0x61C8864680B583EB  # odd, with its bits well spread: 2**64 over the golden ratio


class DiffStats(NamedTuple):
    """How far two tensors are apart. The sizes are over the places where both are finite."""

    largest: float = 0
    norm: float = 0
    norm_a: float = 0
    norm_b: float = 0
    differing: float = 0
    not_finite: float = 0  # on either side
    broken: float = 0  # those of them that differ

    def merged(self, other: DiffStats) -> DiffStats:
        norms = map(math.hypot, self[1:4], other[1:4])
        counts = (ours + theirs for ours, theirs in zip(self[4:], other[4:], strict=True))
        return DiffStats(max(self.largest, other.largest), *norms, *counts)


def same_bytes(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> bool:
    word = f"u{math.gcd(len(a), 8)}"
    return np.array_equal(a.view(word), b.view(word))


def _wide(values: Tensor) -> Tensor:
    import torch

    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _is_whole(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def _same(a: Tensor, b: Tensor) -> Tensor:
    """Mark the elements that are equal in value. NaN equals NaN."""
    x, y = (a, b) if a.dtype == b.dtype and a.itemsize > 1 else (_wide(a), _wide(b))
    same = (x == y) | (x.isnan() & y.isnan())
    for ours, theirs in ((a, b), (b, a)):
        if _is_whole(ours) and ours.itemsize == 8 and not theirs.is_complex():  # fp64 does not hold them all
            same &= ours == theirs.to(ours.dtype)
    return same


def _norm(values: Tensor) -> float:
    norm = float(values.norm())
    if 1e-140 < norm < 1e140 or not len(values):
        return norm
    largest = float(values.abs().max())  # the squares may have left the range of fp64
    return largest * float((values / largest).norm()) if 0 < largest < math.inf else largest


def gap(a: Tensor, b: Tensor) -> Tensor:
    """Measure the difference of two chunks, as the fields of `DiffStats`."""
    import torch

    x, y, not_finite, broken = _wide(a), _wide(b), 0, 0
    if not (x.sum() + y.sum()).isfinite():
        finite = x.isfinite() & y.isfinite()
        not_finite, broken = int((~finite).sum()), int((~finite & ~_same(a, b)).sum())
        x, y = x[finite], y[finite]
    whole = int((~_same(a, b)).sum()) if _is_whole(a) or _is_whole(b) else None
    norms = _norm(x), _norm(y)
    distance = y.sub_(x).abs_() if not (x.is_complex() or y.is_complex()) else (y - x).abs()  # no fresh memory
    differing = int(distance.count_nonzero()) + broken if whole is None else whole
    largest = float(distance.max()) if len(distance) else 0
    found = DiffStats(largest, _norm(distance), *norms, differing, not_finite, broken)
    return torch.tensor(found, dtype=torch.float64)


def all_same(a: Tensor, b: Tensor) -> Tensor:
    return _same(a, b).all()


def all_zero(values: Tensor) -> Tensor:
    return (_wide(values) == 0).all()


def is_transpose(a: Tensor, b: Tensor) -> Tensor:
    return all_same(a.T, b)


@dataclass(frozen=True)
class Rounded:
    """`function`, once `a` is cast to `dtype`, and `b` too if `both`. The engine's own casts refuse to overflow."""

    function: Callable[[Tensor, Tensor], Tensor]
    dtype: str
    both: bool = True

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        import torch

        dtype = getattr(torch, self.dtype)
        return self.function(a.to(dtype), b.to(dtype) if self.both else b)


@dataclass(frozen=True)
class IsMultiple:
    factor: float
    relative: float  # the error that is allowed
    absolute: float

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return b.double().isclose(a.double() * self.factor, self.relative, self.absolute, equal_nan=True).all()


@dataclass(frozen=True, eq=False)
class IsPermutation:
    axis: int
    source: NDArray[np.int64]  # where each of b's slices is in a

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return all_same(a[(slice(None),) * self.axis + (self.source,)], b)


@dataclass(frozen=True)
class Fingerprints:
    """For each side, a number for every slice along each of `axes`. Those of a slice's parts add up to its own."""

    axes: tuple[int, ...]

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        import torch

        def of(values: Tensor) -> Tensor:
            bits = (_wide(values).abs() if values.is_complex() else values.double()).view(torch.int64)
            for _ in range(2):
                bits = (bits ^ (bits >> 32)) * MIXER
            return torch.cat([bits.movedim(axis, 0).reshape(bits.shape[axis], -1).sum(1) for axis in self.axes])

        return torch.stack([of(a), of(b)])
