"""Reading a few elements, to prove a guess about which tensor is which."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.storage.tensors import StoredTensor

PROBE_ELEMENTS = 256
LEAST_VARIETY = 4
FP8_TILE = 128  # elements in a row that share one scale, or a few scales that are powers of two
FP8_MANTISSAS = 8  # of e4m3
FP8_ERROR, FP8_UNDERFLOW = 2**-4 + 2**-7, 2**-10  # e4m3's rounding and then bf16's; a share of the largest value


def numbers(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Read bytes in the nearest dtype that numpy has. Floats of 8 bits or fewer come as their bits."""
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.uint8 if dtype.startswith(("float8", "float4")) else dtype)


def values(tensor: StoredTensor) -> NDArray[Any]:
    return numbers(tensor.read().reshape(-1), tensor.dtype)


def probe(tensor: StoredTensor, count: int = PROBE_ELEMENTS) -> NDArray[Any]:
    """Up to `count` of the first elements, in row-major order."""
    shape: list[int] = []
    for size in reversed(tensor.shape):
        shape.insert(0, min(size, max(count, 1)))
        count //= max(size, 1)
    return values(tensor.corner(shape))


def begin_alike(one: StoredTensor, other: StoredTensor) -> bool:
    """Say whether two tensors have one shape and dtype, and the same first elements."""
    return (one.shape, one.dtype) == (other.shape, other.dtype) and probe(one).tobytes() == probe(other).tobytes()


def rounded(exact: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Round `exact` to nearest, ties to even, and return it as `values` would in `dtype`."""
    if dtype == "bfloat16":
        bits = exact.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    with np.errstate(over="ignore"):
        return exact.astype(dtype)


def rounds_to(master: StoredTensor, weight: StoredTensor) -> bool:
    """Say whether the first elements of `master`, rounded, are those of `weight`. Their shapes may differ."""
    ours, theirs = probe(master), probe(weight)
    count = min(len(ours), len(theirs))
    return is_rounding(ours[:count], theirs[:count], weight.dtype)


def is_rounding(master: NDArray[Any], weight: NDArray[Any], dtype: str) -> bool:
    """Tell whether `weight` is `master` rounded to `dtype`, directly or by way of FP8."""
    return nearly_equal(rounded(master, dtype), weight) or is_fp8_rounding(master, weight)


def was_fp8(weight: NDArray[Any]) -> bool:
    """Tell whether these values were widened from scaled FP8, as Megatron saves FP8 parameters.

    Whatever the scale, they vary in sign and exponent but have few mantissas. The run may cross into a second tile.
    """
    first = weight[:FP8_TILE].astype(np.float32)
    mantissas = len(np.unique(np.abs(np.frexp(first[first != 0])[0])))
    return mantissas <= 2 * FP8_MANTISSAS and len(np.unique(first)) >= 2 * max(mantissas, FP8_MANTISSAS)


def is_fp8_rounding(master: NDArray[Any], weight: NDArray[Any]) -> bool:
    """Tell whether `weight` has been through FP8, and is as near to `master` as that leaves it."""
    if not was_fp8(weight):
        return False
    size = np.abs(master)
    with np.errstate(all="ignore"):
        return bool((np.abs(weight - master) <= size * FP8_ERROR + size.max() * FP8_UNDERFLOW).all())


def nearly_equal(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """Say whether they are equal, or differ in one element among others that are too varied to agree by chance."""
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return bool(same.all() or (same.sum() == len(same) - 1 and len(np.unique(ours[same])) >= LEAST_VARIETY))


def largest_difference(tensors: list[StoredTensor]) -> float:
    """Return the largest difference from the first tensor, among the elements probed."""
    first, *others = (np.nan_to_num(probe(tensor).astype(np.float64)) for tensor in tensors)
    with np.errstate(over="ignore"):
        return max((float(np.abs(other - first).max(initial=0)) for other in others), default=0.0)


def is_constant(tensor: StoredTensor) -> bool:
    """Equal values prove nothing when they are all the same, as in an untrained bias."""
    return len(np.unique(probe(tensor))) <= 1
