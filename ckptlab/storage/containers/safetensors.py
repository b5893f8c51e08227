"""The safetensors container: reading a header, and laying one out."""

from __future__ import annotations

import functools
import itertools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted

from ckptlab.basics.limits import MAX_AXES
from ckptlab.errors import DamagedError, UnsupportedError, damaged
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import Dense, StoredTensor, dense, impossible_shape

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
                raise impossible_shape(file)
            if (described := _described(entry["dtype"], *entry["shape"])) is None:
                found = f"{file} holds {name!r} as {entry['dtype']} of shape {entry['shape']}"
                raise UnsupportedError(f"{found}, which torch has no tensor for. Use safetensors itself.", file)
            shape, layout = described
            if layout is None:
                raise impossible_shape(file)
            # The shape is copied, or the bytes of a pickle that holds it would depend on what the cache had.
            tensors[name] = StoredTensor.filling(Record(file, data_start + end, layout.nbytes), (*shape,), layout)
            if entry["data_offsets"] != [end, end := end + layout.nbytes]:
                raise damaged(file, f"has a gap or an overlap at tensor {name!r}")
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
def _described(code: str, *shape: int) -> tuple[tuple[int, ...], Dense | None] | None:
    """Return the shape and layout that torch would give a header's entry, if it has such a tensor."""
    dtype = DTYPE_OF_CODE.get(code)
    if dtype is None or math.prod(shape[-1:]) % (packed := DTYPES[dtype].packed):
        return None
    if packed > 1:  # the header counts values, and torch counts bytes
        shape = (*shape[:-1], shape[-1] // packed)
    return shape, dense(dtype, *shape)


def header(
    tensors: Sequence[tuple[str, str, tuple[int, ...]]], metadata: Mapping[str, str], alignment: int = 8
) -> bytes:
    """The bytes that come before these (name, dtype, shape) tensors, which follow in the order given."""
    entries, end = [f"{quoted(METADATA)}:{json.dumps(dict(metadata), separators=(',', ':'))}"], 0
    for name, dtype, shape in tensors:
        if name == METADATA or (described := _description(dtype, *shape)) is None:
            raise UnsupportedError(f"safetensors cannot hold {name!r} ({dtype}). Read it with tensor() instead.")
        start, end = end, end + described[1]
        entries.append(f'{quoted(name)}:{{{described[0]},"data_offsets":[{start},{end}]}}')
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-(LENGTH.size + len(text)) % alignment)
    return LENGTH.pack(len(text)) + text


@functools.lru_cache(maxsize=4096)
def _description(dtype: str, *shape: int) -> tuple[str, int] | None:
    """Return the JSON members that give a tensor's dtype and shape, and its bytes, if a header can describe it."""
    code, packed = DTYPES[dtype].safetensors, DTYPES[dtype].packed
    if code is None or (packed > 1 and not shape):
        return None
    values = [*shape[:-1], *(size * packed for size in shape[-1:])]
    return json.dumps({"dtype": code, "shape": values}, separators=(",", ":"))[1:-1], math.prod(shape) * itemsize(dtype)
