"""Reading paddle.save files without loading their arrays, which come back as `StoredTensor`s.

The file is one plain pickle with the data inside. Its opcodes are copied, with each run of data swapped for a
reference to where it lies, and that small pickle is loaded in the usual, restricted way.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ckptlab.errors import UnsupportedError, damaged
from ckptlab.storage.containers.paddle_records import JoinedRecord, TextRecord
from ckptlab.storage.containers.paddle_sniffing import PROTOCOLS
from ckptlab.storage.containers.unpickling import Globals, fields, parsing, stand_in_class, unpickle
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File, Handle
from ckptlab.storage.probes import values
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor, dense_strides

NAME_TABLE, SLICE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
MAX_TEXT_BYTES = 2**12  # longer text of protocol 2 is taken for an array's data
MAX_OUTLINE_BYTES = 2**30
ARGUMENTS = {op.code.encode("latin1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
BYTES_OPCODES = (pickle.SHORT_BINBYTES, pickle.BINBYTES, pickle.BINBYTES8)


def internal_name(tensor: StoredTensor) -> str | None:
    """Paddle's own name for it, such as `linear_0.w_0`, if the file says."""
    return tensor.attributes.get("name")


def load(file: File) -> Any:
    with file.open() as handle, parsing(file, "a whole paddle.save file"):
        if handle.read(0, 2) not in PROTOCOLS:
            raise ValueError("it is not a pickle of protocol 2, 3 or 4")
        loader = _Loader(handle)
        saved = unpickle(io.BytesIO(_outline(handle)), file, loader.allowed(), loader.fetch)
        if isinstance(saved, dict):
            _join_slices(file, saved)
            for key, name in saved.pop(NAME_TABLE, {}).items():
                _named((name, saved.get(key)))
        return saved


def _outline(handle: Handle) -> bytearray:
    """The pickle without its frames, and with a persistent id for each run of bytes."""
    stream, outline, has_bytes = handle.stream(), bytearray(), handle.read(0, 2) != PROTOCOLS[0]

    def take(count: int) -> bytes:
        handle.require(stream.tell(), count)
        if len(outline) + count > MAX_OUTLINE_BYTES:
            raise UnsupportedError(f"{handle.file} has over 1 GiB that is not arrays. Save its data as tensors.")
        return stream.read(count)

    while True:
        opcode = take(1)
        if (size := ARGUMENTS.get(opcode)) is None or opcode in (pickle.PERSID, pickle.BINPERSID, pickle.PUT):
            raise ValueError(f"opcode {opcode!r} at byte {stream.tell() - 1:,}")
        if size == pickletools.UP_TO_NEWLINE:
            lines = 2 if opcode in (pickle.GLOBAL, pickle.INST) else 1
            outline += opcode + b"".join(stream.readline(MAX_TEXT_BYTES) for _ in range(lines))
            continue
        argument = take(LENGTH_WIDTHS.get(size, size))
        number = int.from_bytes(argument, "little")
        if opcode in BYTES_OPCODES or (opcode == pickle.BINUNICODE and not has_bytes):
            handle.require(stream.tell(), number)
            outline += pickle.PERSID + b"%d %d %d\n" % (stream.tell(), number, not has_bytes)
            stream.seek(number, io.SEEK_CUR)
        elif opcode != pickle.FRAME:
            outline += opcode + argument + (take(number) if size in LENGTH_WIDTHS else b"")
        if opcode == pickle.STOP:
            return outline


class Bytes:
    """A run of bytes that was left in the file."""

    __slots__ = ("file", "is_text", "length", "start")

    def __init__(self, file: File, start: int, length: int, is_text: bool) -> None:
        self.file, self.start, self.length, self.is_text = file, start, length, is_text

    def __setstate__(self, state: Any) -> None:
        raise TypeError("bytes take no state")

    def record(self, nbytes: int) -> Record:
        if not nbytes <= self.length <= nbytes * (2 if self.is_text else 1):
            raise ValueError(f"an array of {nbytes:,} bytes has {self.length:,} bytes of data")
        if self.is_text:
            return TextRecord(self.file, self.start, nbytes, self.length)
        return Record(self.file, self.start, nbytes)


class _Array(StoredTensor):
    """numpy pickles an empty array, and then its state."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        _, shape, numpy_dtype, is_fortran, data = state
        file, dtype = self.record.file, _dtype(self.record.file, numpy_dtype)
        if not all(type(size) is int for size in shape):
            raise TypeError("a shape of other than whole numbers")
        nbytes = math.prod(shape) * itemsize(dtype)
        strides = dense_strides(shape[::-1])[::-1] if is_fortran else None
        super().__init__(data.record(nbytes) if nbytes else Record(file, 0, 0), dtype, shape, 0, strides)


def _dtype(file: File, numpy_dtype: Any) -> str:
    code, order = numpy_dtype.args[0], numpy_dtype.state[1]
    name = np.dtype(code).name if code[0] in "biufc" and code[1:].isdigit() else None
    if name not in DTYPES or order == ">":
        cause = f"{file} holds an array of type {order}{code}, which is not read"
        raise UnsupportedError(f"{cause}. Save little-endian numbers only.", file)
    return "bfloat16" if name == "uint16" else name  # numpy has no bfloat16, and Paddle no other use for uint16


class _Loader:
    def __init__(self, handle: Handle) -> None:
        self._handle, self._file = handle, handle.file
        self._texts: dict[int, tuple[str, Bytes]] = {}  # by id; the text is kept so that its id stays its own

    def allowed(self) -> Globals:
        numpy = {"_reconstruct": self._array, "scalar": self._scalar}
        return {
            **{(f"numpy.{core}.multiarray", name): numpy[name] for core in ("core", "_core") for name in numpy},
            ("_codecs", "encode"): self._encode,
            ("builtins", "tuple"): _named,
            ("builtins", "eval"): _static_tensor,
        }

    def fetch(self, key: str) -> Bytes | str:
        """Short text may be a name or, once encoded, a small array: so it is read, and its place is remembered."""
        start, length, is_text = map(int, key.split())
        data = Bytes(self._file, start, length, bool(is_text))
        if not is_text or length > MAX_TEXT_BYTES:
            return data
        text = self._handle.read(start, length).decode("utf-8", "surrogatepass")
        self._texts[id(text)] = text, data
        return text

    def _encode(self, text: Bytes | str, encoding: str = "latin1") -> Bytes:
        return text if isinstance(text, Bytes) else self._texts[id(text)][1]

    def _array(self, *_: Any) -> _Array:
        return _Array(Record(self._file, 0, 0), "uint8", (0,))

    def _scalar(self, numpy_dtype: Any, data: Any) -> Any:
        try:
            dtype = _dtype(self._file, numpy_dtype).replace("bfloat16", "uint16")
        except UnsupportedError:
            return stand_in_class("numpy", "generic")()
        return values(StoredTensor(data.record(itemsize(dtype)), dtype, ())).item()


def _named(contents: Iterable[Any] = ()) -> Any:
    """A tensor that is not in a flat state dict is pickled as `tuple((name, array))`."""
    match tuple(contents):
        case (str(name), StoredTensor() as tensor):
            tensor.attributes = {"name": name}
            return tensor
        case other:
            return other


def _static_tensor(*args: Any) -> Any:
    """A static graph's tensor is pickled as `eval("data", {"data": array})`. Nothing is evaluated."""
    match args:
        case ("data", {"data": StoredTensor() as tensor}):
            return tensor
        case _:
            return stand_in_class("builtins", "eval")(*args)


def _join_slices(file: File, saved: dict[Any, Any]) -> None:
    for key, cut in fields(saved.pop(SLICE_TABLE, None)).items():
        parts = [saved.pop(name) for name in cut["slices"]]
        numel = sum(part.numel for part in parts)
        if len({part.dtype for part in parts}) != 1 or numel != math.prod(map(int, cut["OriginShape"])):
            raise damaged(file, f"has slices of {key!r} that do not add up to it")
        records = tuple(part.record for part in parts)
        joined = JoinedRecord(file, records[0].start, numel * itemsize(parts[0].dtype), records)
        saved[key] = StoredTensor(joined, parts[0].dtype, cut["OriginShape"])
    # Slicing moved those keys to the end; the name table still has the model's order.
    ordered = {key: saved.pop(key) for key in list(fields(saved.get(NAME_TABLE))) if key in saved}
    saved.update(ordered)
