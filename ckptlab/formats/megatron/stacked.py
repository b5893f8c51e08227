"""Taking torch_dist's tensors apart: layers and experts are stacked on leading axes, and some are flattened."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard
from ckptlab.core.table import Role, TensorInfo
from ckptlab.errors import NO_PATH, DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import EXTRA_STATE, unwrapper
from ckptlab.formats.dcp.metadata import Chunk, Metadata, TensorEntry
from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.buckets import place_range
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.tensors import StoredTensor

MAX_STACKED = 2**20  # tensors under one key


class StackedPiece(NamedTuple):
    offset: Shape
    size: Shape
    rank: int
    tensor: StoredTensor | None  # None if its bytes are lost
    role: Role
    start: int | None = None  # if it is only the box's row-major elements from here on


class Whole(NamedTuple):
    """One of the model's tensors."""

    dtype: str
    shape: Shape
    pieces: list[StackedPiece]

    def corner(self, offset: Shape) -> StoredTensor | None:
        """A stored tensor that begins at `offset`."""
        return next((piece.tensor for piece in self.pieces if piece.offset == offset and not piece.start), None)

    def place(self, builder: IndexBuilder, name: str, state: str) -> None:
        builder.table.declare(TensorInfo(name, state, self.shape, self.dtype, itemsize(self.dtype)))
        for offset, size, rank, tensor, role, start in self.pieces:
            shard = Shard.box(self.shape, offset, size)
            if tensor and start is None:
                builder.place(name, state, tensor, shard, rank=rank, role=role)
            elif tensor:
                place_range(builder, name, state, tensor, shard, start or 0, rank=rank, role=role)


def weight_keys(stored: Metadata) -> dict[str, str]:
    """Each key of the model, and the same without what wrappers added."""
    keys = [key for key in stored.tensors if not names.OPTIMIZER_KEY.match(key) and EXTRA_STATE not in key]
    return dict(zip(keys, map(unwrapper(keys), keys), strict=True))


def as_stored(entry: TensorEntry) -> Whole:
    return Whole(entry.dtype, entry.shape, [_piece(chunk) for chunk in entry.chunks if all(chunk.size)])


def unflattened(entry: TensorEntry, shape: Shape) -> Whole:
    """Return a flattened tensor in its `shape`. `entry` counts equal boxes on each axis, and then a box's elements."""
    size = tuple(length // max(boxes, 1) for length, boxes in zip(shape, entry.shape[:-1], strict=True))
    pieces = as_stored(entry).pieces
    sound = math.prod(size) == entry.shape[-1] and math.prod(shape) == math.prod(entry.shape)
    if not sound or any(math.prod(piece.size[:-1]) != 1 for piece in pieces):
        raise DamagedError(f"a flattened tensor of {entry.shape} cannot be {shape}. Restore .metadata.", NO_PATH)
    corners = (tuple(index * length for index, length in zip(p.offset, size, strict=False)) for p in pieces)
    boxes = [p._replace(offset=at, size=size, start=p.offset[-1]) for p, at in zip(pieces, corners, strict=True)]
    return Whole(entry.dtype, shape, boxes)


def unstacked(key: str, stack: Whole, args: Mapping[str, Any]) -> dict[str, Whole]:
    """The model's tensors under `key`, by name."""
    axes = names.stacked_axes(key)
    counts = stack.shape[:axes]
    inside = all(at + n <= count for p in stack.pieces for at, n, count in zip(p.offset, p.size, counts, strict=False))
    if len(counts) < axes or math.prod(counts) > MAX_STACKED or not inside:
        cause = f"{key!r}, of shape {stack.shape}, is no stack of layers or experts"
        raise DamagedError(f"{cause}. Restore .metadata.", NO_PATH)
    wholes = {index: Whole(stack.dtype, stack.shape[axes:], []) for index in itertools.product(*map(range, counts))}
    for piece in stack.pieces:
        for row, step in enumerate(itertools.product(*map(range, piece.size[:axes]))):
            index = tuple(first + more for first, more in zip(piece.offset, step, strict=False))
            wholes[index].pieces.append(_row(piece, axes, row))
    return {names.unstacked_name(key, index, args): whole for index, whole in wholes.items()}


def _row(piece: StackedPiece, axes: int, row: int) -> StackedPiece:
    offset, size, tensor = piece.offset[axes:], piece.size[axes:], piece.tensor
    first, count = row * math.prod(size), math.prod(size)
    if piece.start is None or tensor is None:
        return piece._replace(offset=offset, size=size, tensor=tensor and tensor.part(first, size))
    low, high = max(first, piece.start), min(first + count, piece.start + tensor.numel)
    part = tensor.part(low - piece.start, (high - low,)) if low < high else None
    return piece._replace(offset=offset, size=size, tensor=part, start=low - first)


def _piece(chunk: Chunk) -> StackedPiece:
    return StackedPiece(
        chunk.offset, chunk.size, chunk.rank, chunk.tensor, Role.REPLICA if chunk.repeat else Role.PRIMARY
    )
