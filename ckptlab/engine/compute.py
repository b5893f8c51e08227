"""Computations, which are lowered expressions of a bounded size for a device to run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.core.regions import bands, dense_strides, dot
from ckptlab.view.expressions import Expression
from ckptlab.view.positioned import PositionedMap
from ckptlab.view.reads import ReadPlan


@dataclass(frozen=True)
class Compute:
    """A function of lowered expressions. With no function, the result is the one operand, which is to be written."""

    operands: tuple[Expression, ...]
    function: Callable[..., Any] | None = None
    start: int = 0  # how many of a scan's elements come before these
    is_divisible: bool = True  # the operands have one shape, and the function takes any part of them
    error_scale: Callable[[Any], Any] | None = None  # as a `Scan` has it
    takes_start: bool = False  # the function gets `start` before the operands

    def call(self, values: Sequence[Any]) -> Any:
        """Return the result, given the value of each operand."""
        if self.function is None:
            return values[0]
        return self.function(self.start, *values) if self.takes_start else self.function(*values)

    @property
    def name(self) -> str:
        return self.operands[0].name

    @property
    def nbytes(self) -> int:
        return self.operands[0].nbytes

    @property
    def footprint(self) -> int:
        return sum(operand.footprint for operand in self.operands)

    @property
    def nodes(self) -> Iterator[Expression]:
        return (node for operand in self.operands for node in operand.nodes())

    @property
    def reads(self) -> list[ReadPlan]:
        return [node for node in self.nodes if isinstance(node, ReadPlan)]

    @property
    def has_many_steps(self) -> bool:
        """Whether it goes over its values so often that they had better stay in the processor's cache."""
        return self.function is not None or any(isinstance(node, PositionedMap) for node in self.nodes)

    def parts(self, limit: int) -> list[Compute]:
        """Cut the work into parts whose tensors have about `limit` bytes each, unless that would read much twice."""
        first, widest = self.operands[0], max(node.nbytes for node in self.nodes)
        if widest <= limit or not self.is_divisible or not all(read.is_in_order for read in self.reads):
            return [self]
        parts = []
        for offset, size in bands(first.shape, first.numel * limit // widest):
            operands = tuple(operand.part(offset, size) for operand in self.operands)
            parts.append(replace(self, operands=operands, start=self.start + dot(offset, dense_strides(first.shape))))
        return parts if sum(part.footprint for part in parts) < 2 * self.footprint else [self]
