"""Limits, far above real use, that more than one floor holds files to. docs/untrusted-files.md lists them all."""

MAX_AXES = 32
MAX_ELEMENTS = 2**42  # of one tensor; so the bytes of a million tensors still add up in int64
MAX_PIECES = 50_000_000  # working with a table takes about 100 bytes for each
