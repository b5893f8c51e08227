"""Records: runs of bytes that hold tensor data. One may learn its place only when read, or need decoding."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptlab.errors import damaged
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.files import File, Handle

ZIP_MAGIC = b"PK\x03\x04"
ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
INFLATE_STEP = 2**20


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Record:
    """`nbytes` plain bytes at `start`. Subclasses say what else `start` points at."""

    file: File
    start: int
    nbytes: int  # once decoded

    def __hash__(self) -> int:
        return hash((self.file.path, self.start))

    @property
    def disk_bytes(self) -> int:
        return self.nbytes

    def locate(self, handle: Handle) -> int | None:
        """Return where in the file the bytes lie, or None if they must be decoded."""
        return self.start

    def readinto(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer))
        start = self.locate(handle)
        if start is None:
            self.decode(handle, offset, buffer)
        else:
            handle.readinto(start + offset, buffer)

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        raise TypeError(f"{type(self).__name__} is never encoded")

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or offset + count > self.nbytes:
            raise damaged(self.file, "holds less of a tensor than the checkpoint says")


@dataclass(slots=True, unsafe_hash=True)
class ZipRecord(Record):
    """A member of a zip. `start` is its local header, whose length the central directory does not give."""

    crc: int = 0  # 0: not recorded
    deflated_bytes: int | None = None

    @property
    def disk_bytes(self) -> int:
        return self.nbytes if self.deflated_bytes is None else self.deflated_bytes

    def locate(self, handle: Handle) -> int | None:
        return self._data_start(handle) if self.deflated_bytes is None else None

    def _data_start(self, handle: Handle) -> int:
        if known := handle.data_starts.get(self.start):
            return known
        magic, name, extra = ZIP_LOCAL_HEADER.unpack(handle.read(self.start, ZIP_LOCAL_HEADER.size))
        if magic != ZIP_MAGIC:
            raise damaged(self.file, f"has no zip record at byte {self.start:,}")
        return handle.data_starts.setdefault(self.start, self.start + ZIP_LOCAL_HEADER.size + name + extra)

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        for data in self._inflate(handle):
            wanted = data[offset : offset + len(buffer)]
            buffer[: len(wanted)] = wanted
            offset, buffer = max(0, offset - len(data)), buffer[len(wanted) :]
            if not len(buffer):
                return
        if len(buffer):
            raise damaged(self.file, "has a compressed record that ends early")

    def _inflate(self, handle: Handle) -> Iterator[bytes]:
        stream, inflater = handle.stream(self._data_start(handle), self.disk_bytes), zlib.decompressobj(-15)
        while not inflater.eof:
            pending = inflater.unconsumed_tail or stream.read(INFLATE_STEP)
            try:
                data = inflater.decompress(pending, INFLATE_STEP)
            except zlib.error as error:
                raise damaged(self.file, f"cannot be decompressed ({error})") from error
            if not (data or pending):
                return
            yield data


@dataclass(slots=True, unsafe_hash=True)
class NegatedRecord(Record):
    """A view that torch saved with its `neg` or `conj` flag, to be applied on reading."""

    base: Record
    dtype: str
    negate: bool
    conjugate: bool

    @property
    def disk_bytes(self) -> int:
        return self.base.disk_bytes

    def locate(self, handle: Handle) -> None:
        return None

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        self.base.readinto(handle, offset, buffer)
        size = itemsize(self.dtype)
        if "int" in self.dtype:
            integers = np.frombuffer(buffer, self.dtype)
            np.negative(integers, out=integers)
            return
        elements = np.frombuffer(buffer, np.uint8).reshape(-1, size)  # little-endian: the sign is in the last byte
        if self.dtype.startswith("complex") and self.negate:
            elements[:, size // 2 - 1] ^= 0x80
        if self.negate != self.conjugate:
            elements[:, -1] ^= 0x80
