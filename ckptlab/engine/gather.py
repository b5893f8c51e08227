"""Reading part of a whole tensor, from whichever pieces hold it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.errors import DamagedError
from ckptlab.formats.output import Raw, Values
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.overlap import coverage_fault
from ckptlab.layout.regions import Regions, Shape, boxes_of_range, dense_strides
from ckptlab.layout.shards import Block
from ckptlab.storage.buffers import reused
from ckptlab.storage.fetching import Extent
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import read_strided, span


def spans(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    most = max(1, most)
    return ((first, min(first + most, stop)) for first in range(start, stop, most))


class Move(NamedTuple):
    """A strided copy from a record into a gather's output, counted in elements."""

    record: Record
    shape: Shape
    source: int
    source_strides: Shape
    target: int
    target_strides: Shape

    def count_before(self, position: int) -> int:
        """How many of its elements land before `position` of the output."""
        rest, count = max(0, position - self.target), 0
        for size, stride, dense in zip(self.shape, self.target_strides, dense_strides(self.shape), strict=True):
            index, rest = divmod(rest, stride)
            if index >= size:
                return count + size * dense
            count += index * dense
        return count


@dataclass(frozen=True)
class Gather:
    """The moves that fill `count` elements. Plain data: it can be run anywhere, and more than once."""

    name: str
    dtype: str
    itemsize: int
    count: int
    moves: tuple[Move, ...]

    @classmethod
    def raw(cls, raw: Raw) -> Gather:
        return cls(
            raw.record.file.name, "uint8", 1, raw.nbytes, (Move(raw.record, (raw.nbytes,), raw.start, (1,), 0, (1,)),)
        )

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def is_in_order(self) -> bool:
        """Its parts read separate bytes. Those of a transposed or a compressed tensor would each read most of it."""
        steps = ([s for n, s in zip(move.shape, move.source_strides, strict=True) if n > 1] for move in self.moves)
        plain = all(move.record.disk_bytes == move.record.nbytes for move in self.moves)
        return plain and all(strides == sorted(strides, reverse=True) for strides in steps)

    @property
    def extents(self) -> Iterator[Extent]:
        for move in self.moves:
            stop = move.source + span(move.shape, move.source_strides)
            yield move.record, move.source * self.itemsize, stop * self.itemsize

    def slices(self, limit: int | None) -> Iterator[Gather]:
        """Its parts of at most `limit` bytes, where that reads nothing twice."""
        if limit is None or self.nbytes <= limit or not self.is_in_order:
            return iter([self])
        return (self.part(start, stop) for start, stop in spans(0, self.count, limit // self.itemsize))

    def part(self, start: int, stop: int) -> Gather:
        moves: list[Move] = []
        for move in self.moves:
            if move.target < stop and (first := move.count_before(start)) < (last := move.count_before(stop)):
                moves += _narrowed(move._replace(target=move.target - start), first, last)
        return replace(self, count=stop - start, moves=tuple(moves))

    @property
    def is_padded(self) -> bool:
        return sum(math.prod(move.shape) for move in self.moves) < self.count

    def fill(self, out: NDArray[np.uint8]) -> None:
        size = self.itemsize
        if self.is_padded:
            out[:] = 0
        for move in self.moves:
            strides = [stride * size for stride in move.target_strides]
            target = np.ndarray(move.shape, f"u{size}" if size <= 8 else f"V{size}", out, move.target * size, strides)
            with move.record.file.open() as handle:
                read_strided(move.record, handle, move.source, move.source_strides, target)

    def read(self) -> NDArray[np.uint8]:
        out = np.empty(self.nbytes, np.uint8)
        self.fill(out)
        return out


def filled(gathers: Sequence[Gather]) -> list[NDArray[np.uint8]]:
    """The bytes of each, in buffers that this thread's next call fills again."""
    buffers = [reused(slot, gather.nbytes) for slot, gather in enumerate(gathers)]
    for gather, buffer in zip(gathers, buffers, strict=True):
        gather.fill(buffer)
    return buffers


def require_whole(snapshot: Snapshot, tensor: int) -> None:
    """A gap must never read as zeros, nor an overlap as whichever piece came last."""
    if tensor in snapshot.found_whole:
        return
    if fault := coverage_fault(snapshot.table, tensor):
        info = snapshot.table.tensors[tensor]
        raise DamagedError(
            f"{snapshot.path}: the {info.state} of {info.name!r} cannot be read, as {fault}. A file is missing or "
            "of another save; restore it, or use an earlier save."
        )
    snapshot.found_whole.add(tensor)


def gather(snapshot: Snapshot, values: Values) -> Gather:
    """How to read `values` in the source's dtype."""
    require_whole(snapshot, values.tensor)
    info = snapshot.table.tensors[values.tensor]
    moves = tuple(move for block in values.shard.blocks for move in _moves(snapshot, values, block))
    return Gather(info.name, info.dtype, info.itemsize, values.stop - values.start, moves)


def _moves(snapshot: Snapshot, values: Values, block: Block) -> Iterator[Move]:
    table, rows = snapshot.table, snapshot.table.primaries(values.tensor)
    start, stop = values.shard.span_in(block, values.start, values.stop)
    wanted = Regions.one(block.offset, block.size, int(np.sum(start)), int(np.sum(stop)), table.axes)
    common = table.regions(rows).intersect(wanted)
    strides = dense_strides((*values.shard.shape, *[1] * (table.axes - len(block.size))))
    first = _dot(block.local_offset, strides) - values.start
    for hit in np.flatnonzero(common.count).tolist():
        row, offset = rows[hit], common.offset[hit]
        box = table.box[row]
        whole = Move(
            snapshot.records[table.record[row]],
            tuple(common.size[hit].tolist()),
            int(table.origin[row] + (offset - table.boxes.offset[box]) @ table.boxes.strides[box]),
            tuple(table.boxes.strides[box].tolist()),
            first + int((offset - wanted.offset[0]) @ strides),
            strides,
        )
        yield from _narrowed(whole, int(common.start[hit]), int(common.stop[hit]))


def _narrowed(move: Move, start: int, stop: int) -> Iterator[Move]:
    """The moves that copy a flat range of `move`'s box."""
    dense = dense_strides(move.shape)
    axes = zip(move.shape, dense, move.source_strides, move.target_strides, strict=True)
    if all(size == 1 or own == source == target for size, own, source, target in axes):
        yield Move(move.record, (stop - start,), move.source + start, (1,), move.target + start, (1,))
        return
    for corner, shape in boxes_of_range(move.shape, start, stop):
        source, target = _dot(corner, move.source_strides), _dot(corner, move.target_strides)
        yield move._replace(shape=shape, source=move.source + source, target=move.target + target)


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=False))
