"""The two ways in which an old pickle protocol keeps an array's bytes from lying plainly in the file."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from ckptlab.errors import DamagedError, damaged
from ckptlab.storage.files import Handle
from ckptlab.storage.records import Record

DECODE_STEP = 2**20


@dataclass(slots=True, unsafe_hash=True)
class TextRecord(Record):
    """Protocol 2 has no bytes: each is a latin-1 character, which takes one or two bytes of UTF-8."""

    encoded_bytes: int

    @property
    def disk_bytes(self) -> int:
        return self.encoded_bytes

    def locate(self, handle: Handle) -> None:
        return None

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        stop, position = offset + len(buffer), 0
        for data in self._decoded(handle):
            low, high = max(offset, position), min(stop, position + len(data))
            if low < high:
                buffer[low - offset : high - offset] = data[low - position : high - position]
            position += len(data)
            if stop <= position < self.nbytes:
                return
        if position != self.nbytes:
            raise self._damaged()

    def _decoded(self, handle: Handle) -> Iterator[bytes]:
        decoder, end = codecs.getincrementaldecoder("utf-8")(), self.start + self.encoded_bytes
        for start in range(self.start, end, DECODE_STEP):
            try:
                yield decoder.decode(handle.read(start, min(DECODE_STEP, end - start))).encode("latin1")
            except UnicodeError as error:
                raise self._damaged() from error

    def _damaged(self) -> DamagedError:
        return damaged(self.file, f"has a damaged array at byte {self.start:,}")


@dataclass(slots=True, unsafe_hash=True)
class JoinedRecord(Record):
    """The slices of an array that was too big for protocols 2 and 3, end to end."""

    parts: tuple[Record, ...]

    @property
    def disk_bytes(self) -> int:
        return sum(part.disk_bytes for part in self.parts)

    def locate(self, handle: Handle) -> None:
        return None

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        for part in self.parts:
            count = min(len(buffer), part.nbytes - offset)
            if count > 0:
                part.readinto(handle, offset, buffer[:count])
                buffer = buffer[count:]
            offset = max(0, offset - part.nbytes)
