"""Floats as the bits that were stored, since numpy has no bfloat16 and is slow at float16."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class FloatLayout(NamedTuple):
    size: int  # bytes
    first_special: int  # the lowest magnitude that is not finite
    first_nan: int

    @property
    def sign(self) -> int:
        return 1 << (8 * self.size - 1)

    def bits(self, data: Bytes, kind: str = "u") -> NDArray[Any]:
        return data[: len(data) // self.size * self.size].view(f"{kind}{self.size}")


LAYOUTS = {
    "float64": FloatLayout(8, 0x7FF << 52, (0x7FF << 52) + 1),
    "float32": FloatLayout(4, 0x7F800000, 0x7F800001),
    "float16": FloatLayout(2, 0x7C00, 0x7C01),
    "bfloat16": FloatLayout(2, 0x7F80, 0x7F81),
    "float8_e5m2": FloatLayout(1, 0x7C, 0x7D),
    "float8_e4m3fn": FloatLayout(1, 0x7F, 0x7F),
}
LAYOUTS |= {"complex64": LAYOUTS["float32"], "complex128": LAYOUTS["float64"]}


def looks_wrong(data: Bytes, dtype: str, never_negative: bool) -> bool:
    """Whether `census` would count anything that matters. Two reductions, and no temporary array."""
    layout = LAYOUTS[dtype]
    least_wrong = layout.sign + (1 if never_negative else layout.first_special)
    return bool(
        layout.bits(data).max(initial=0) >= least_wrong or layout.bits(data, "i").max(initial=0) >= layout.first_special
    )


def census(data: Bytes, dtype: str) -> NDArray[np.int64]:
    """The counts of NaN, of infinities and of finite values below zero."""
    layout = LAYOUTS[dtype]
    bits = layout.bits(data)
    magnitude = bits & (layout.sign - 1)
    special, nan = magnitude >= layout.first_special, np.count_nonzero(magnitude >= layout.first_nan)
    return np.array([nan, np.count_nonzero(special) - nan, np.count_nonzero((bits > layout.sign) & ~special)])


def numbers(data: Bytes, dtype: str) -> NDArray[Any]:
    """In the nearest dtype that numpy has. 8-bit floats come as their bits."""
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.uint8 if dtype.startswith("float8") else dtype)


def narrowed(data: Bytes, dtype: str, target: str) -> Bytes:
    """Rounded to nearest, ties to even."""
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
    return result.astype(np.uint16).view(np.uint8)


def far_apart(ours: Bytes, theirs: Bytes, dtype: str) -> NDArray[np.bool_]:
    """Where two floats are not even neighbours, so that no way of rounding explains it."""
    layout = LAYOUTS[dtype]
    a, b = layout.bits(ours), layout.bits(theirs)
    return (np.maximum(a, b) - np.minimum(a, b) > 1) & ((a | b) & (layout.sign - 1) > 1)
