"""The safetensors container: reading a header, and laying one out."""

from __future__ import annotations

import functools
import itertools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.basics.limits import MAX_AXES
from ckptlab.errors import DamagedError, UnsupportedError, damaged
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor

LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 100_000_000  # the library's own limit
METADATA = "__metadata__"
OUR_KEY = "ckptlab"  # of the metadata; it says how the file was computed
DTYPE_OF_CODE = {info.safetensors: name for name, info in DTYPES.items() if info.safetensors}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and LENGTH.unpack(head[:8])[0] <= MAX_HEADER_BYTES


class TensorDict(dict[str, StoredTensor]):
    """A file's tensors, and the strings in its header."""

    metadata: Mapping[str, str]


def load(file: File) -> TensorDict:
    with file.open() as handle, parsing(file, "a whole safetensors file"):
        (length,) = LENGTH.unpack(handle.read(0, LENGTH.size))
        header = json.loads(handle.read(LENGTH.size, min(length, MAX_HEADER_BYTES)))
        tensors, data_start, end = TensorDict(), LENGTH.size + length, 0
        tensors.metadata = dict(header.pop(METADATA, None) or {})
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if len(entry["shape"]) > MAX_AXES:
                raise damaged(file, "describes a tensor with no possible shape")
            if (described := _described(entry["dtype"], *entry["shape"])) is None:
                found = f"{file} holds {name!r} as {entry['dtype']} of shape {entry['shape']}"
                raise UnsupportedError(f"{found}, which torch has no tensor for. Use safetensors itself.", file)
            dtype, shape, nbytes = described
            # The shape is copied, or the bytes of a pickle that holds it would depend on what the cache had.
            tensors[name] = StoredTensor(Record(file, data_start + end, nbytes), dtype, [*shape])
            if entry["data_offsets"] != [end, end + nbytes]:
                raise damaged(file, f"has a gap or an overlap at tensor {name!r}")
            end += nbytes
        handle.require(data_start, end)
    if data_start + end != file.size:
        raise DamagedError(f"{file} has {file.size - data_start - end:,} stray bytes at its end. Copy it again.", file)
    return tensors


def is_ours(file: File) -> bool:
    """Say whether a file has our header, in an order that the library never writes: it sorts each dtype by name."""
    saved = load(file)
    tensors = [(name, tensor.dtype, tensor.shape) for name, tensor in saved.items() if tensor.record.nbytes]
    ours = header(tensors, {"format": "pt"} | {key: text for key, text in saved.metadata.items() if key == OUR_KEY})
    return any(a[1] == b[1] and a[0] > b[0] for a, b in itertools.pairwise(tensors)) and file.head(len(ours)) == ours


@functools.lru_cache(maxsize=4096, typed=True)
def _described(code: str, *shape: int) -> tuple[str, tuple[int, ...], int] | None:
    """Return the dtype, shape and bytes that torch would give a header's entry, if it has such a tensor."""
    dtype = DTYPE_OF_CODE.get(code)
    if dtype is None or math.prod(shape[-1:]) % (packed := DTYPES[dtype].packed):
        return None
    if packed > 1:  # the header counts values, and torch counts bytes
        shape = (*shape[:-1], shape[-1] // packed)
    return dtype, shape, math.prod(map(int, shape)) * itemsize(dtype)


def header(
    tensors: Sequence[tuple[str, str, tuple[int, ...]]], metadata: Mapping[str, str], alignment: int = 8
) -> bytes:
    """The bytes that come before these (name, dtype, shape) tensors, which follow in the order given."""
    entries: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name, dtype, shape in tensors:
        code, packed = DTYPES[dtype].safetensors, DTYPES[dtype].packed
        if code is None or name == METADATA or (packed > 1 and not shape):
            raise UnsupportedError(f"safetensors cannot hold {name!r} ({dtype}). Read it with tensor() instead.")
        start, end = end, end + math.prod(shape) * itemsize(dtype)
        values = [*shape[:-1], *(size * packed for size in shape[-1:])]
        entries[name] = {"dtype": code, "shape": values, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH.size + len(text)) % alignment)
    return LENGTH.pack(len(text)) + text
