"""Building a table of pieces from shards and their partitions."""

from __future__ import annotations

import array
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptlab.basics.limits import MAX_AXES, MAX_ELEMENTS, MAX_RUNS
from ckptlab.core.regions import Ints, Shape, dense_strides, dot, padded
from ckptlab.core.shards import Block, FlatPartition, Shard
from ckptlab.core.table import COLUMNS, Boxes, Holders, Role, Table, TensorInfo, state_order
from ckptlab.errors import NO_PATH, DamagedError, UnsupportedError

RUN_NUMBERS = 1 + len(COLUMNS)  # a tensor, and the table's columns with a geometry for the box
HOLDER_NUMBERS = 3


class Holder(NamedTuple):
    """One row of a table's `Holders`."""

    rank: int
    record: int = -1
    offset: int = 0


class TableBuilder:
    """Tensors, their boxes' geometries and holders are numbered as they come, so that a run is a few integers."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}  # with their positions in the model
        self._numbers = defaultdict[str, dict[str, int]](dict)  # by state and name
        self._tensors: list[TensorInfo] = []
        self._positions = array.array("q")  # of each tensor's name
        self._geometries: dict[tuple[Shape, Shape, Shape, Shape], int] = {}  # whole shape, offset, size and strides
        self._holders = array.array("q")  # end to end
        self._first_holders: dict[tuple[tuple[int, int, int], ...], int] = {}
        self._runs = array.array("q")  # end to end
        self._ties: dict[str, str] = {}

    def order(self, names: Iterable[str]) -> None:
        """Say in which order the model has its tensors. Others follow, in the order in which they are added."""
        for name in names:
            self._names.setdefault(name, len(self._names))

    def tie(self, alias: str, owner: str) -> None:
        """Make `alias` another name of `owner`, in every state. Any pieces of its own become replicas."""
        if self.owner(owner) != alias:
            self._ties[alias] = owner

    def owner(self, name: str) -> str:
        while name in self._ties:
            name = self._ties[name]
        return name

    def holds(self, name: str) -> bool:
        return any(self.owner(name) in held for held in self._numbers.values())

    def declare(self, info: TensorInfo) -> int:
        """List a tensor, whether or not pieces of it follow, and return its number in this builder."""
        numbers, name = self._numbers[info.state], info.name
        if (number := numbers.get(name)) is None:
            if not _is_possible(info.shape):
                raise DamagedError(f"{name!r} has no possible shape. Restore the file that lists it.", NO_PATH)
            number = numbers[name] = len(self._tensors)
            self._tensors.append(info)
            self._positions.append(self._names.setdefault(name, len(self._names)))
        elif (known := self._tensors[number]) is not info and known != info:
            raise DamagedError(
                f"the {info.state} of {info.name!r} is {known.dtype} {known.shape} in one place and "
                f"{info.dtype} {info.shape} in another. The files may belong to different saves.",
                NO_PATH,
            )
        return number

    def holders(self, holders: Sequence[tuple[int, int, int]]) -> int:
        """Give consecutive numbers to the `Holder`s of some partitions, and return the first."""
        first = self._first_holders.setdefault(tuple(holders), count := len(self._holders) // HOLDER_NUMBERS)
        if first == count:
            self._holders.extend(itertools.chain.from_iterable(holders))
        return first

    def add(
        self,
        info: TensorInfo,
        shard: Shard,
        *,
        rank: int,
        role: int = Role.PRIMARY,
        span: tuple[int, int] | None = None,
        record: int = -1,
        origin: int = 0,
        strides: Shape | None = None,
    ) -> None:
        """Add a shard, or with `span` a flat range (start, stop) of its row-major elements.

        `origin` is where the shard's first element is in `record`, or would be.
        """
        tensor, holder = self.declare(info), self.holders(((rank, record, 0),))
        strides = _dense_strides(shard.shape) if strides is None else strides
        for block in shard.blocks:
            start, stop = shard.span_in(block, *span) if span else (0, math.prod(block.size))
            self._add_run(tensor, block, strides, start, stop, role, holder, origin, stop - start, 0)

    def add_boxes(self, info: TensorInfo, boxes: Iterable[tuple[Shape, Shape, Shape, int, int, int, int]]) -> None:
        """Add boxes that are stored whole: each an offset, size, strides, role, rank, record and origin.

        This does what `add` would, several times as fast, for the formats that list up to millions of them.
        """
        tensor, holders, runs = self.declare(info), self._holders, self._runs
        holder = len(holders) // HOLDER_NUMBERS
        for offset, size, strides, role, rank, record, origin in boxes:
            if (geometry := self._geometries.get(key := (info.shape, offset, size, strides))) is None:
                _require_inside(info, Block(offset, size, ()))
                geometry = self._geometries[key] = len(self._geometries)
            if numel := math.prod(size):
                runs.fromlist([tensor, geometry, 0, numel, role, holder, origin, numel, 0])
                holders.fromlist([rank, record, 0])
                holder += 1
        self._require_few_runs()

    def add_entire(
        self, infos: Sequence[TensorInfo], strides: Sequence[Shape], records: Sequence[int], origins: Sequence[int]
    ) -> None:
        """Add many tensors at once, each of which rank 0 stored in one piece."""

        @functools.cache
        def described(shape: Shape, strides: Shape) -> tuple[int, int]:
            key = shape, (0,) * len(shape), shape, strides
            return self._geometries.setdefault(key, len(self._geometries)), math.prod(shape)

        tensors = list(map(self.declare, infos))
        pairs = itertools.chain.from_iterable(map(described, [info.shape for info in infos], strides))
        geometries, numels = np.fromiter(pairs, np.int64).reshape(-1, 2).T
        holders = len(self._holders) // HOLDER_NUMBERS + np.cumsum(numels > 0) - 1
        runs = tensors, geometries, 0, numels, Role.PRIMARY, holders, origins, numels, 0
        for numbers, columns in ((self._runs, runs), (self._holders, (0, records, 0))):
            numbers.frombytes(np.column_stack(np.broadcast_arrays(*columns))[numels > 0].astype(np.int64).tobytes())
        self._require_few_runs()

    def add_partitioned(
        self, info: TensorInfo, shard: Shard, spread: FlatPartition, holders: int, role: int = Role.PRIMARY
    ) -> None:
        """Add a shard whose elements are dealt out as `spread` says. `holders` is the number of the first holder."""
        tensor, strides, width = self.declare(info), _dense_strides(shard.shape), spread.width
        origin = spread.position + spread.before
        for block in shard.blocks:
            if block.size[1:] == shard.shape[1:]:  # an unbroken range of the shard, and so one run
                skipped = dot(block.local_offset, strides) if any(block.local_offset) else 0
                part, lead = divmod(spread.before + skipped, width)
                runs = [(part, 0, math.prod(block.size), width, lead)]
            else:
                spans = ((part, *shard.span_in(block, *spread.span_of(part))) for part in spread.parts)
                runs = [(part, start, stop, stop - start, 0) for part, start, stop in spans]
            for part, start, stop, most, lead in runs:
                at = origin - part * width
                self._add_run(tensor, block, strides, start, stop, role, holders + part, at, most, lead)

    def _add_run(
        self,
        tensor: int,
        block: Block,
        strides: Shape,
        start: int,
        stop: int,
        role: int,
        holder: int,
        origin: int,
        width: int,
        lead: int,
    ) -> None:
        """`origin` is that of the block's shard."""
        info = self._tensors[tensor]
        key = info.shape, block.offset, block.size, strides
        if (geometry := self._geometries.get(key)) is None:
            _require_inside(info, block)
            geometry = self._geometries[key] = len(self._geometries)
        if any(block.local_offset):
            origin += dot(block.local_offset, strides)
        if start < stop:
            role = max(role, Role.REPLICA) if block.repeated else role
            self._runs.fromlist([tensor, geometry, start, stop, role, holder, origin, width, lead])
        self._require_few_runs()

    def _require_few_runs(self) -> None:
        if len(self._runs) > MAX_RUNS * RUN_NUMBERS:
            raise UnsupportedError(f"it has over {MAX_RUNS:,} separate pieces, more than are read.", NO_PATH)

    def build(self) -> Table:
        ties = {alias: self.owner(alias) for alias in self._ties}
        tensors, homes, repeats = self._listed(ties)
        declared, *values = np.frombuffer(self._runs, np.int64).reshape(-1, RUN_NUMBERS).T
        order = np.argsort(homes[declared], kind="stable")
        declared, columns = declared[order], {name: one[order] for name, one in zip(COLUMNS, values, strict=True)}
        columns["role"] = np.maximum(columns["role"], repeats[declared] * Role.REPLICA)
        pairs, columns["box"] = np.unique(homes[declared] * len(self._geometries) + columns["box"], return_inverse=True)
        tensor, geometry = np.divmod(pairs, max(len(self._geometries), 1))
        axes = max(map(len, {info.shape for info in tensors}), default=1) or 1
        offset, size, strides = (
            padded([one[at] for one in self._geometries], axes, fill)[geometry] for at, fill in ((1, 0), (2, 1), (3, 0))
        )
        rank, record, offsets = np.frombuffer(self._holders, np.int64).reshape(-1, HOLDER_NUMBERS).T
        owners = {info.name for info in tensors} if ties else ()
        typed: dict[str, Any] = {name: columns[name].astype(dtype, copy=False) for name, dtype in COLUMNS.items()}
        return Table(
            tensors,
            {alias: owner for alias, owner in ties.items() if owner in owners},
            Boxes(tensor, offset, size, strides),
            Holders(rank.astype(np.int32), record.astype(np.int32), offsets.copy()),
            **typed,
        )

    def _listed(self, ties: dict[str, str]) -> tuple[list[TensorInfo], Ints, Ints]:
        """Return the table's tensors; and for each declared one, its number there and whether it only repeats that.

        An alias is listed as its owner. Its pieces are replicas, unless the owner has none of that state.
        """
        tensors, count, positions = list(self._tensors), len(self._tensors), np.array(self._positions, np.int64)
        homes, (repeats, states) = np.arange(count), np.zeros((2, count), np.int64)
        aliases = (held[alias] for held in self._numbers.values() for alias in ties if alias in held)
        stand_ins: dict[tuple[str, str], int] = {}  # the first alias, where the owner has none of a state
        for number in sorted(aliases):
            info = tensors[number]
            owner, held = ties[info.name], self._numbers[info.state]
            tensors[number] = TensorInfo(owner, info.state, info.shape, info.dtype, info.itemsize)
            homes[number] = held[owner] if owner in held else stand_ins.setdefault((owner, info.state), number)
            repeats[number], positions[number] = owner in held, self._names.get(owner, -1)
            if tensors[homes[number]] != tensors[number]:
                raise DamagedError(f"{info.name!r} is tied to {owner!r}, but they differ in shape or dtype.", NO_PATH)
        for at, state in enumerate(sorted(self._numbers, key=state_order)):
            states[np.fromiter(self._numbers[state].values(), np.int64)] = at
        order = np.lexsort((states, positions))
        listed, final = order[homes[order] == order], np.zeros(count, np.int64)
        final[listed] = np.arange(len(listed))
        return [tensors[number] for number in listed.tolist()], final[homes], repeats


_dense_strides = functools.lru_cache(maxsize=1024)(dense_strides)


@functools.lru_cache(maxsize=1024)
def _is_possible(shape: Shape) -> bool:
    return len(shape) <= MAX_AXES and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < MAX_ELEMENTS


def _require_inside(info: TensorInfo, block: Block) -> None:
    axes = zip(block.offset, block.size, info.shape, strict=False)
    if {len(block.offset), len(block.size)} != {len(info.shape)} or not all(0 <= o <= o + s <= n for o, s, n in axes):
        raise DamagedError(
            f"a piece of {info.name!r} (offset {block.offset}, size {block.size}) lies outside its shape "
            f"{info.shape}. The files may belong to different saves.",
            NO_PATH,
        )
