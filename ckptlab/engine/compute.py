"""Computations: a function and the reads that feed it, cut to a bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard
from ckptlab.formats.output import Computed, Input, Values
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.reads import ReadPlan, gather, spans


class Operand(NamedTuple):
    gather: ReadPlan
    dtype: str  # as the function gets it
    shape: Shape
    by: str = "rows"

    @property
    def nbytes(self) -> int:
        return self.gather.count * max(self.gather.itemsize, itemsize(self.dtype))

    def rows(self, start: int, stop: int) -> Operand:
        if self.by == "whole":
            return self
        width = math.prod(self.shape[1:])
        return self._replace(
            gather=self.gather.part(start * width, stop * width), shape=(stop - start, *self.shape[1:])
        )


@dataclass(frozen=True)
class Compute:
    """`function` of the rows from `start` to `stop`. Plain data: it can be run anywhere, and more than once."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    start: int
    stop: int
    dtype: str | None = None  # of the result; None leaves it as the function gives it
    width: int = 0  # the result's elements for each row, if it is output
    error_scale: Callable[[Any], Any] | None = None  # as a `Scan` has it

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.width * itemsize(self.dtype) if self.dtype else 0

    def parts(self, limit: int) -> list[Compute]:
        """The same work in parts whose operands have about `limit` bytes each, where that reads nothing twice."""
        cut = [operand for operand in self.operands if operand.by != "whole"]
        limit = max([limit, *(operand.nbytes for operand in self.operands if operand.by == "whole")])
        rows, widest = self.stop - self.start, max((operand.nbytes for operand in cut), default=0)
        if widest <= limit or not all(operand.by == "rows" and operand.gather.is_in_order for operand in cut):
            return [self]
        return [self._rows(start, stop) for start, stop in spans(0, rows, rows * limit // widest)]

    def _rows(self, start: int, stop: int) -> Compute:
        operands = tuple(operand.rows(start, stop) for operand in self.operands)
        return replace(self, operands=operands, start=self.start + start, stop=self.start + stop)


def unchanged(tensor: Any) -> Any:
    return tensor


def cast(index: CheckpointIndex, values: Values) -> Computed:
    info = index.table.tensors[values.tensor]
    source = Input(values._replace(dtype=info.dtype))
    return Computed(info.name, unchanged, (source,), values.dtype, values.stop - values.start)


def computes(index: CheckpointIndex, segment: Computed, limit: int) -> Iterator[Compute]:
    """Each reads or writes at most `limit` bytes, or else one row; apart from the inputs that are taken whole."""
    if not segment.numel:
        return
    rows, cut = segment.rows or segment.numel, [one for one in segment.inputs if one.by != "whole"]
    counts = [segment.numel, *(one.values.stop - one.values.start for one in cut)]
    if any(count % rows if segment.rows else count != rows for count in counts):
        raise ValueError(f"the output and inputs of {segment.name!r}, of {counts} elements, are not {rows} rows each")
    read = sum(bytes_read(index, one) for one in cut)
    for start, stop in spans(0, rows, rows * limit // max(read, segment.nbytes)):
        operands = tuple(operand(index, one, start, stop, segment.rows) for one in segment.inputs)
        yield Compute(segment.name, segment.function, operands, start, stop, segment.dtype, segment.numel // rows)


def bytes_read(index: CheckpointIndex, source: Input) -> int:
    values = source.values
    stored = (source.index or index).table.tensors[values.tensor].itemsize
    return max(values.nbytes, (values.stop - values.start) * stored)


def operand(index: CheckpointIndex, source: Input, start: int, stop: int, rows: int | None = None) -> Operand:
    """The part of `source` that goes with these of the `rows`; with none, these elements."""
    values, count = source.values, source.values.stop - source.values.start
    if source.by == "whole":
        shape = values.shard.shape if count == values.shard.numel else (count,)
    elif source.by == "columns":
        values = _columns(values, start, stop, rows)
        shape = values.shard.shape
    else:
        width = count // rows if rows else 1
        values = values._replace(start=values.start + start * width, stop=values.start + stop * width)
        shape = (stop - start, width) if rows else (stop - start,)
    return Operand(gather(source.index or index, values), values.dtype, shape, source.by)


def _columns(values: Values, start: int, stop: int, rows: int | None) -> Values:
    shard = values.shard
    if shard.shape[1:] != (rows,) or len(shard.blocks) != 1 or values.stop - values.start != shard.numel:
        raise ValueError(f"an input taken by columns must be all of one box of {rows} columns, not {values}")
    top, left = shard.blocks[0].offset
    band = Shard.box(shard.whole, (top, left + start), (shard.shape[0], stop - start))
    return values._replace(shard=band, start=0, stop=band.numel)
