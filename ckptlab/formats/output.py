"""What writers share: new tensors, copied files and the layout of a torch.save zip."""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape, dense_strides
from ckptlab.engine.segments import LazySegments, OutputFile, Segment, size_of
from ckptlab.sharding.plan import ShardingPlan, Share
from ckptlab.storage.containers import zips
from ckptlab.storage.containers.pickling import PersistentId, call, dumps
from ckptlab.storage.containers.unpickling import stand_in_class
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor, span
from ckptlab.view.expressions import Expression
from ckptlab.view.reads import ReadPlan
from ckptlab.view.view import View


def copy_of(name: str, file: File) -> OutputFile:
    return OutputFile(name, [ReadPlan.of_bytes(Record(file, 0, file.size))])


def json_file(name: str, content: Mapping[str, Any]) -> OutputFile:
    return OutputFile(name, [json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"])


class Importer(NamedTuple):
    """How a writer takes in a model that has another framework's names. It is renamed before it is planned for."""

    naming: str  # the framework's, as the families' files call it
    is_native: Callable[[CheckpointIndex], bool]  # whether a source has these names already
    # Takes the renamed view, with its Hugging Face config, and the import's options. Returns it with an index of its
    # own (`view/described.py`) that has what this framework saves beside the tensors, and says what the move changes.
    adopt: Callable[[View, Mapping[str, Any]], tuple[View, tuple[Finding, ...]]]


class Writer(NamedTuple):
    """A format that a view can be written in, by a plan. `files` is called only if `problems` has no error."""

    problems: Callable[[View, ShardingPlan], Iterable[Finding]]
    files: Callable[[View, ShardingPlan], Iterable[OutputFile]]
    # For a framework that loads by position: what is out of place in the last argument, the output read back.
    misplaced: Callable[[View, ShardingPlan, CheckpointIndex], str | None] = lambda *_: None
    # For the preview of a format whose ranks do not save what they hold: who saves what.
    shares: Callable[[View, ShardingPlan], Iterable[Share]] | None = None
    importer: Importer | None = None  # without one, the source's names are kept
    # The words of the command line that loads the output. The last argument is its folder.
    launch_flags: Callable[[View, ShardingPlan, str], Iterable[str]] = lambda *_: ()


@dataclass(frozen=True, eq=False)
class NewTensor:
    """A dense tensor to be saved. One that stands in two places of an object is saved once, as a tie."""

    dtype: str
    shape: Shape
    content: Segment
    attributes: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, values: Expression) -> NewTensor:
        return cls(values.dtype, values.shape, values)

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
    return _zipped({f"archive/{name}": content for name, content in members.items()})


def _zipped(members: Mapping[str, Segment]) -> list[Segment]:
    """Lay out a zip. Members that are bytes already get their CRCs now and are joined, to save steps."""
    crcs = {name: zlib.crc32(content) for name, content in members.items() if isinstance(content, bytes)}
    laid, ending = zips.lay_out([(name, size_of([content])) for name, content in members.items()], crcs)
    segments: list[Segment] = []
    ready: list[bytes] = []
    for (header, crc_at), content in zip(laid, members.values(), strict=True):
        if isinstance(content, bytes):
            ready += [header, content]
        else:
            segments += [b"".join(ready), header, LazySegments(size_of([content]), [content].copy, crc_at)]
            ready = []
    return [*segments, b"".join([*ready, ending])]


def _rebuilding(tensor: NewTensor | StoredTensor, storages: list[Segment]) -> Any:
    """The call that makes `tensor` from a new storage, which is added to `storages`."""
    size, storage_class = itemsize(tensor.dtype), DTYPES[tensor.dtype].storage_class
    if isinstance(tensor, StoredTensor):
        # Tensors share their strides, and a pickle's bytes show which tuples are one object.
        strides, count = (*tensor.strides,), span(tensor.shape, tensor.strides)
        storages.append(ReadPlan.of_bytes(tensor.record, tensor.offset * size, count * size))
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
