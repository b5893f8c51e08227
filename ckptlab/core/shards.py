"""A shard is one model-parallel rank's part of a tensor: one box, or several laid side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptlab.core.regions import Shape, count_before


class Block(NamedTuple):
    offset: Shape  # in the whole tensor
    size: Shape
    local_offset: Shape  # in the shard
    repeated: bool = False  # an earlier rank holds it too


@dataclass(frozen=True)
class Shard:
    whole: Shape
    shape: Shape
    blocks: tuple[Block, ...]

    @classmethod
    def box(cls, whole: Sequence[int], offset: Sequence[int], size: Sequence[int]) -> Shard:
        return cls(tuple(whole), tuple(size), (Block(tuple(offset), tuple(size), (0,) * len(size)),))

    @classmethod
    def entire(cls, shape: Sequence[int]) -> Shard:
        return cls.box(shape, (0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def span_in(self, block: Block, start: int, stop: int) -> tuple[int, int]:
        """Convert a flat range of the shard into a flat range of one of its blocks."""
        if block.size == self.shape:
            return start, stop
        if not self.numel:
            return 0, 0
        first, last = (count_before(position, self.shape, block.local_offset, block.size) for position in (start, stop))
        return first, last


class FlatPartition(NamedTuple):
    """How the row-major elements of a shard are dealt out to partitions: `width` to each in turn.

    This is ZeRO's arithmetic at every stage, and FSDP's.
    """

    numel: int
    width: int  # at least 1
    before: int = 0  # the elements of other shards that were dealt out first
    position: int = 0  # in each partition, of the first of its `width` elements

    @property
    def parts(self) -> range:
        """The partitions that hold some of the shard."""
        first = self.before // self.width
        return range(first, -(-(self.before + self.numel) // self.width) if self.numel else first)

    def span_of(self, part: int) -> tuple[int, int]:
        """Return the range of elements that one partition holds, which may be empty."""
        first = part * self.width - self.before
        start, stop = max(first, 0), min(first + self.width, self.numel)
        return (start, stop) if start < stop else (0, 0)

    def position_in(self, part: int) -> int:
        """Return where in one of `parts` its elements of the shard start."""
        return self.position + max(self.before - part * self.width, 0)


def with_axis(shape: Sequence[int], axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def even_widths(total: int, parts: int) -> list[int]:
    """Divide `total` as evenly as can be. The first parts take the remainder."""
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class ShardSpec:
    """How tensor parallelism cuts a tensor.

    Along `axis` the tensor is blocks in the proportions of `blocks`, such as (1, 1) for a gate and an up
    projection. A rank holds its share of each, back to back. With no axis, every rank holds all of it.
    """

    axis: int | None = None
    blocks: tuple[int, ...] = (1,)

    def fits(self, shape: Sequence[int], degree: int = 1) -> bool:
        if self.axis is None:
            return True
        if self.axis >= len(shape):
            return False
        return not any(shape[self.axis] * block % (sum(self.blocks) * degree) for block in self.blocks)

    def split(self, whole: Shape, degree: int) -> list[Shard]:
        """Return each rank's shard of a whole tensor. Where the cut does not fit, they are as even as can be."""
        if self.axis is None:
            return [Shard.entire(whole)] * degree
        return _shards_of_widths(whole, self.axis, [even_widths(n, degree) for n in self._widths(whole[self.axis])])

    def join(self, shapes: Sequence[Shape]) -> list[Shard]:
        """Say where shards of these shapes lie in their whole tensor. The cut must fit them."""
        if self.axis is None:
            return [Shard.entire(shape) for shape in shapes]
        by_rank = [self._widths(shape[self.axis]) for shape in shapes]
        return _shards_of_widths(shapes[0], self.axis, list(zip(*by_rank, strict=True)))

    def _widths(self, length: int) -> list[int]:
        widths = [length * block // sum(self.blocks) for block in self.blocks]
        return [*widths[:-1], length - sum(widths[:-1])]


REPLICATED = ShardSpec()


def _shards_of_widths(shape: Shape, axis: int, widths: Sequence[Sequence[int]]) -> list[Shard]:
    """Make each rank's shard. `widths[b][r]` is rank r's share of block b along `axis`, and `shape` has the rest."""
    origin, ranks = (0,) * len(shape), range(len(widths[0]))
    blocks: list[list[Block]] = [[] for _ in ranks]
    position, local = 0, [0 for _ in ranks]
    for shares in widths:
        for rank, width in enumerate(shares):
            corner, local_corner = with_axis(origin, axis, position), with_axis(origin, axis, local[rank])
            blocks[rank].append(Block(corner, with_axis(shape, axis, width), local_corner))
            position, local[rank] = position + width, local[rank] + width
    whole = with_axis(shape, axis, position)
    return [Shard(whole, with_axis(shape, axis, local[rank]), tuple(blocks[rank])) for rank in ranks]


def cut_of(shards: Sequence[Shard]) -> ShardSpec:
    """Return the cut that is most like these shards, so that their tensor can be cut for another number of ranks."""
    whole, sizes = shards[0].whole, [[block.size for block in shard.blocks] for shard in shards]
    axis = next((a for a in range(len(whole)) if any(size[a] < whole[a] for one in sizes for size in one)), None)
    if axis is None:
        return REPLICATED
    widths = [sum(size[axis] for size in block) for block in zip(*sizes, strict=False)]
    return ShardSpec(
        axis, tuple(width // math.gcd(*widths) for width in widths) if sum(widths) == whole[axis] else (1,)
    )
