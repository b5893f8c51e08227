"""Computations in numpy, which gives torch's bits and spares the seconds of its import.

It runs casts to and from bf16, the decoding of one-byte codes such as FP8's, and functions marked `either_library`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.basics.limits import Limits
from ckptlab.engine.compute import Compute
from ckptlab.engine.scaling import as_fp32, scaled
from ckptlab.storage.buffers import reused
from ckptlab.storage.dtypes import DTYPES
from ckptlab.view.expressions import Cast, Expression, Map, Reshape, Slice, UnitAxis, cast, takes_numpy
from ckptlab.view.reads import ReadPlan
from ckptlab.view.tiles import Blockwise

# From and to. numpy rounds to fp16 so slowly that torch's import soon pays.
PLAIN = {("float64", "bfloat16"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("bfloat16", "float32")}
RESULTS = ("bfloat16", "float32")
CODES = ("float8_e4m3fn", "float8_e5m2", "int8")
SCALES = ("float32", "bfloat16", "float16")


class NeedsTorchError(Exception):
    """A value is NaN or overflows. Both are left to torch, whose bits for a NaN depend on the processor."""


def fits_numpy(compute: Compute) -> bool:
    """Say whether numpy can do all of a computation."""
    if compute.function is None:
        return compute.operands[0].dtype in RESULTS and _fits(compute.operands[0])
    return _fits_call(compute.function, compute.operands)


def is_plain(compute: Compute) -> bool:
    """Say whether a computation that fits numpy only casts or decodes, and so keeps up with a disk."""
    maps = (node for node in compute.nodes if isinstance(node, Map))
    return compute.function is None and all(node.function is as_fp32 for node in maps)


def _fits(node: Expression) -> bool:
    match node:
        case ReadPlan() | Slice() | Reshape() | UnitAxis():
            return all(map(_fits, node.inputs))
        case Cast(inputs=[source]):
            return (source.dtype, node.dtype) in PLAIN and _fits(source)
        case Map():
            return _fits_call(node.function, node.inputs)
        case Blockwise(inputs=[Map(inputs=[ReadPlan() as codes]) as widened, ReadPlan() as scales]):
            is_product = (widened.function, node.function) == (as_fp32, scaled)
            return is_product and codes.dtype in CODES and scales.dtype in SCALES
    return False


def _fits_call(function: Any, arguments: tuple[Expression, ...]) -> bool:
    return takes_numpy(function) and all(one.dtype == "float32" and _fits(one) for one in arguments)


def cached_parts(compute: Compute, limits: Limits) -> list[Compute]:
    """Cut a computation into parts that stay in the processor's cache."""
    match compute:
        case Compute([Cast(inputs=[ReadPlan() as source], dtype=dtype)], None):  # flat ranges are quicker to cut
            return [Compute((cast(part, dtype),)) for part in source.slices(limits.output_slice_bytes)]
    return compute.parts(limits.slice_bytes)


def output_of(compute: Compute) -> tuple[memoryview, bool]:
    """Return the bytes of the result, which last until this thread's next, and whether all its values are finite."""
    (wanted,), rooms = compute.operands, itertools.count()
    with np.errstate(all="ignore"):
        values = _value(wanted.inputs[0] if isinstance(wanted, Cast) else wanted, rooms)
        result = _copied(values, wanted.dtype, rooms)
        return result.reshape(-1).view(np.uint8).data, _check_finite(values, result)


def result_of(compute: Compute) -> Any:
    """Return what the function of a scan makes of the operands."""
    rooms = itertools.count()
    with np.errstate(all="ignore"):
        return compute.call([_value(operand, rooms) for operand in compute.operands])


def _value(node: Expression, rooms: Iterator[int]) -> NDArray[Any]:
    """Evaluate a node. As on a device, the result of arithmetic stays wide until it is cast."""
    if isinstance(node, ReadPlan):
        node.fill(stored := reused(("array", next(rooms)), node.nbytes))
        return stored.view(_numpy_dtype(node.dtype)).reshape(node.shape)
    if isinstance(node, Blockwise):
        return _decoded(node, rooms)
    values = [_value(one, rooms) for one in node.inputs]
    if not isinstance(node, Cast):
        return np.asarray(node.apply(*values))
    result = _copied(values[0], node.dtype, rooms)
    if node.dtype == "bfloat16":  # widening cannot overflow
        _check_finite(values[0], result)
    return result


def _room(shape: tuple[int, ...], dtype: str, rooms: Iterator[int]) -> NDArray[Any]:
    kind = _numpy_dtype(dtype)
    return np.ndarray(shape, kind, reused(("array", next(rooms)), kind.itemsize * math.prod(shape)))


def _copied(values: NDArray[Any], dtype: str, rooms: Iterator[int]) -> NDArray[Any]:
    np.copyto(result := _room(values.shape, dtype, rooms), values, casting="unsafe")
    return result


def _check_finite(values: NDArray[Any], rounded: NDArray[Any]) -> bool:
    """Say whether all the rounded values are finite. Raise `NeedsTorchError` unless the others were infinite before."""
    info = DTYPES[rounded.dtype.name]
    # As signed integers the largest bits are those of a positive value, and as unsigned those of a negative one.
    positive, negative = (int(rounded.view(f"{kind}{info.size}").max(initial=0)) for kind in "iu")
    is_finite = max(positive, negative - info.sign) < info.first_special
    if not (is_finite or np.isinf(values[~np.isfinite(rounded)]).all()):
        raise NeedsTorchError
    return is_finite


def _decoded(node: Blockwise, rooms: Iterator[int]) -> NDArray[Any]:
    (codes,), factors = node.inputs[0].inputs, _value(node.inputs[1], rooms).astype(np.float32)
    for axis in reversed(range(len(node.shape))):
        if factors.shape[axis] > 1:
            start, length = node.start[axis], node.shape[axis]
            factors = factors.take(np.arange(start, start + length) // node.block[axis], axis)
    values = _room(node.shape, "float32", rooms)
    _table(codes.dtype).take(_value(codes, rooms).view(np.uint8), out=values, mode="wrap")  # the mode without a check
    return np.multiply(values, factors, out=values)


@functools.cache
def _numpy_dtype(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  # gives numpy its bfloat16 and FP8

    return np.dtype(dtype)


@functools.cache
def _table(dtype: str) -> NDArray[np.float32]:
    """Return the value of each of the 256 codes."""
    return np.arange(256, dtype=np.uint8).view(_numpy_dtype(dtype)).astype(np.float32)
