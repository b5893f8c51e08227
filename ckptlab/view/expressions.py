"""Expressions, which say how a tensor is made from stored tensors. Making one reads no data.

Every node can narrow itself to a box, by asking its inputs for the boxes that this one needs. So any chain of
transforms can be cut into tasks of a bounded size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard, with_axis
from ckptlab.storage.dtypes import itemsize

F = TypeVar("F")


@dataclass(frozen=True, slots=True)
class Expression:
    """A tensor that has not been read yet. Equal expressions are one tensor, and that is how ties are known."""

    shape: Shape
    dtype: str
    inputs: tuple[Expression, ...] = field(default=(), kw_only=True)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * itemsize(self.dtype)

    @property
    def name(self) -> str:
        """The name of the first stored tensor that it is made from."""
        return self.inputs[0].name if self.inputs else ""

    @property
    def is_copy(self) -> bool:
        """Whether it can be filled by copying bytes, with no device."""
        return False

    @property
    def footprint(self) -> int:
        """The bytes that it reads or makes, whichever is more."""
        return self.nbytes if self.is_copy else max(self.nbytes, sum(one.footprint for one in self.inputs))

    def nodes(self) -> Iterator[Expression]:
        yield self
        for one in self.inputs:
            yield from one.nodes()

    def part(self, offset: Shape, size: Shape) -> Expression:
        """Return the box of `size` at `offset`, which lies within this tensor."""
        if size == self.shape:
            return self
        return self.narrowed(offset, size) if all(size) else zeros(size, self.dtype)

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        """Return a box that is neither empty nor the whole. A node passes the box down to its inputs if it can."""
        return Slice(size, self.dtype, offset, inputs=(self,))

    def apply(self, *values: Any) -> Any:
        """Make the torch tensor from those of the inputs."""
        raise TypeError(f"{type(self).__name__} must be lowered before it is run")


@dataclass(frozen=True, slots=True)
class Stored(Expression):
    """One state of a whole tensor of a checkpoint."""

    index: CheckpointIndex = field(repr=False)
    tensor: int

    @property
    def name(self) -> str:
        return self.index.table.tensors[self.tensor].name

    @property
    def is_copy(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Slice(Expression):
    """A box of an input that cannot be narrowed any further."""

    offset: Shape

    @property
    def is_copy(self) -> bool:
        return isinstance(self.inputs[0], Stored)

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        return self.inputs[0].part(_plus(self.offset, offset), size)

    def apply(self, *values: Any) -> Any:
        return values[0][_slices(self.offset, self.shape)]


@dataclass(frozen=True, slots=True)
class FlatSlice(Expression):
    """A range of its input's row-major elements, such as a ZeRO partition."""

    start: int

    @property
    def is_copy(self) -> bool:
        return self.inputs[0].is_copy

    @property
    def footprint(self) -> int:
        return self.inputs[0].footprint * self.numel // max(self.inputs[0].numel, 1)

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        return replace(self, shape=size, start=self.start + offset[0])


@dataclass(frozen=True, slots=True)
class Concat(Expression):
    """Its inputs side by side, each at its corner. What none of them covers is zeros."""

    corners: tuple[Shape, ...]

    @property
    def is_copy(self) -> bool:
        return all(one.is_copy for one in self.inputs)

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        parts = []
        for corner, one in zip(self.corners, self.inputs, strict=True):
            if not -one.shape[0] < corner[0] - offset[0] < size[0]:  # quick, as there may be hundreds
                continue
            low = tuple(map(max, corner, offset))
            common = _minus(tuple(map(min, _plus(corner, one.shape), _plus(offset, size))), low)
            if min(common) > 0:
                parts.append((_minus(low, offset), one.part(_minus(low, corner), common)))
        return _placed(size, self.dtype, parts)

    def apply(self, *values: Any) -> Any:
        joined = max(values, key=lambda one: one.itemsize).new_zeros(self.shape)
        for corner, one in zip(self.corners, values, strict=True):
            joined[_slices(corner, one.shape)] = one
        return joined


@dataclass(frozen=True, slots=True)
class Permute(Expression):
    """Its input with the axes in another order."""

    axes: tuple[int, ...]

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        back = np.argsort(self.axes)
        part = self.inputs[0].part(tuple(offset[axis] for axis in back), tuple(size[axis] for axis in back))
        return permute(part, self.axes)

    def apply(self, *values: Any) -> Any:
        return values[0].permute(self.axes)


@dataclass(frozen=True, slots=True)
class Reshape(Expression):
    """Its input's elements in another shape."""

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        """Pass down the last axes, which both shapes share. On the others, take whole rows and crop them."""
        source, ours, theirs = self.inputs[0], self.shape, self.inputs[0].shape
        while min(len(ours), len(theirs)) > 1 and ours[-1] == theirs[-1]:
            ours, theirs = ours[:-1], theirs[:-1]
        tail, our_row, their_row = size[len(ours) :], math.prod(ours[1:]), math.prod(theirs[1:])
        start, stop = offset[0] * our_row, (offset[0] + size[0]) * our_row
        first, rows = start // their_row, -(-stop // their_row) - start // their_row
        part = source.part((first, *[0] * len(theirs[1:]), *offset[len(ours) :]), (rows, *theirs[1:], *tail))
        part = _cropped(reshape(part, (rows * their_row, *tail)), (start % their_row,), (stop - start, *tail))
        return _cropped(reshape(part, (size[0], *ours[1:], *tail)), (0, *offset[1 : len(ours)]), size)

    def apply(self, *values: Any) -> Any:
        return values[0].reshape(self.shape)


@dataclass(frozen=True, slots=True)
class UnitAxis(Expression):
    """Its input with a leading axis of length 1 added or taken away. Unlike a reshape, it is a copy if its input is."""

    @property
    def is_copy(self) -> bool:
        return self.inputs[0].is_copy

    def fitted(self, values: Shape, leading: int) -> Shape:
        """Turn a number for each of its own axes into one for each of its input's."""
        return values[1:] if len(self.shape) > len(self.inputs[0].shape) else (leading, *values)

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        return UnitAxis(size, self.dtype, inputs=(self.inputs[0].part(self.fitted(offset, 0), self.fitted(size, 1)),))

    def apply(self, *values: Any) -> Any:
        return values[0].reshape(self.shape)


@dataclass(frozen=True, slots=True)
class Cast(Expression):
    """Its input rounded to another dtype. The engine does it, and refuses a value that overflows."""

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        return cast(self.inputs[0].part(offset, size), self.dtype)


@dataclass(frozen=True, slots=True)
class Map(Expression):
    """A torch function of its inputs. The function must be picklable, and may change its arguments.

    For each axis of each input, `axes` has the axis of the result that it runs along, or None if all of it is needed.
    Without `axes` the function is elementwise. The result stays as wide as the function makes it until it is cast or
    written, so that it is rounded only once.
    """

    function: Callable[..., Any]
    axes: tuple[tuple[int | None, ...], ...] | None = None

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        inputs = []
        for one, axes in zip(self.inputs, self.axes or itertools.repeat(range(len(size))), strict=False):
            corner = tuple(0 if axis is None else offset[axis] for axis in axes)
            box = tuple(whole if axis is None else size[axis] for axis, whole in zip(axes, one.shape, strict=True))
            inputs.append(one.part(corner, box))
        return replace(self, shape=size, inputs=tuple(inputs))

    def apply(self, *values: Any) -> Any:
        if (result := self.function(*values)).shape != self.shape:
            raise ValueError(f"{self.function} gave the shape {tuple(result.shape)}, not {self.shape}")
        return result


def either_library(function: F) -> F:
    """Mark a function, or a class of them, that takes numpy's fp32 arrays too. On the CPU it then needs no torch."""
    function.takes_numpy = True  # type: ignore[attr-defined]
    return function


def takes_numpy(function: Callable[..., Any]) -> bool:
    return getattr(function, "takes_numpy", False)


def stored(index: CheckpointIndex, tensor: int) -> Expression:
    info = index.table.tensors[tensor]
    return Stored(info.shape, info.dtype, index, tensor)


def zeros(shape: Shape, dtype: str = "uint8") -> Expression:
    return Concat(shape, dtype, ())


def cast(source: Expression, dtype: str) -> Expression:
    return source if dtype == source.dtype else Cast(source.shape, dtype, inputs=(source,))


def reshape(source: Expression, shape: Shape) -> Expression:
    return source if shape == source.shape else Reshape(shape, source.dtype, inputs=(source,))


def permute(source: Expression, axes: tuple[int, ...]) -> Expression:
    return Permute(tuple(source.shape[axis] for axis in axes), source.dtype, axes, inputs=(source,))


def narrow(source: Expression, axis: int, start: int, length: int) -> Expression:
    """Return `length` places along `axis`, from `start`."""
    return source.part(with_axis((0,) * len(source.shape), axis, start), with_axis(source.shape, axis, length))


def flat(source: Expression, start: int, stop: int) -> Expression:
    """Return the row-major elements from `start` to `stop`, as a vector."""
    if isinstance(source, Cast):
        return cast(flat(source.inputs[0], start, stop), source.dtype)
    if len(source.shape) == 1:
        return source.part((start,), (stop - start,))
    return FlatSlice((stop - start,), source.dtype, start, inputs=(source,))


def concat(parts: Sequence[Expression], axis: int = 0) -> Expression:
    """Join tensors of one dtype along `axis`."""
    if len({(part.dtype, with_axis(part.shape, axis, 0)) for part in parts}) != 1:
        raise ValueError(f"the parts of {parts[0].name!r} differ in dtype or shape, and cannot be joined")
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    corners = (with_axis((0,) * len(parts[0].shape), axis, start) for start in starts)
    return _placed(with_axis(parts[0].shape, axis, length), parts[0].dtype, list(zip(corners, parts, strict=True)))


def stack(parts: Sequence[Expression]) -> Expression:
    """Join tensors of one shape and dtype along a new leading axis."""
    return concat([UnitAxis((1, *part.shape), part.dtype, inputs=(part,)) for part in parts])


def unstacked(source: Expression, at: int) -> Expression:
    """Return `source[at]`."""
    return UnitAxis(source.shape[1:], source.dtype, inputs=(narrow(source, 0, at, 1),))


def sharded(source: Expression, shard: Shard) -> Expression:
    """Return one rank's shard. Rows beyond the tensor's own, as of a vocabulary that is padded anew, are zeros."""
    parts = []
    for block in shard.blocks:
        size = tuple(max(0, min(*pair)) for pair in zip(block.size, _minus(source.shape, block.offset), strict=True))
        parts.append((block.local_offset, source.part(block.offset, size)))
    # Equal shards share one shape object, which a file's pickle then holds only once.
    return replace(_placed(shard.shape, source.dtype, parts), shape=shard.shape)


def _placed(shape: Shape, dtype: str, parts: Sequence[tuple[Shape, Expression]]) -> Expression:
    parts = [(corner, part) for corner, part in parts if part.numel]
    if len(parts) == 1 and parts[0][1].shape == shape:
        return parts[0][1]
    return Concat(shape, dtype, tuple(corner for corner, _ in parts), inputs=tuple(part for _, part in parts))


def _cropped(source: Expression, offset: Shape, size: Shape) -> Expression:
    offset = (*offset, *[0] * (len(size) - len(offset)))
    return source if size == source.shape else Slice(size, source.dtype, offset, inputs=(source,))


def _plus(a: Shape, b: Shape) -> Shape:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _minus(a: Shape, b: Shape) -> Shape:
    return tuple(x - y for x, y in zip(a, b, strict=True))


def _slices(offset: Shape, size: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, offset, _plus(offset, size)))
