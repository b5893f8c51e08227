"""Knowing a small zip by its envelope, which is every byte of it but those of its one tensor.

A DCP file has a zip for each chunk, and few kinds of them. Comparing one with a zip that was parsed is far quicker than
parsing it, and any difference, such as damage, still leads to a parse.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable

from ckptlab.storage.files import File, Handle

MOST_BYTES = 2**12  # torch's have about 1,500
# What follows from the tensor's values: the CRC in a local header, a descriptor and the directory, and torch's
# serialization_id. A parse does not check these either; a deep check does.
OF_THE_VALUES = re.compile(rb"(PK\x03\x04.{10}|PK\x07\x08|PK\x01\x02.{12}).{4}|(?<=Z)[0-9]{40}", re.DOTALL)


class Envelope:
    """That of the last zip of one kind that was parsed."""

    def __init__(self, length: int, nbytes: int) -> None:
        self._length, self._nbytes = length, nbytes
        self._known: tuple[int, bytes] | None = None  # where in the zip its tensor lies, and the rest of it

    def learn(self, handle: Handle, start: int, position: int) -> None:
        """Remember the zip at `start`, whose tensor a parse has found at `position` of the file."""
        if 0 <= position - start <= self._length - self._nbytes <= MOST_BYTES:
            self._known = position - start, self._read(handle, start, position - start)

    def position_in(self, handle: Handle, start: int) -> int | None:
        """Return where the tensor of the zip at `start` lies, if that zip has this envelope."""
        if (known := self._known) is None or start + self._length > handle.file.size:
            return None
        return start + known[0] if self._read(handle, start, known[0]) == known[1] else None

    def _read(self, handle: Handle, start: int, before: int) -> bytes:
        after = handle.read(start + before + self._nbytes, self._length - before - self._nbytes)
        return OF_THE_VALUES.sub(_blanked, handle.read(start, before) + after)


def _blanked(match: re.Match[bytes]) -> bytes:
    return (match[1] or b"").ljust(len(match[0]), b"\0")


@functools.lru_cache(4096)
def envelope_of(file: File, length: int, nbytes: int, kind: Hashable) -> Envelope:
    """Return the envelope of a file's zips of `length` bytes, around `nbytes` of a `kind` of tensor."""
    return Envelope(length, nbytes)
