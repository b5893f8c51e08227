"""Plain casts to and from bf16, with numpy. They keep up with a disk, so they are not worth torch's import.

Decoding codes of one byte, such as FP8's, counts as such a cast: it only adds a look-up and a product.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.engine.compute import Compute
from ckptlab.storage.buffers import reused
from ckptlab.storage.dtypes import DTYPES
from ckptlab.view.expressions import Cast, Expression, Map, cast
from ckptlab.view.reads import ReadPlan
from ckptlab.view.scaling import as_fp32, scaled
from ckptlab.view.tiles import Blockwise

# From and to. numpy rounds to fp16 so slowly that torch's import soon pays.
PLAIN = {("float64", "bfloat16"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("bfloat16", "float32")}
CODES = ("float8_e4m3fn", "float8_e5m2", "int8")
SCALES = ("float32", "bfloat16", "float16")


def is_plain(compute: Compute) -> bool:
    """Say whether all that a computation does is a plain cast."""
    match compute:
        case Compute([Cast(inputs=[ReadPlan() as source], dtype=dtype)], None):
            return (source.dtype, dtype) in PLAIN
        case Compute([Cast(inputs=[decoded], dtype="bfloat16") | (Blockwise(dtype="bfloat16") as decoded)], None):
            return _is_decoding(decoded)
    return False


def plain_parts(compute: Compute, limit: int) -> list[Compute]:
    """Cut a plain cast into parts of about `limit` bytes."""
    (result,) = compute.operands
    if isinstance(source := result.inputs[0], ReadPlan):
        return [Compute((cast(part, result.dtype),)) for part in source.slices(limit)]
    return compute.parts(limit)


def plain_cast(compute: Compute) -> tuple[memoryview, bool] | None:
    """Return the bytes of the cast, which last until this thread's next, and whether all its values are finite.

    Return None if a value is NaN or overflows. Both are left to torch, whose bits for a NaN depend on the processor.
    """
    import ml_dtypes  # noqa: F401  # gives numpy its bfloat16 and FP8

    (wanted,) = compute.operands
    info, result = DTYPES[wanted.dtype], reused("cast to", wanted.nbytes)
    with np.errstate(all="ignore"):
        values = _values(wanted.inputs[0] if isinstance(wanted, Cast) else wanted)
        np.copyto(rounded := result.view(wanted.dtype), values, casting="unsafe")
        # As signed integers the largest bits are those of a positive value, and as unsigned those of a negative one.
        positive, negative = (int(result.view(f"{kind}{info.size}").max(initial=0)) for kind in "iu")
        is_finite = max(positive, negative - info.sign) < info.first_special
        return (result.data, is_finite) if is_finite or np.isinf(values[~np.isfinite(rounded)]).all() else None


def _is_decoding(decoded: Expression) -> bool:
    match decoded:
        case Blockwise(inputs=[Map(inputs=[ReadPlan() as codes]) as widened, ReadPlan() as scales]):
            is_product = (widened.function, decoded.function) == (as_fp32, scaled)
            return is_product and codes.dtype in CODES and scales.dtype in SCALES
    return False


def _values(source: Expression) -> NDArray[Any]:
    """Return the values that are to be rounded, in row-major order."""
    if isinstance(source, ReadPlan):
        source.fill(stored := reused("cast from", source.nbytes))
        return stored.view(source.dtype)
    assert isinstance(source, Blockwise)
    (codes,), scales = source.inputs[0].inputs, source.inputs[1]
    factors = _values(scales).astype(np.float32).reshape(scales.shape)
    for axis in reversed(range(len(source.shape))):
        if factors.shape[axis] > 1:
            start, length = source.start[axis], source.shape[axis]
            factors = factors.take(np.arange(start, start + length) // source.block[axis], axis)
    values = reused("decoded", 4 * source.numel).view(np.float32)
    _table(codes.dtype).take(_values(codes).view(np.uint8), out=values, mode="wrap")  # the mode without a check
    np.multiply(shaped := values.reshape(source.shape), factors, out=shaped)
    return values


@functools.cache
def _table(dtype: str) -> NDArray[np.float32]:
    """Return the value of each of the 256 codes."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
