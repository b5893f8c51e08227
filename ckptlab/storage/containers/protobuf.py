"""Protocol buffers' wire format, without a schema. A malformed message raises ValueError or IndexError."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

VARINT, DELIMITED = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}  # bytes, by wire type


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """A signed 64-bit number, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, position
    raise ValueError("a number of more than ten bytes")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        if key & 7 == VARINT:
            value, position = _varint(data, position)
            yield key >> 3, value
            continue
        length, position = _varint(data, position) if key & 7 == DELIMITED else (FIXED_WIDTHS.get(key & 7), position)
        if length is None or not 0 <= length <= len(data) - position:
            raise ValueError(f"field {key >> 3} is of no known type, or runs past the end")
        yield key >> 3, data[position : position + length]
        position += length


class Message:
    """Fields by number. A field that is absent has its type's default; repeated numbers may be packed or not."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._values: dict[int, list[Any]] = {}
        for number, value in _fields(memoryview(data)):
            self._values.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._values

    def integers(self, number: int) -> list[int]:
        found = []
        for value in self._values.get(number, ()):
            if isinstance(value, int):
                found.append(value)
                continue
            position = 0
            while position < len(value):
                item, position = _varint(value, position)
                found.append(item)
        return found

    def reals(self, number: int, code: str = "f") -> list[float]:
        """`code` is struct's: "f" or "d"."""
        return [item for value in self._values.get(number, ()) for (item,) in struct.iter_unpack(f"<{code}", value)]

    def texts(self, number: int) -> list[str]:
        return [str(value, "utf-8", "replace") for value in self._values.get(number, ())]

    def messages(self, number: int) -> list[Message]:
        return [Message(value) for value in self._values.get(number, ())]

    def integer(self, number: int, default: int = 0) -> int:
        return (self.integers(number) or [default])[-1]

    def real(self, number: int, code: str = "f") -> float:
        return (self.reals(number, code) or [0.0])[-1]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def message(self, number: int) -> Message:
        return (self.messages(number) or [Message(b"")])[-1]
