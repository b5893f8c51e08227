"""Floats as the bits that were stored, since numpy has no bfloat16 and is slow at float16."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.storage.dtypes import DTYPES, DType
from ckptlab.storage.probes import numbers

Bytes = NDArray[np.uint8]
LAYOUTS = {name: dtype for name, dtype in DTYPES.items() if dtype.mantissa}
LAYOUTS |= {"complex64": LAYOUTS["float32"], "complex128": LAYOUTS["float64"]}


def _bits(data: Bytes, layout: DType, kind: str = "u") -> NDArray[Any]:
    return data[: len(data) // layout.size * layout.size].view(f"{kind}{layout.size}")


def looks_wrong(data: Bytes, dtype: str, never_negative: bool) -> bool:
    """Whether `census` would count anything that matters. Two reductions, and no temporary array."""
    layout = LAYOUTS[dtype]
    least_wrong = layout.sign + (1 if never_negative else layout.first_special)
    unsigned, signed = (_bits(data, layout, kind) for kind in "ui")
    return bool(unsigned.max(initial=0) >= least_wrong or signed.max(initial=0) >= layout.first_special)


def census(data: Bytes, dtype: str) -> NDArray[np.int64]:
    """The counts of NaN, of infinities and of finite values below zero."""
    layout = LAYOUTS[dtype]
    bits, first_nan = _bits(data, layout), _first_nan(layout)
    magnitude = bits & (layout.sign - 1)
    special, nan = magnitude >= layout.first_special, np.count_nonzero(magnitude >= first_nan)
    return np.array([nan, np.count_nonzero(special) - nan, np.count_nonzero((bits > layout.sign) & ~special)])


def narrowed(data: Bytes, dtype: str, target: str) -> Bytes:
    """Cast floats to `target`, rounding to nearest with ties to even."""
    if dtype == target:
        return data
    with np.errstate(all="ignore"):
        if target != "bfloat16":
            return numbers(data, dtype).astype(target).view(np.uint8)
        bits = numbers(data, dtype).astype(np.float32, copy=False).view(np.uint32)
    result = bits >> 16
    result &= 1
    result += bits
    result += 0x7FFF
    result >>= 16
    result[np.isnan(bits.view(np.float32))] = 0x7FC0  # rounding would carry a NaN into a zero or an infinity
    return result.astype(np.uint16).view(np.uint8)


def far_apart(ours: Bytes, theirs: Bytes, dtype: str) -> NDArray[np.bool_]:
    """Where two floats are not even neighbours, so that no way of rounding explains it. Two NaNs are alike."""
    layout = LAYOUTS[dtype]
    a, b = _bits(ours, layout), _bits(theirs, layout)
    return (
        (np.maximum(a, b) - np.minimum(a, b) > 1) & ((a | b) & (layout.sign - 1) > 1) & ~both_nan(ours, theirs, dtype)
    )


def both_nan(ours: Bytes, theirs: Bytes, dtype: str) -> NDArray[np.bool_]:
    layout = LAYOUTS[dtype]
    a, b = (_bits(data, layout) & (layout.sign - 1) for data in (ours, theirs))
    return np.asarray(np.minimum(a, b) >= _first_nan(layout))


def _first_nan(layout: DType) -> int:
    return min(layout.first_special + 1, layout.sign - 1)
