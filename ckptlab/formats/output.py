"""Output files, laid out before any data is read: a writer describes them, and the engine fills them."""

from __future__ import annotations

import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape, dense_strides
from ckptlab.core.shards import Shard
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers import zips
from ckptlab.storage.containers.pickling import PersistentId, call, dumps
from ckptlab.storage.containers.unpickling import stand_in_class
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor, span


class Values(NamedTuple):
    """A flat range of a shard of one of the source's tensors, as `dtype`. Rows beyond the tensor's own are zeros."""

    tensor: int
    shard: Shard
    start: int
    stop: int
    dtype: str

    @classmethod
    def of(cls, index: CheckpointIndex, tensor: int, shard: Shard | None = None, dtype: str | None = None) -> Values:
        """All of a shard; by default the whole tensor, as it is."""
        info = index.table.tensors[tensor]
        shard = shard or Shard.entire(info.shape)
        return cls(tensor, shard, 0, shard.numel, dtype or info.dtype)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * itemsize(self.dtype)


class Input(NamedTuple):
    """An argument of a function. It arrives as a torch tensor of `values.dtype`, which is the function's to change."""

    values: Values
    index: CheckpointIndex | None = None  # by default the job's own
    by: Literal["rows", "columns", "whole"] = "rows"  # the part of it that goes with some rows of the output


class Computed(NamedTuple):
    """`numel` elements that a torch function makes from its inputs, a part at a time, on the job's device.

    `function` is picklable: a module's function or a frozen dataclass. Its result is cast to `dtype`, and a value
    that overflows is an error that names `name`. With no `rows` it is elementwise, and gets equal flat parts.
    Otherwise the output is `rows` equal rows, of which it makes n at a time, from each input's n rows as (n, width),
    its n columns as (height, n), or all of it in its shard's shape.

    - A folded adapter: `w + scale * b @ a` of `Input(w), Input(b), Input(a, by="whole")`, with the rows of `w`.
    - A transpose: `x.T` of `Input(x, by="columns")`, where `x` is all of one box; `rows` is its count of columns.
    - Rows permuted within each head: let a row be a head, and return `x.view(n, -1, 2, hidden).transpose(1, 2)`.
      Whole runs of rows in another order need no function: list them as `Values`.
    """

    name: str
    function: Callable[..., Any]
    inputs: tuple[Input, ...]
    dtype: str
    numel: int
    rows: int | None = None

    @property
    def nbytes(self) -> int:
        return self.numel * itemsize(self.dtype)


class Zeros(NamedTuple):
    nbytes: int


class Raw(NamedTuple):
    """Bytes of the source that are no piece: a side file, or a tensor among the trainer's state."""

    record: Record
    start: int
    nbytes: int


class LazySegments(NamedTuple):
    """Segments that are listed only when their turn comes: a thousand ranks' would not fit in memory."""

    nbytes: int
    segments: Callable[[], Iterable[Segment]]
    crc_at: tuple[int, ...] = ()  # where the CRC-32 of its bytes goes, counted from its first byte


Segment = bytes | Values | Computed | Zeros | Raw | LazySegments


def size_of(segments: Iterable[Segment]) -> int:
    return sum(len(segment) if isinstance(segment, bytes) else segment.nbytes for segment in segments)


@dataclass(frozen=True)
class OutputFile:
    name: str  # its path in the output folder
    segments: Sequence[Segment]
    same_as: str | None = None  # an earlier file with the same bytes, to which this may be a hard link

    @property
    def nbytes(self) -> int:
        return size_of(self.segments)


def copy_of(name: str, file: File) -> OutputFile:
    return OutputFile(name, [Raw(Record(file, 0, file.size), 0, file.size)])


class Writer(NamedTuple):
    """`files` is called only if `problems` has no error."""

    problems: Callable[[CheckpointIndex, ShardingPlan], Iterable[Finding]]
    files: Callable[[CheckpointIndex, ShardingPlan], Iterable[OutputFile]]
    # For a framework that loads by position: what is out of place in the last argument, the output read back.
    misplaced: Callable[[CheckpointIndex, ShardingPlan, CheckpointIndex], str | None] = lambda *_: None


@dataclass(frozen=True, eq=False)
class NewTensor:
    """A dense tensor to be saved. One that stands in two places of an object is saved once, as a tie."""

    dtype: str
    shape: Shape
    content: Segment
    attributes: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, values: Values) -> NewTensor:
        return cls(values.dtype, values.shard.shape, values)

    @classmethod
    def scalar(cls, value: float) -> NewTensor:
        return cls("float32", (), struct.pack("<f", value))


def torch_save(value: Any) -> list[Segment]:
    """The torch.save zip of `value`, whose tensors are `NewTensor`s, or `StoredTensor`s of the source."""
    storages: list[Segment] = []
    rebuilt: dict[int, tuple[Any, Any]] = {}  # holds each tensor too, so that its id is not used again

    def substitute(tensor: Any) -> Any:
        if not isinstance(tensor, NewTensor | StoredTensor):
            return tensor
        if id(tensor) not in rebuilt:
            rebuilt[id(tensor)] = tensor, _rebuilding(tensor, storages)
        return rebuilt[id(tensor)][1]

    members: dict[str, Segment] = {"data.pkl": dumps(value, substitute), "byteorder": b"little"}
    members |= {f"data/{key}": content for key, content in enumerate(storages)} | {"version": b"3\n"}
    laid, ending = zips.lay_out([(f"archive/{name}", size_of([content])) for name, content in members.items()])
    segments: list[Segment] = []
    for (header, crc_at), content in zip(laid, members.values(), strict=True):
        segments += [header, LazySegments(size_of([content]), [content].copy, crc_at)]
    return [*segments, ending]


def _rebuilding(tensor: NewTensor | StoredTensor, storages: list[Segment]) -> Any:
    """The call that makes `tensor` from a new storage, which is added to `storages`."""
    size, storage_class = itemsize(tensor.dtype), DTYPES[tensor.dtype].storage_class
    if isinstance(tensor, StoredTensor):
        strides, count = tensor.strides, span(tensor.shape, tensor.strides)
        storages.append(Raw(tensor.record, tensor.offset * size, count * size))
    else:
        strides, count = dense_strides(tensor.shape), math.prod(tensor.shape)
        storages.append(tensor.content)
    if size_of(storages[-1:]) != count * size:
        raise ValueError(f"a tensor of shape {tensor.shape} was given {size_of(storages[-1:])} bytes")
    kind = ("torch", storage_class) if storage_class else ("torch.storage", "UntypedStorage")
    key = ("storage", stand_in_class(*kind), str(len(storages) - 1), "cpu", count if storage_class else count * size)
    args: tuple[Any, ...] = (PersistentId(key), 0, tuple(tensor.shape), strides, False, OrderedDict())
    if not storage_class:
        args += (stand_in_class("torch", tensor.dtype),)
    function = ("torch._utils", "_rebuild_tensor_v2" if storage_class else "_rebuild_tensor_v3")
    if not tensor.attributes:
        return call(*function, *args)
    parts = stand_in_class(*function), stand_in_class("torch", "Tensor"), args, dict(tensor.attributes)
    return call("torch._tensor", "_rebuild_from_type_v2", *parts)
