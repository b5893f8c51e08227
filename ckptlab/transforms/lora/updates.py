"""What an adapter does to one tensor.

The arithmetic is in fp64, since a product of fp32 matrices obeys the process's TF32 setting, which NVIDIA's images
turn on. The result is rounded once, when it is cast or written.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.basics.limits import current_limits
from ckptlab.core.regions import Shape, spans
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.models.adapters import Factors
from ckptlab.storage.files import File
from ckptlab.view.expressions import Expression, Map, Slice, cast, concat, narrow, reshape


def with_low_rank(weight: Expression, factors: Factors, scale: float, is_flipped: bool) -> Expression:
    """Return `weight + scale * B @ A`, for a matrix or for each expert of a stack. A flipped weight is [in, out]."""
    a, b, first = factors.a, factors.b, len(weight.shape) - 2
    outputs, inputs = (first + 1, first) if is_flipped else (first, first + 1)
    axes: tuple[tuple[int | None, ...], ...] = (0, 1), (outputs, None), (None, inputs)
    if first:  # A has each expert's rows together, and in B's columns the experts alternate
        experts = weight.shape[0]
        a = reshape(a, (experts, factors.rank // experts, a.shape[1]))
        b = reshape(b, (b.shape[0], factors.rank // experts, experts))
        axes = (0, 1, 2), (outputs, None, 0), (0, None, inputs)
    return Map(weight.shape, weight.dtype, LowRankUpdate(scale, is_flipped), axes, inputs=_wide(weight, b, a))


@dataclass(frozen=True)
class LowRankUpdate:
    scale: float
    is_flipped: bool

    def __call__(self, weight: Any, b: Any, a: Any) -> Any:
        add, b = (weight.addmm_, b) if weight.ndim == 2 else (weight.baddbmm_, b.permute(2, 0, 1))
        return add(*((a.mT, b.mT) if self.is_flipped else (b, a)), alpha=self.scale)


def with_bias(bias: Expression, update: Expression, scale: float) -> Expression:
    """Return `bias + scale * update`."""
    return Map(bias.shape, bias.dtype, ScaledSum(scale), inputs=_wide(bias, update))


@dataclass(frozen=True)
class ScaledSum:
    scale: float

    def __call__(self, bias: Any, update: Any) -> Any:
        return bias.add_(update, alpha=self.scale)


def with_magnitudes(weight: Expression, magnitudes: Expression, is_flipped: bool, files: Sequence[File]) -> Expression:
    """Return DoRA's weight, in which the vector of each output has the trained length.

    Tasks are bands of rows, so the lengths of a flipped weight's columns are found first, in a pass over `files`.
    """
    inputs = _wide(weight, magnitudes)
    if not is_flipped:
        return RowsRescaled(weight.shape, weight.dtype, inputs=inputs)
    rows = max(1, weight.shape[0] * current_limits().task_bytes // max(inputs[0].nbytes, 1))
    bands = (narrow(inputs[0], 0, start, stop - start) for start, stop in spans(0, weight.shape[0], rows))
    scans = [Scan(_column_squares, (band,), whole=True) for band in bands]
    squares: Any = sum(chunk.result for chunk in run_scans("Folding", scans, files, JobOptions("cpu", progress=False)))
    return ColumnsRescaled(weight.shape, weight.dtype, tuple(squares.sqrt().tolist()), inputs=inputs)


@dataclass(frozen=True, slots=True)
class RowsRescaled(Expression):
    """A matrix whose rows get the lengths in the second input."""

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        inputs = tuple(narrow(one, 0, offset[0], size[0]) for one in self.inputs)
        rows = replace(self, shape=inputs[0].shape, inputs=inputs)
        return rows if size == rows.shape else Slice(size, self.dtype, (0, offset[1]), inputs=(rows,))

    def apply(self, *values: Any) -> Any:
        matrix, wanted = values
        return matrix.mul_((wanted / matrix.norm(dim=1))[:, None])


@dataclass(frozen=True, slots=True)
class ColumnsRescaled(Expression):
    """A matrix whose columns have these `lengths`, and get those in the second input."""

    lengths: tuple[float, ...]

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        inputs = self.inputs[0].part(offset, size), narrow(self.inputs[1], 0, offset[1], size[1])
        return replace(self, shape=size, lengths=self.lengths[offset[1] : offset[1] + size[1]], inputs=inputs)

    def apply(self, *values: Any) -> Any:
        matrix, wanted = values
        return matrix.mul_(wanted / wanted.new_tensor(self.lengths))


def _column_squares(band: Any) -> Any:
    return band.square().sum(0)


def with_rows(table: Expression, rows: Expression, tokens: Sequence[int]) -> Expression:
    """Return the table with each of `rows` at its token. The tokens beyond its end must follow it with no gap."""
    parts, done = [], 0
    placed = sorted({token: row for row, token in enumerate(tokens)}.items())
    for _, group in itertools.groupby(enumerate(placed), lambda one: (one[1][0] - one[0], one[1][1] - one[0])):
        run = [pair for _, pair in group]  # neighbouring tokens, whose rows are neighbours too
        token, row = run[0]
        parts += [narrow(table, 0, done, token - done), cast(narrow(rows, 0, row, len(run)), table.dtype)]
        done = token + len(run)
    return concat([*parts, narrow(table, 0, done, max(table.shape[0] - done, 0))])


def _wide(*tensors: Expression) -> tuple[Expression, ...]:
    return tuple(cast(one, "float64") for one in tensors)
