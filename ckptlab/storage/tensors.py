"""A tensor that lies in a file: where its bytes are, and how to fetch them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.basics.limits import MAX_AXES, MAX_ELEMENTS, current_limits
from ckptlab.errors import DamagedError, damaged
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.files import File, Handle
from ckptlab.storage.records import Record
from ckptlab.storage.remote.ranges import NEAR_BYTES

GAP_BYTES = 2**16  # a wider gap between rows is cheaper to skip than to read
NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a view's first to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> tuple[tuple[int, ...], int] | None:
    """Return a view's strides and span, or None if there can be no such view. A model repeats a few shapes."""
    if not all(0 <= n < 2**62 for n in (*shape, *(strides or ()))) or math.prod(filter(None, shape)) >= MAX_ELEMENTS:
        return None
    strides = dense_strides(shape) if strides is None else strides
    return (strides, span(shape, strides)) if len(shape) == len(strides) else None


def _are_axes(numbers: tuple[Any, ...]) -> bool:
    for number in numbers:  # a plain loop, as this runs for each of millions of tensors
        if type(number) is not int:
            return False
    return len(numbers) <= MAX_AXES


class Dense(NamedTuple):
    """A row-major layout that was found to be possible. The many tensors that share one need no checks of their own."""

    dtype: str
    strides: tuple[int, ...]
    nbytes: int


@functools.lru_cache(maxsize=4096, typed=True)
def dense(dtype: str, *shape: int) -> Dense | None:
    """Return the row-major layout of a shape, or None if no tensor can have that shape."""
    layout = _layout(shape, None) if _are_axes(shape) else None
    return layout and Dense(dtype, layout[0], layout[1] * itemsize(dtype))


def impossible_shape(file: File) -> DamagedError:
    return damaged(file, "describes a tensor with no possible shape")


class StoredTensor:
    """A strided view of a record. `offset` and `strides` count elements."""

    __slots__ = ("attributes", "dtype", "offset", "record", "shape", "strides")

    def __init__(
        self, record: Record, dtype: str, shape: Sequence[int], offset: int = 0, strides: Sequence[int] | None = None
    ) -> None:
        shape, strides = tuple(shape), None if strides is None else tuple(strides)
        layout = _are_axes(shape) and (strides is None or _are_axes(strides)) and _layout(shape, strides)
        if not layout:
            raise impossible_shape(record.file)
        self.record, self.dtype, self.shape, self.offset = record, dtype, shape, offset
        self.strides, reach = layout
        self.attributes = NO_ATTRIBUTES  # the Python attributes that it was saved with
        is_placed = type(offset) is int and 0 <= offset < 2**62
        if not is_placed or (reach and (offset + reach) * itemsize(dtype) > record.nbytes):
            raise damaged(record.file, f"describes a tensor of shape {shape} that its data cannot hold")

    @classmethod
    def filling(cls, record: Record, shape: tuple[int, ...], layout: Dense) -> StoredTensor:
        """Return the tensor that is all of a record of `layout.nbytes`. `layout` is that of `shape`."""
        self = object.__new__(cls)
        self.record, self.shape, self.offset, self.attributes = record, shape, 0, NO_ATTRIBUTES
        self.dtype, self.strides, _ = layout
        return self

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a tensor takes no state")  # or a pickle could undo the checks above

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor of shape {self.shape}>"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.numel or all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two names of one tensor."""
        return self.record, self.dtype, self.offset, self.shape, self.strides

    def part(self, start: int, shape: Sequence[int]) -> StoredTensor:
        """Return the elements from `start` of a dense tensor, seen in another shape."""
        if not self.is_dense or start + math.prod(shape) > self.numel:
            cause = f"{self.record.file} has a flat buffer of {self.numel:,} elements, too few for what it should hold"
            raise DamagedError(f"{cause}. It may belong to another save.", self.record.file)
        return StoredTensor(self.record, self.dtype, shape, self.offset + start)

    def corner(self, shape: Sequence[int]) -> StoredTensor:
        return StoredTensor(self.record, self.dtype, shape, self.offset, self.strides)

    def read(self) -> NDArray[np.void]:
        """Read every element, as opaque items of the dtype's size. Meant for small tensors."""
        out = np.empty(self.shape, f"V{itemsize(self.dtype)}")
        with self.record.file.open() as handle:
            read_strided(self.record, handle, self.offset, self.strides, out)
        return out


def read_strided(record: Record, handle: Handle, offset: int, strides: Sequence[int], out: NDArray[Any]) -> None:
    """Fill `out` from the view of `record` that has its shape. Memory stays bounded whatever the strides."""
    if not out.size:
        return
    size, reach = out.itemsize, span(out.shape, strides)
    if out.flags.c_contiguous and all(n == 1 or a * size == b for n, a, b in zip(out.shape, strides, out.strides)):  # noqa: B905
        record.readinto(handle, offset * size, out.reshape(-1).view(np.uint8).data)
        return
    axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
    rows, stride = out.shape[axis], strides[axis]
    row_reach = reach - (rows - 1) * stride
    gap = GAP_BYTES if handle.file.is_local else NEAR_BYTES
    room = max(current_limits().scratch_bytes // size, 1)
    step = 1 if (stride - row_reach) * size > gap else (room - row_reach) // max(stride, 1) + 1
    if step >= rows:
        scratch = np.empty(reach * size, np.uint8)  # never a reused one: a record's read may call this again
        record.readinto(handle, offset * size, scratch.data)
        out[...] = np.ndarray(out.shape, out.dtype, scratch, strides=[stride * size for stride in strides])
        return
    step = max(step, 1)
    for row in range(0, rows, step):
        part = out[(slice(None),) * axis + (slice(row, row + step),)]
        read_strided(record, handle, offset + row * stride, strides, part)
