"""Expressions that work on tiles, as quantised weights do. The last tile on an axis may be partial."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.core.regions import Shape
from ckptlab.view.expressions import Expression, Slice


@dataclass(frozen=True, slots=True)
class Tiled(Expression):
    """A torch function that makes each `tile` of the result from one `source_tile` of the first input.

    It unpacks codes, or reduces blocks to their scales. Further axes of that input, and further inputs such as a
    table, are needed whole. The function may fill up the last tiles, and the excess is dropped. Paired outputs, such
    as codes and their scales, are two such nodes over one input, so they agree however the tasks are cut.
    """

    function: Callable[..., Any]
    tile: Shape
    source_tile: Shape

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        first, count = _tiles_around(offset, size, self.tile)
        source, *tables = self.inputs
        corner, box = _box_of(first, count, self.source_tile, source.shape)
        further = source.shape[len(box) :]
        part = source.part((*corner, *[0] * len(further)), (*box, *further))
        corner, box = _box_of(first, count, self.tile, self.shape)
        tiles = replace(self, shape=box, inputs=(part, *tables))
        within = tuple(at - start for at, start in zip(offset, corner, strict=True))
        return tiles if box == size else Slice(size, self.dtype, within, inputs=(tiles,))

    def apply(self, *values: Any) -> Any:
        return self.function(*values)[tuple(map(slice, self.shape))]


@dataclass(frozen=True, slots=True)
class Blockwise(Expression):
    """An elementwise torch function of a tensor and of a second that has one element, such as a scale, for each block.

    The function gets them in shapes that broadcast. As with a `Map`, its result is rounded only when it is written.
    """

    function: Callable[[Any, Any], Any]
    block: Shape
    start: Shape  # how far into its first block this part begins

    def narrowed(self, offset: Shape, size: Shape) -> Expression:
        values, scales = self.inputs
        corner = tuple(start + at for start, at in zip(self.start, offset, strict=True))
        start = tuple(at % length for at, length in zip(corner, self.block, strict=True))
        inputs = values.part(offset, size), scales.part(*_tiles_around(corner, size, self.block))
        return replace(self, shape=size, start=start, inputs=inputs)

    def apply(self, *values: Any) -> Any:
        elements, scales = values
        for axis in reversed(range(len(self.shape))):
            length, block, start = self.shape[axis], self.block[axis], self.start[axis]
            if block == 1 or scales.shape[axis] == 1:
                continue
            if start or length % block:
                scales = scales.repeat_interleave(block, axis).narrow(axis, start, length)
            else:  # whole blocks need no copy of the scales
                elements, scales = elements.unflatten(axis, (-1, block)), scales.unsqueeze(axis + 1)
        return self.function(elements, scales).reshape(self.shape)


def blockwise(
    function: Callable[[Any, Any], Any], values: Expression, scales: Expression, block: Shape, dtype: str = "float32"
) -> Expression:
    return Blockwise(values.shape, dtype, function, block, (0,) * len(block), inputs=(values, scales))


def tile_counts(shape: Shape, tile: Shape) -> Shape:
    """Return how many tiles cover each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, tile, strict=True))


def _tiles_around(offset: Shape, size: Shape, tile: Shape) -> tuple[Shape, Shape]:
    """Return the first tile that a box touches, and how many it touches on each axis."""
    first = tuple(at // length for at, length in zip(offset, tile, strict=True))
    reach = tuple(at % length + count for at, count, length in zip(offset, size, tile, strict=True))
    return first, tile_counts(reach, tile)


def _box_of(first: Shape, count: Shape, tile: Shape, shape: Shape) -> tuple[Shape, Shape]:
    """Return the corner and size of some tiles, as far as they lie within `shape`."""
    corner = tuple(at * length for at, length in zip(first, tile, strict=True))
    return corner, tuple(
        min(n * length, whole - at) for n, length, whole, at in zip(count, tile, shape, corner, strict=False)
    )
