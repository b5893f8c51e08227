"""One file of a checkpoint, on the local disk or in a remote store. Sources are only ever opened for reading."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ckptlab.errors import CkptlabError, DamagedError, UnsupportedError, about, damaged
from ckptlab.storage.remote.faults import changed
from ckptlab.storage.remote.ranges import Ranges, around
from ckptlab.storage.remote.store import Store, at_once

MAX_TEXT_BYTES = 256 * 2**20
MAX_FIELD_BYTES = 2**30  # of what a parser asks a stream for at once, such as a zip's directory
MOST_CACHED_BYTES, MOST_FETCHED_BYTES = 2 * 2**20, 32 * 2**20  # of one read of a remote file
MOST_KEPT_OPEN = 16  # by one thread, well within the usual limit of 1,024 descriptors
OF_CONTENTS = DamagedError, UnsupportedError  # any other, while a file is open, may be about an output
AT_HAND = ContextVar[Ranges | None]("at_hand", default=None)  # fetched for the task that this thread is running


@contextlib.contextmanager
def reading_errors(path: object) -> Iterator[None]:
    """Turn the system's errors about `path` into ours."""
    try:
        yield
    except CkptlabError:
        raise
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is gone, or is a link to nothing. Restore it and open again.", path) from error
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise CkptlabError(f"{path} cannot be read ({cause}). Check its permissions and its disk.", path) from error


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when listed. Offsets read from its header hold only while it stays so."""

    store: Store | None = field(compare=False, repr=False)  # None on the local disk
    path: str = field(repr=False)  # a URL's may hold a signature
    size: int
    version: int | str | None = None  # its time in nanoseconds, or what the store has, such as an ETag
    inode: tuple[int, int] | None = None  # equal for links to the same bytes

    def __hash__(self) -> int:
        return hash(self.path)

    @classmethod
    def local(cls, path: str, stat: os.stat_result) -> File:
        return cls(None, path, stat.st_size, stat.st_mtime_ns, (stat.st_dev, stat.st_ino))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return self.store is None

    @property
    def address(self) -> str:
        return self.path if self.store is None else self.store.address(self.path)

    def __str__(self) -> str:
        return self.path if self.store is None else self.store.name(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[Handle]:
        """Open the file. A local one fails, on entering and on leaving, if it has changed since it was listed."""
        kept = _KEPT.get()
        handle = (kept and kept.handle(self)) if self.is_local else Handle(self, None)
        with contextlib.nullcontext(handle) if handle else self._opened() as handle, about(self, OF_CONTENTS):
            yield handle

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Handle]:
        with reading_errors(self.path):
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._require_as_listed(descriptor)
            yield Handle(self, descriptor)
            self._require_as_listed(descriptor)
        finally:
            os.close(descriptor)

    def _require_as_listed(self, descriptor: int) -> None:
        stat = os.fstat(descriptor)
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.version):
            raise changed(self)

    def require_unchanged(self) -> None:
        with self.open():
            if self.store and self.store.stat(self.path) != (self.size, self.version):
                raise changed(self)

    def fetch(self, start: int, buffer: memoryview) -> memoryview:
        """Fill `buffer` from a remote file, in one request."""
        assert self.store is not None
        self.store.fetch(self.path, str(self.version), start, buffer)
        return buffer

    def keep(self, start: int, stop: int) -> memoryview:
        assert self.store is not None
        self.store.cache.add(self, start, data := self.fetch(start, memoryview(bytearray(stop - start))))
        return data

    def cached(self, offset: int) -> memoryview | None:
        assert self.store is not None
        at_hand = AT_HAND.get()
        return (at_hand and at_hand.find(self, offset)) or self.store.cache.find(self, offset)

    def head(self, count: int) -> bytes:
        with self.open() as handle:
            return handle.read(0, min(count, self.size))

    def text(self) -> str:
        """Return the text, however an editor saved it: UTF-8, -16 or -32, with or without a byte-order mark."""
        if self.size > MAX_TEXT_BYTES:
            raise DamagedError(f"{self} is too large for a text file of its kind. Restore it from a copy.", self)
        data = self.head(self.size)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            return data.decode("cp1252", errors="replace")

    def json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.text())
        except (ValueError, RecursionError) as error:
            cause = f"{self} is not valid JSON ({error})"
            raise DamagedError(f"{cause}. Mend it or restore it from a copy.", self) from error
        if not isinstance(value, dict):
            raise DamagedError(f"{self} does not hold a JSON object. Restore it from a copy.", self)
        return value


class _KeptOpen:
    def __init__(self) -> None:
        self.closing, self._handles = contextlib.ExitStack(), dict[File, Handle]()

    def handle(self, file: File) -> Handle | None:
        if (handle := self._handles.get(file)) is None and len(self._handles) < MOST_KEPT_OPEN:
            handle = self._handles[file] = self.closing.enter_context(file._opened())
        return handle


_KEPT = ContextVar[_KeptOpen | None]("kept_open", default=None)


@contextlib.contextmanager
def files_kept_open() -> Iterator[None]:
    """Keep the local files that a block opens open until its end, and only then check that they have not changed.

    A task reads a file slice by slice, and on a network file system each opening is a round trip.
    """
    token = _KEPT.set(kept := _KeptOpen())
    try:
        with kept.closing:
            yield
    finally:
        _KEPT.reset(token)


def confirm_reads(files: Iterable[File]) -> None:
    """Check that the files just read have not changed, which most remote stores do not tell a reader."""
    at_once(File.require_unchanged, {file for file in files if file.store and not file.store.checks_reads})


@dataclass(frozen=True, slots=True)
class Handle:
    """An open file. It has no position, so threads may share it."""

    file: File
    descriptor: int | None  # None off the local disk
    data_starts: dict[int, int] = field(default_factory=dict, compare=False)  # of zip members, by their headers' places

    def readinto(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, or raise."""
        self.require(offset, len(buffer))
        while len(buffer):
            with reading_errors(self.file):
                count = self._read_some(offset, buffer)
            if not count:
                cause = f"{self.file} ends early, at byte {offset:,}"
                raise DamagedError(f"{cause}. Copy it again from its origin.", self.file)
            offset, buffer = offset + count, buffer[count:]

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if self.descriptor is not None:
            return os.preadv(self.descriptor, [buffer], offset)
        file, stop = self.file, offset + len(buffer)
        data = file.cached(offset)
        if data is None and len(buffer) <= MOST_CACHED_BYTES:
            start, stop = around(offset, stop, file.size)
            data = file.keep(start, stop)[offset - start :]
        if data is None:
            return len(file.fetch(offset, buffer[:MOST_FETCHED_BYTES]))
        data = data[: len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.file.size:
            raise DamagedError(
                f"{self.file} is cut short: it has {self.file.size:,} bytes, and its contents reach byte "
                f"{offset + count:,}. Copy it again from its origin, or use an earlier save.",
                self.file,
            )

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        buffer = bytearray(count)
        self.readinto(offset, memoryview(buffer))
        return bytes(buffer)

    def stream(self, start: int = 0, size: int | None = None, step: int = 2**13) -> io.BufferedReader:
        """Part of the file as a file of its own, for parsers that want one. It reads `step` bytes at a time."""
        size = self.file.size - start if size is None else size
        self.require(start, size)
        return io.BufferedReader(_Window(self, start, size), step)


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
        if count > MAX_FIELD_BYTES:
            raise damaged(self._handle.file, "has a header field of over 1 GiB")
        if count:
            self._handle.readinto(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
