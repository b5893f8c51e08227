"""A tensor that was saved as a torch.save zip of its own, inside a larger file. The zip is opened when it is read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckptlab.basics.limits import MAX_AXES
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.storage.containers.envelopes import envelope_of
from ckptlab.storage.containers.torch_save import load_zip
from ckptlab.storage.containers.unpickling import global_name
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.files import File, Handle
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor, dense, dense_strides, impossible_shape, read_strided

Shape = tuple[int, ...]


class _View(NamedTuple):
    record: Record
    offset: int  # elements
    strides: Shape
    position: int | None  # of its bytes in the file, if they are plain and row-major


@dataclass(slots=True)
class NestedZipRecord(Record):
    """The row-major elements of the one tensor in the zip that fills `length` bytes from `start`."""

    length: int
    dtype: str
    shape: Shape
    _opened: _View | None = field(default=None, compare=False, repr=False)  # many tasks may read one zip

    def __hash__(self) -> int:
        return hash((self.file.path, self.start))

    @property
    def disk_bytes(self) -> int:
        return min(self.nbytes, self.length)

    def locate(self, handle: Handle) -> int | None:
        return self._view(handle).position

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        view, size = self._view(handle), itemsize(self.dtype)
        out, first = np.frombuffer(buffer, f"V{size}"), offset // size
        for corner, shape in _boxes(self.shape, first, first + len(out)):
            origin = view.offset + sum(index * stride for index, stride in zip(corner, view.strides, strict=True))
            part, out = np.split(out, [math.prod(shape)])
            read_strided(view.record, handle, origin, view.strides, part.reshape(shape))

    def inner(self, handle: Handle) -> Record:
        """The zip's own record of the tensor's storage, which has a CRC."""
        return self._parse(handle).record

    def _view(self, handle: Handle) -> _View:
        if self._opened is None:
            self._opened = self._open(handle)
        return self._opened

    def _open(self, handle: Handle) -> _View:
        envelope = envelope_of(self.file, self.length, self.nbytes, (self.dtype, self.shape))
        if (position := envelope.position_in(handle, self.start)) is not None:
            return _View(Record(self.file, position, self.nbytes), 0, dense_strides(self.shape), position)
        if (view := self._parse(handle)).position is not None:
            envelope.learn(handle, self.start, view.position)
        return view

    def _parse(self, handle: Handle) -> _View:
        tensor = load_zip(handle, self.start, self.length)
        if global_name(tensor) == "torch._utils._rebuild_wrapper_subclass":
            cause = f"{self.file} holds a tensor of the class {global_name(tensor.args[0])}, which is not read"
            raise UnsupportedError(f"{cause}. Load it with its library, and save plain tensors.", self.file)
        if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            found = repr(tensor) if isinstance(tensor, StoredTensor) else "no plain tensor"
            raise DamagedError(
                f"{self.file} has {found} at byte {self.start:,}, where the checkpoint's metadata lists "
                f"{self.dtype} {self.shape}. It may belong to another save; restore it from a copy."
            )
        start = tensor.record.locate(handle) if tensor.is_dense else None
        position = None if start is None else start + tensor.offset * itemsize(self.dtype)
        return _View(tensor.record, tensor.offset, tensor.strides, position)


def nested_tensor(file: File, start: int, length: int, dtype: str, shape: Shape) -> StoredTensor:
    if len(shape) > MAX_AXES or (layout := dense(dtype, *shape)) is None:
        raise impossible_shape(file)
    return StoredTensor.filling(NestedZipRecord(file, start, layout.nbytes, length, dtype, shape), shape, layout)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The (corner, size) of the boxes that make up a flat range of row-major elements, in order."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, inner)
        if rows := 0 if column else (stop - start) // inner:
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(inner, column + stop - start)
            yield from (((row, *corner), (1, *size)) for corner, size in _boxes(shape[1:], column, end))
            start += end - column
