"""Reading a region of a whole tensor, from whichever pieces hold it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.errors import DamagedError
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.overlap import coverage_fault
from ckptlab.layout.regions import Regions, Shape, boxes_of_range, dense_strides
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import read_strided


class Region(NamedTuple):
    """One region of one tensor of a table."""

    tensor: int
    offset: Shape
    size: Shape
    start: int
    stop: int

    @classmethod
    def box(cls, tensor: int, offset: Shape, size: Shape) -> Region:
        return cls(tensor, offset, size, 0, math.prod(size))


class Move(NamedTuple):
    """A strided copy from a record into a gather's output, counted in elements."""

    record: Record
    shape: Shape
    source: int
    source_strides: Shape
    target: int
    target_strides: Shape

    @property
    def is_run(self) -> bool:
        return self.source_strides == self.target_strides == (1,)


@dataclass(frozen=True)
class Gather:
    """The moves that fill `count` elements. Plain data: it can be run anywhere, and more than once."""

    name: str
    dtype: str
    itemsize: int
    count: int
    moves: tuple[Move, ...]

    def fill(self, out: NDArray[np.uint8]) -> None:
        size = self.itemsize
        for move in self.moves:
            strides = [stride * size for stride in move.target_strides]
            target = np.ndarray(move.shape, f"u{size}" if size <= 8 else f"V{size}", out, move.target * size, strides)
            with move.record.file.open() as handle:
                read_strided(move.record, handle, move.source, move.source_strides, target)

    def read(self) -> NDArray[np.uint8]:
        out = np.empty(self.count * self.itemsize, np.uint8)
        self.fill(out)
        return out


def require_whole(snapshot: Snapshot, tensor: int) -> None:
    """A gap must never read as zeros, nor an overlap as whichever piece came last."""
    if fault := coverage_fault(snapshot.table, tensor):
        info = snapshot.table.tensors[tensor]
        raise DamagedError(
            f"{snapshot.path}: the {info.state} of {info.name!r} cannot be read, as {fault}. A file is missing or "
            "of another save; restore it, or use an earlier save."
        )


def gather(snapshot: Snapshot, region: Region) -> Gather:
    """How to read `region`, of a tensor that `require_whole` has passed."""
    table, info = snapshot.table, snapshot.table.tensors[region.tensor]
    rows = table.primaries(region.tensor)
    wanted = Regions.one(region.offset, region.size, region.start, region.stop, table.axes)
    common = table.regions(rows).intersect(wanted)
    corner, strides = wanted.offset[0], dense_strides(wanted.size[0].tolist())
    moves: list[Move] = []
    for hit in np.flatnonzero(common.count).tolist():
        row, offset = rows[hit], common.offset[hit]
        box = table.box[row]
        whole = Move(
            snapshot.records[table.record[row]],
            tuple(common.size[hit].tolist()),
            int(table.origin[row] + (offset - table.boxes.offset[box]) @ table.boxes.strides[box]),
            tuple(table.boxes.strides[box].tolist()),
            int((offset - corner) @ strides) - region.start,
            strides,
        )
        moves += _narrowed(whole, int(common.start[hit]), int(common.stop[hit]))
    return Gather(info.name, info.dtype, info.itemsize, region.stop - region.start, tuple(moves))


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
    return sum(i * stride for i, stride in zip(index, strides, strict=True))
