"""One file of a checkpoint, on any fsspec file system. Sources are only ever opened for reading.

The local disk has no file system object: importing fsspec would add a tenth to the time of a small merge.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckptlab.errors import CkptlabError, DamagedError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

MAX_TEXT_BYTES = 256 * 2**20


@contextlib.contextmanager
def reading_errors(path: str) -> Iterator[None]:
    """Turn the system's errors about `path` into ours."""
    try:
        yield
    except CkptlabError:
        raise
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is gone, or is a link to nothing. Restore it and open again.") from error
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise CkptlabError(f"{path} cannot be read ({cause}). Check its permissions and its disk.") from error


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when listed. Offsets read from its header hold only while it stays so."""

    fs: AbstractFileSystem | None = field(compare=False, repr=False)
    path: str
    size: int
    modified: int | None = None  # nanoseconds
    inode: tuple[int, int] | None = None  # equal for links to the same bytes

    @classmethod
    def local(cls, path: str, stat: os.stat_result) -> File:
        return cls(None, path, stat.st_size, stat.st_mtime_ns, (stat.st_dev, stat.st_ino))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return self.fs is None

    def __str__(self) -> str:
        return self.path if self.fs is None else self.fs.unstrip_protocol(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[Handle]:
        """Fails, on entering and on leaving, if the file has changed since it was listed."""
        if not self.is_local:
            yield Handle(self, None)
            return
        with reading_errors(self.path):
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._require_unchanged(descriptor)
            yield Handle(self, descriptor)
            self._require_unchanged(descriptor)
        finally:
            os.close(descriptor)

    def _require_unchanged(self, descriptor: int) -> None:
        stat = os.fstat(descriptor)
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.modified):
            raise CkptlabError(
                f"{self} has changed since the checkpoint was opened. Wait for the save to end, then open it again."
            )

    def head(self, count: int) -> bytes:
        with self.open() as handle:
            return handle.read(0, min(count, self.size))

    def text(self) -> str:
        """The text, however an editor saved it: UTF-8, -16 or -32, with or without a byte-order mark."""
        if self.size > MAX_TEXT_BYTES:
            raise DamagedError(f"{self} is too large for a text file of its kind. Restore it from a copy.")
        data = self.head(self.size)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            return data.decode("cp1252", errors="replace")

    def json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.text())
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"{self} is not valid JSON ({error}). Mend it or restore it from a copy.") from error
        if not isinstance(value, dict):
            raise DamagedError(f"{self} does not hold a JSON object. Restore it from a copy.")
        return value


@dataclass(frozen=True, slots=True)
class Handle:
    """An open file. It has no position, so threads may share it."""

    file: File
    descriptor: int | None  # None off the local disk

    def readinto(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, or raise."""
        self.require(offset, len(buffer))
        while len(buffer):
            with reading_errors(str(self.file)):
                count = self._read_some(offset, buffer)
            if not count:
                raise DamagedError(f"{self.file} ends early, at byte {offset:,}. Copy it again from its origin.")
            offset, buffer = offset + count, buffer[count:]

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if self.descriptor is not None:
            return os.preadv(self.descriptor, [buffer], offset)
        assert self.file.fs is not None
        data = self.file.fs.cat_file(self.file.path, offset, offset + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.file.size:
            raise DamagedError(
                f"{self.file} is cut short: it has {self.file.size:,} bytes, and its contents reach byte "
                f"{offset + count:,}. Copy it again from its origin, or use an earlier save."
            )

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        buffer = bytearray(count)
        self.readinto(offset, memoryview(buffer))
        return bytes(buffer)

    def stream(self, start: int = 0, size: int | None = None) -> io.BufferedReader:
        """Part of the file as a file of its own, for parsers that want one."""
        size = self.file.size - start if size is None else size
        self.require(start, size)
        return io.BufferedReader(_Window(self, start, size))


class _Window(io.RawIOBase):
    def __init__(self, handle: Handle, start: int, size: int) -> None:
        self._handle, self._start, self._size, self._position = handle, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._handle.readinto(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
