"""Writing a range of a file on a disk."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from ckptlab.errors import CkptlabError
from ckptlab.storage.sinks import kernel
from ckptlab.storage.sinks.base import Range


@contextlib.contextmanager
def writing_errors(out: object) -> Iterator[None]:
    try:
        yield
    except CkptlabError:
        raise
    except OSError as error:
        advice = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check its permissions"
        raise CkptlabError(f"{out} cannot be written ({error.strerror}). {advice}, or write elsewhere.", out) from error


class LocalFile(NamedTuple):
    path: str
    out: str
    machine: str  # of the job itself
    syncs: bool

    @contextlib.contextmanager
    def open(self, number: int, offset: int, count: int) -> Iterator[Range]:
        """Open a range. Its receipt names the machine that holds the bytes until they are synced."""
        here = kernel.boot_id()
        with writing_errors(self.out):
            descriptor = os.open(self.path, os.O_WRONLY)
            try:
                yield (opened := _Streamed(descriptor, offset))
                if self.syncs and here != self.machine:  # the job's own sync reaches no other machine's memory
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
        opened.receipt = here


class _Streamed(Range):
    """Writes to one file take turns on its lock. With a buffer between, one thread reads while another writes."""

    def __init__(self, descriptor: int, offset: int) -> None:
        self._descriptor, self._position = descriptor, offset

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(rest):
            count = os.pwrite(self._descriptor, rest, self._position)
            self._position, rest = self._position + count, rest[count:]
