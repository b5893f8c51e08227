"""Bytes of remote files that are at hand, and which ranges to ask for. A request costs as much as a megabyte."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Iterable

CACHE_BYTES = 32 * 2**20
END_BYTES = 2**16  # headers lie at the ends of a file
BEHIND_BYTES, AHEAD_BYTES = 2**12, 2**15  # parsers read a little, and then what lies beside it
NEAR_BYTES = 2**18  # a smaller gap is read, not skipped
Span = tuple[int, int]


class Ranges:
    """Past `limit` bytes, the oldest are forgotten."""

    def __init__(self, limit: float = CACHE_BYTES) -> None:
        self._held: dict[Hashable, dict[int, memoryview]] = {}
        self._ages: deque[tuple[Hashable, int, int]] = deque()
        self._room, self._lock = limit, threading.Lock()

    def add(self, file: Hashable, start: int, data: memoryview) -> None:
        with self._lock:
            self._held.setdefault(file, {})[start] = data
            self._ages.append((file, start, len(data)))
            self._room -= len(data)
            while self._room < 0:
                old, at, size = self._ages.popleft()
                self._held.get(old, {}).pop(at, None)
                self._room += size

    def find(self, file: Hashable, offset: int) -> memoryview | None:
        """Return the bytes held from `offset` on, however many there are."""
        with self._lock:
            held = reversed(self._held.get(file, {}).items())
            return next((data[offset - start :] for start, data in held if start <= offset < start + len(data)), None)


def around(start: int, stop: int, size: int) -> Span:
    """Return the range to fetch for a parser's read of a file of `size` bytes."""
    if size <= 2 * END_BYTES:
        return 0, size
    if start >= size - END_BYTES:
        return size - END_BYTES, size
    return max(0, start - BEHIND_BYTES), min(size, max(stop + AHEAD_BYTES, END_BYTES))


def joined(spans: Iterable[Span]) -> list[Span]:
    """Sort the ranges, and join those that are near."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start - result[-1][1] <= NEAR_BYTES:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result
