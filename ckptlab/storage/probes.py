"""Reading a few elements, to prove a guess about which tensor is which."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.storage.tensors import StoredTensor

PROBE_ELEMENTS = 256
LEAST_VARIETY = 4


def values(tensor: StoredTensor) -> NDArray[Any]:
    """A small tensor's elements, in the nearest dtype that numpy has. 8-bit floats come as their bits."""
    raw = tensor.read().reshape(-1)
    if tensor.dtype == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(np.uint8 if tensor.dtype.startswith("float8") else tensor.dtype)


def probe(tensor: StoredTensor, count: int = PROBE_ELEMENTS) -> NDArray[Any]:
    """Up to `count` of the first elements, in row-major order."""
    shape: list[int] = []
    for size in reversed(tensor.shape):
        shape.insert(0, min(size, max(count, 1)))
        count //= max(size, 1)
    return values(tensor.corner(shape))


def rounded(numbers: NDArray[Any], dtype: str) -> NDArray[Any]:
    """`numbers` rounded to nearest, ties to even, as `values` would give them in `dtype`."""
    if dtype == "bfloat16":
        bits = numbers.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    with np.errstate(over="ignore"):
        return numbers.astype(dtype)


def rounds_to(master: StoredTensor, weight: StoredTensor) -> bool:
    """Whether the first elements of `master`, rounded, are those of `weight`. Their shapes may differ."""
    ours, theirs = probe(master), probe(weight)
    count = min(len(ours), len(theirs))
    return nearly_equal(rounded(ours[:count], weight.dtype), theirs[:count])


def nearly_equal(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """Equal; or but for one element, among others too varied to agree by chance. That one is for a check to find."""
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return bool(same.all() or (same.sum() == len(same) - 1 and len(np.unique(ours[same])) >= LEAST_VARIETY))


def largest_difference(tensors: list[StoredTensor]) -> float:
    """The largest difference from the first tensor, among the elements probed."""
    first, *others = (np.nan_to_num(probe(tensor).astype(np.float64)) for tensor in tensors)
    with np.errstate(over="ignore"):
        return max((float(np.abs(other - first).max(initial=0)) for other in others), default=0.0)


def is_constant(tensor: StoredTensor) -> bool:
    """Equal values prove nothing when they are all the same, as in an untrained bias."""
    return len(np.unique(probe(tensor))) <= 1
