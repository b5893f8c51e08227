"""Laying out an uncompressed zip whose members' bytes, and so their CRCs, come later."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptlab.storage.files import File

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
END = struct.Struct("<4s4H2IH")
LOCATOR_MAGIC = b"PK\x06\x07"
LOCAL_CRC_AT, CENTRAL_CRC_AT = 14, 16
ALIGNMENT = 64  # as torch aligns, so that it can map a record
ZIP64_FROM = 0xFFFFFFFF
VERSION, UTF8_NAMES, FIRST_DATE = 45, 0x800, 0x21
POLYNOMIAL = 0xEDB88320


class Member(NamedTuple):
    header: bytes  # stands just before the member's bytes
    crc_at: tuple[int, int]  # the places of its CRC, from the first of its bytes; they hold 0 unless it was known


def _zip64(*numbers: int) -> bytes:
    return struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers)


def lay_out(members: Sequence[tuple[str, int]], crcs: Mapping[str, int] = {}) -> tuple[list[Member], bytes]:
    """For members of these names and sizes: what goes before each, and what ends the file. Some `crcs` may be known."""
    headers, starts, entries, position = [], [], [], 0
    for text, size in members:
        name, large = text.encode(), max(size, position) >= ZIP64_FROM
        common = (
            VERSION,
            UTF8_NAMES,
            0,
            0,
            FIRST_DATE,
            crcs.get(text, 0),
            *[0xFFFFFFFF if large else size] * 2,
            len(name),
        )
        extra = _zip64(size, size) if large else b""
        padding = -(position + LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        headers.append(LOCAL.pack(b"PK\x03\x04", *common, len(extra)) + name + extra)
        extra, offset = (_zip64(size, size, position), 0xFFFFFFFF) if large else (b"", position)
        entries.append(CENTRAL.pack(b"PK\x01\x02", VERSION, *common, len(extra), 0, 0, 0, 0, offset) + name + extra)
        starts.append(position + len(headers[-1]))
        position = starts[-1] + size
    laid, entry_start = [], position
    for header, start, entry in zip(headers, starts, entries, strict=True):
        laid.append(Member(header, (LOCAL_CRC_AT - len(header), entry_start + CENTRAL_CRC_AT - start)))
        entry_start += len(entry)
    count, directory = len(members), b"".join(entries)
    ending = (
        END64.pack(b"PK\x06\x06", END64.size - 12, VERSION, VERSION, 0, 0, count, count, len(directory), position)
        + LOCATOR.pack(LOCATOR_MAGIC, 0, position + len(directory), 1)
        + END.pack(b"PK\x05\x06", 0, 0, *[min(count, 0xFFFF)] * 2, len(directory), min(position, 0xFFFFFFFF), 0)
    )
    return laid, directory + ending


def is_ours(file: File) -> bool:
    """Say whether a file starts as `lay_out` starts it. There torch writes another version, flags and date."""
    return file.head(LOCAL_CRC_AT) == lay_out([("", 0)])[0][0].header[:LOCAL_CRC_AT]


def _multiply(a: int, b: int) -> int:
    """Of two polynomials modulo CRC-32's, with x^0 in the highest bit."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1))
    return product


@functools.lru_cache(4096)
def _shift(nbytes: int) -> int:
    """x to the power of 8 x `nbytes`."""
    if nbytes < 2:
        return 1 << (31 - 8 * nbytes)
    half = _shift(nbytes // 2)
    return _multiply(_multiply(half, half), _shift(nbytes % 2))


def shifted_crc(crc: int, following_bytes: int) -> int:
    """A part's share of the CRC of a whole. The shares of all parts, in any order, XOR to that CRC."""
    return _multiply(crc, _shift(following_bytes)) if following_bytes else crc
