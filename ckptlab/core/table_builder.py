"""Building a table of pieces from shards, a whole array of partitions at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ckptlab.basics.limits import MAX_AXES, MAX_ELEMENTS, MAX_PIECES
from ckptlab.core.regions import Column, Shape, dense_strides, padded
from ckptlab.core.shards import Block, Shard
from ckptlab.core.table import Boxes, Role, Table, TensorInfo, state_order
from ckptlab.errors import NO_PATH, DamagedError, UnsupportedError

COLUMNS = {
    "box": np.int32,
    "start": np.int64,
    "stop": np.int64,
    "rank": np.int32,
    "role": np.int8,
    "record": np.int32,
    "origin": np.int64,
}


class TableBuilder:
    def __init__(self) -> None:
        self._names: dict[str, None] = {}  # in model order
        self._tensors: dict[tuple[str, str], TensorInfo] = {}
        self._boxes: dict[tuple[TensorInfo, Shape, Shape, Shape], int] = {}
        self._chunks: dict[TensorInfo, list[tuple[Column, ...]]] = {}
        self._ties: dict[str, str] = {}
        self._pieces = 0

    def order(self, names: Iterable[str]) -> None:
        """Say in which order the model has its tensors. Others follow, in the order in which they are added."""
        self._names |= dict.fromkeys(names)

    def tie(self, alias: str, owner: str) -> None:
        """Make `alias` another name of `owner`, in every state. Any pieces of its own become replicas."""
        if self.owner(owner) != alias:
            self._ties[alias] = owner

    def owner(self, name: str) -> str:
        while name in self._ties:
            name = self._ties[name]
        return name

    def holds(self, name: str) -> bool:
        return any(self.owner(name) == held for held, _ in self._tensors)

    def declare(self, info: TensorInfo) -> None:
        """List a tensor, whether or not pieces of it follow."""
        if (
            len(info.shape) > MAX_AXES
            or min(info.shape, default=0) < 0
            or math.prod(filter(None, info.shape)) >= MAX_ELEMENTS
        ):
            raise DamagedError(f"{info.name!r} has no possible shape. Restore the file that lists it.", NO_PATH)
        known = self._tensors.setdefault((info.name, info.state), info)
        if known != info:
            raise DamagedError(
                f"the {info.state} of {info.name!r} is {known.dtype} {known.shape} in one place and "
                f"{info.dtype} {info.shape} in another. The files may belong to different saves.",
                NO_PATH,
            )
        self._names.setdefault(info.name)
        self._chunks.setdefault(info, [])

    def add(
        self,
        info: TensorInfo,
        shard: Shard,
        *,
        rank: Column,
        role: Column = Role.PRIMARY,
        span: tuple[Column, Column] | None = None,
        record: Column = -1,
        origin: Column = 0,
        strides: Shape | None = None,
    ) -> None:
        """Add a shard, or with `span` flat ranges (start, stop) of its row-major elements.

        `origin` is where the shard's first element is in `record`, or would be.
        """
        self.declare(info)
        self._pieces += len(shard.blocks) * (rank.size if isinstance(rank, np.ndarray) else 1)
        if self._pieces > MAX_PIECES:
            raise UnsupportedError(f"it has over {MAX_PIECES:,} pieces, more than are read. Use fewer ranks.", NO_PATH)
        strides = dense_strides(shard.shape) if strides is None else strides
        for block in shard.blocks:
            _require_inside(info, block)
            box = self._boxes.setdefault((info, block.offset, block.size, strides), len(self._boxes))
            start, stop = shard.span_in(block, *span) if span else (0, math.prod(block.size))
            shift = sum(index * stride for index, stride in zip(block.local_offset, strides, strict=True))
            chunk = box, start, stop, rank, role, record, origin + shift if shift else origin
            self._chunks[info].append(_as_replica(chunk) if block.repeated else chunk)

    def build(self) -> Table:
        ties = {alias: self.owner(alias) for alias in self._ties}
        homes = self._homes(ties)
        position = {name: index for index, name in enumerate(self._names)}
        tensors = sorted(set(homes.values()), key=lambda t: (position.get(t.name, -1), state_order(t.state)))
        index = {info: at for at, info in enumerate(tensors)}
        chunks = [
            chunk if self._tensors.get((homes[info].name, info.state), info) is info else _as_replica(chunk)
            for info in sorted(self._chunks, key=lambda info: index[homes[info]])
            for chunk in self._chunks[info]
        ]
        axes = max((len(info.shape) for info in tensors), default=1) or 1
        boxes = Boxes(
            np.array([index[homes[box[0]]] for box in self._boxes], np.int64),
            *(padded([box[column] for box in self._boxes], axes, fill) for column, fill in ((1, 0), (2, 1), (3, 0))),  # type: ignore[misc]
        )
        owners = {info.name for info in tensors}
        return Table(tensors, {a: o for a, o in ties.items() if o in owners}, boxes, **_columns(chunks))

    def _homes(self, ties: dict[str, str]) -> dict[TensorInfo, TensorInfo]:
        """Return the tensor that each declared one is listed as, which for an alias is its owner's."""
        homes = {}
        for info in self._tensors.values():
            owner = ties.get(info.name, info.name)
            home = homes[info] = TensorInfo(owner, info.state, info.shape, info.dtype, info.itemsize)
            if self._tensors.get((owner, info.state), home) != home:
                raise DamagedError(f"{info.name!r} is tied to {owner!r}, but they differ in shape or dtype.", NO_PATH)
        return homes


def _as_replica(chunk: tuple[Column, ...]) -> tuple[Column, ...]:
    return (*chunk[:4], np.maximum(chunk[4], Role.REPLICA), *chunk[5:])


def _require_inside(info: TensorInfo, block: Block) -> None:
    axes = zip(block.offset, block.size, info.shape, strict=False)
    if {len(block.offset), len(block.size)} != {len(info.shape)} or not all(0 <= o <= o + s <= n for o, s, n in axes):
        raise DamagedError(
            f"a piece of {info.name!r} (offset {block.offset}, size {block.size}) lies outside its shape "
            f"{info.shape}. The files may belong to different saves.",
            NO_PATH,
        )


def _columns(chunks: list[tuple[Column, ...]]) -> dict[str, Any]:
    lengths = [max((c.size for c in chunk if isinstance(c, np.ndarray)), default=1) for chunk in chunks]
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    columns: dict[str, Any] = {}
    for position, (name, dtype) in enumerate(COLUMNS.items()):
        column = columns[name] = np.empty(sum(lengths), dtype)
        for chunk, length, end in zip(chunks, lengths, ends, strict=True):
            column[end - length : end] = chunk[position]
    kept = columns["stop"] > columns["start"]
    return columns if kept.all() else {name: columns.pop(name)[kept] for name in COLUMNS}
