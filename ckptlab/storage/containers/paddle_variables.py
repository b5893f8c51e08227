"""Paddle's saved variables: tensors with no names, one to a file or many end to end."""

from __future__ import annotations

import math
import struct

from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.storage.containers.paddle_program import DTYPE_OF_CODE
from ckptlab.storage.containers.protobuf import Message
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.files import File, Handle
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor

HEADER = struct.Struct("<IQIi")  # version, levels of offsets, the tensor's version, the length of its description
MAX_DESCRIPTION_BYTES = 255


def load(file: File) -> list[StoredTensor]:
    tensors: list[StoredTensor] = []
    with file.open() as handle, parsing(file, "a whole file of Paddle variables"):
        position = 0
        while position < file.size or not tensors:
            tensors.append(_variable(handle, position))
            position = tensors[-1].record.start + tensors[-1].record.nbytes
    return tensors


def _variable(handle: Handle, position: int) -> StoredTensor:
    file = handle.file
    *zeros, length = HEADER.unpack(handle.read(position, HEADER.size))
    if any(zeros) or not 0 < length <= MAX_DESCRIPTION_BYTES:
        raise DamagedError(
            f"{file} has no dense Paddle variable at byte {position:,}: it is damaged, or holds a sparse or ragged "
            "(LoD) one, which is not read. Restore it from a copy."
        )
    described = Message(handle.read(position + HEADER.size, length))
    code, shape = described.integer(1, -1), described.integers(2)
    if code not in DTYPE_OF_CODE:
        raise UnsupportedError(f"{file} holds a variable of type {code}, which is not read. Cast it and save again.")
    record = Record(file, position + HEADER.size + length, math.prod(shape) * itemsize(DTYPE_OF_CODE[code]))
    handle.require(record.start, record.nbytes)
    return StoredTensor(record, DTYPE_OF_CODE[code], shape)
