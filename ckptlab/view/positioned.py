"""A map that knows where its elements lie in the whole tensor, so that its result is the same however it is cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckptlab.core.regions import Shape, dense_strides, dot
from ckptlab.view.expressions import Expression, Map


class Box(NamedTuple):
    """A part of a tensor. A position is an element's row-major number in the whole."""

    whole: Shape
    offset: Shape
    size: Shape

    @property
    def first(self) -> int:
        return dot(self.offset, dense_strides(self.whole))

    @property
    def last(self) -> int:
        return self.first + dot([length - 1 for length in self.size], dense_strides(self.whole))


@dataclass(frozen=True, slots=True, kw_only=True)
class PositionedMap(Map):
    """An elementwise map whose function is given its `Box` before its inputs."""

    box: Box

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        corner = tuple(a + b for a, b in zip(self.box.offset, offset, strict=True))
        inputs = tuple(one.part(offset, size) for one in self.inputs)
        return replace(self, shape=size, inputs=inputs, box=Box(self.box.whole, corner, size))

    def apply(self, *values: Any) -> Any:
        return Map.apply(self, self.box, *values)


def positioned_map(function: Callable[..., Any], inputs: Sequence[Expression], dtype: str) -> Expression:
    """Return `function(box, *inputs)`, for inputs of one shape."""
    shape = inputs[0].shape
    return PositionedMap(shape, dtype, function, inputs=tuple(inputs), box=Box(shape, (0,) * len(shape), shape))
