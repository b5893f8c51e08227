"""Making a pickle safe for the C unpickler, which trusts the lengths, memo slots and tuples that a file asks for.

A regular expression passes over the runs of opcodes that can do no harm. Each of the others is looked at alone.
"""

from __future__ import annotations

import functools
import io
import pickle
import pickletools
import re
from typing import IO, NamedTuple

from ckptlab.storage.files import MAX_FIELD_BYTES

READ_STEP = 2**16
FREE_SLOTS = 2**16  # of the memo; a later slot needs as many bytes of pickle before it
SLOT_BOUNDS = (FREE_SLOTS, 2**18, 2**20, 2**22, 2**24)  # a pattern is compiled for each that a pickle reaches
NESTING = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.FROZENSET
PERSISTENT = pickle.PERSID + pickle.BINPERSID
# These fetch an object from the process's registries, or from the caller.
REFUSED = pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.NEXT_BUFFER + pickle.READONLY_BUFFER
OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes if ord(opcode.code) not in REFUSED}
LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


class Screened(NamedTuple):
    """A pickle that hands each tuple or frozenset that may hold others to `persistent_load`, to be measured."""

    stream: IO[bytes]
    is_nest: list[bool]  # for each call of `persistent_load`, whether it is such a one; a pickle has no branches


def screen(stream: IO[bytes]) -> Screened:
    """Read the next pickle of `stream`, and leave the stream at its end."""
    source, out, is_nest = _Source(stream), io.BytesIO(), list[bool]()
    data, harmless, end, code = source.data, _harmless(FREE_SLOTS).match, 0, None
    while code != pickle.STOP[0]:
        start, at = end, harmless(data, end).end()  # type: ignore[union-attr]
        end = source.end_of_opcode(at)
        code = data[at]
        # Frames are only a hint, and the C unpickler loses its place where one ends within an opcode.
        out.write(data[start : at if code == pickle.FRAME[0] else end])
        if code in NESTING:
            out.write(pickle.BINPERSID)
            is_nest.append(True)
        elif code in PERSISTENT:
            is_nest.append(False)
        elif code in pickle.PUT + pickle.LONG_BINPUT:
            slot = int(data[at + 1 : end]) if code == pickle.PUT[0] else int.from_bytes(data[at + 1 : end], "little")
            if slot > max(at, FREE_SLOTS):
                raise pickle.UnpicklingError("it asks for more memo slots than it has objects")
            harmless = _harmless(max(slots for slots in SLOT_BOUNDS if slots <= max(at, FREE_SLOTS))).match
    stream.seek(end - len(data), io.SEEK_CUR)
    out.seek(0)
    return Screened(io.BufferedReader(out, READ_STEP), is_nest)


class _Source:
    """The bytes of a stream, as far as they have been needed."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.data = stream, bytearray()

    def end_of_opcode(self, at: int) -> int:
        end = self._take(at, 1)
        opcode = OPCODES.get(self.data[at])
        if opcode is None:
            raise pickle.UnpicklingError(f"byte {at:,} is no opcode that is read")
        if opcode.arg is None:
            return end
        if opcode.arg is pickletools.stringnl_noescape_pair:
            return self._take_line(self._take_line(end))
        if opcode.arg.n == pickletools.UP_TO_NEWLINE:
            return self._take_line(end)
        if opcode.arg.n >= 0:
            return self._take(end, opcode.arg.n)
        start = self._take(end, LENGTH_BYTES[opcode.arg.n])
        return self._take(start, int.from_bytes(self.data[end:start], "little"))

    def _take(self, start: int, count: int) -> int:
        if count > MAX_FIELD_BYTES:
            raise pickle.UnpicklingError("it has a value of over 1 GiB")
        while len(self.data) < start + count:
            if not (more := self._stream.read(READ_STEP)):
                raise EOFError("the pickle ends early")
            self.data += more
        return start + count

    def _take_line(self, start: int) -> int:
        searched = start
        while (newline := self.data.find(b"\n", searched)) < 0:
            searched = len(self.data)
            self._take(start, searched - start + 1)
        return newline + 1


@functools.cache
def _harmless(slots: int) -> re.Pattern[bytes]:
    """Match a run of whole opcodes that have short values, stay below `slots`, and make only tuples of integers."""

    def counted(most: int, between: bytes = b"") -> bytes:
        """Match a byte that gives a length, and then that many bytes. Each length is a branch to compile."""
        return b"(?:%s)" % b"|".join(rb"\x%02x%s.{%d}" % (length, between, length) for length in range(most))

    watched = NESTING + PERSISTENT + pickle.STOP + pickle.MARK
    bare = bytes(code for code, opcode in OPCODES.items() if opcode.arg is None and code not in watched)
    integers = rb"K.", rb"M..", rb"J...."  # BININT1, BININT2 and BININT
    long_put = rb"r..[\0-\x%02x]\0" % (slots // 2**16 - 1)  # LONG_BINPUT
    integer, put = b"(?:%s)" % b"|".join(integers), rb"(?:\x94|q.|%s)" % long_put
    wrapped = rb"(?:%s\x85|)" % put  # as the only argument of a call, such as torch.Size's
    after_integer = rb"(?:(?:\x85|%s(?:\x86|%s\x87))%s|)" % (integer, integer, wrapped)  # TUPLE1, TUPLE2 or TUPLE3
    branches = [
        rb"[%s]" % re.escape(bare),
        rb"j....",  # LONG_BINGET
        rb"h.",  # BINGET
        *(first + after_integer for first in integers),
        rb"\((?:%s{1,32}t%s|)" % (integer, wrapped),  # MARK, and perhaps integers up to TUPLE
        rb"q.",  # BINPUT
        long_put,
        rb"\x8a" + counted(9),  # LONG1
        rb"\x8c" + counted(128),  # SHORT_BINUNICODE
        rb"X" + counted(16 if slots == FREE_SLOTS else 128, rb"\0\0\0"),  # BINUNICODE; a large pickle repays more
        rb"G.{8}",  # BINFLOAT
    ]
    # A possessive repeat would be quicker, but before Python 3.11.5 it can end within a branch.
    return re.compile(rb"(?:(?:%s)[%s]*)*" % (b"|".join(branches), re.escape(bare)), re.DOTALL)
