"""Telling Paddle's files by their first bytes."""

from __future__ import annotations

import re

from ckptlab.storage.files import File

HEAD_BYTES = 64
PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04")
SNIFF_BYTES = 2**16  # settings may come before the first array
VARIABLE = re.compile(rb"\x00{16}[\x02-\xff]\x00{3}\x08")  # there is no magic, but a description is short
FIRST_BLOCK = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10")  # its length, idx 0, then its parent
JSON_START = re.compile(rb'\s*\{\s*"base_code"')


def is_pickle(file: File) -> bool:
    return file.head(2) in PROTOCOLS


def is_paddle_save(file: File) -> bool:
    """Whether it is a pickle with arrays in it."""
    return is_pickle(file) and b"_reconstruct" in file.head(SNIFF_BYTES)


def is_variables(file: File) -> bool:
    return bool(VARIABLE.match(file.head(HEAD_BYTES)))


def is_program(file: File) -> bool:
    return bool(FIRST_BLOCK.match(head := file.head(HEAD_BYTES)) or JSON_START.match(head))
