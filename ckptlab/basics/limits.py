"""Bounds on a job's memory and on what a file may ask for. Those in `Limits` can be set for a block of code."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from ckptlab.basics.options import SIZE, Option, checked

MAX_AXES = 32
MAX_ELEMENTS = 2**42  # of one tensor; so the bytes of a million tensors still add up in int64
MAX_RUNS = 50_000_000  # rows of a table, in which the even partitions of a tensor count as one
VARIABLE = "CKPTLAB_LIMITS"


class Limits(NamedTuple):
    task_bytes: int = 16 * 2**20  # read or written, whichever is more
    slice_bytes: int = 2**20  # where several passes go over the same bytes
    output_slice_bytes: int = 2 * 2**20  # where one or two do, so that Python's cost for each slice counts for more
    scratch_bytes: int = 4 * 2**20  # the most that a strided read holds beside its output
    gpu_from_bytes: int = 2 * 2**30  # the CPU ends a smaller job in about the time that CUDA takes to start
    gpu_slice_bytes: int = 16 * 2**20
    least_gpu_slice_bytes: int = 2**18
    pickle_bytes: int = 2**28
    pickle_entries: int = 1_000_000  # a pickle's shared references can describe a tree far larger than the file

    def changed(self, given: Mapping[str, object], where: str) -> Limits:
        return Limits(**checked((Option(name, SIZE, "", now) for name, now in self._asdict().items()), given, where))


_set = ContextVar[Limits | None]("limits", default=None)


def current_limits() -> Limits:
    return _set.get() or _parsed(os.environ.get(VARIABLE, ""))


@functools.cache
def _parsed(text: str) -> Limits:
    pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
    return Limits().changed({name.strip(): value for name, _, value in pairs}, VARIABLE)


@contextlib.contextmanager
def limits(base: Limits | None = None, /, **changes: int | str) -> Iterator[Limits]:
    """Change limits for a `with` block, and for the jobs that start in it: `with limits(task_bytes="4MiB"):`."""
    base = base or current_limits()
    token = _set.set(changed := base.changed(changes, "ckptlab.limits") if changes else base)
    try:
        yield changed
    finally:
        _set.reset(token)
