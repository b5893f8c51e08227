"""The registered formats, and running the reader of one."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from dataclasses import replace

from ckptlab.basics.collector import collector_paused
from ckptlab.basics.plugins import registered
from ckptlab.core.index import CheckpointIndex, FaultsError, Pointer
from ckptlab.errors import CkptlabError, DamagedError, ReaderError, StoreError, about
from ckptlab.formats.common.index_builder import Format, IndexBuilder
from ckptlab.storage.folders import Folder

Reader = Callable[[IndexBuilder], CheckpointIndex]


@functools.cache
def formats() -> list[Format]:
    """List the formats in the order in which they are offered a folder."""
    return sorted(registered("ckptlab.formats", Format), key=lambda format: format.order)


@functools.cache
def pointers() -> tuple[str, ...]:
    """List the names of the files, such as `latest`, in which a run names its newest step."""
    return tuple(dict.fromkeys(name for format in formats() for name in format.pointers))


def claimant(folder: Folder) -> Format | None:
    """Return the format that reads `folder`, which is the first that claims it."""
    return next((format for format in formats() if format.claims(folder)), None)


def is_rank_file(name: str) -> bool:
    """Say whether a file is named like one of those that make up a save."""
    return any(format.member and format.member.fullmatch(name) for format in formats())


def run_reader(reader: Reader, builder: IndexBuilder, pointer: Pointer | None = None) -> CheckpointIndex:
    """Run `reader`. If it fails, blame the files only where there is evidence against them."""
    try:
        with about(builder), collector_paused():
            return replace(reader(builder), pointer=pointer)
    except CkptlabError as error:
        if isinstance(error, StoreError) or not (builder.faults or isinstance(error, DamagedError)):
            raise
        file = builder.listed(error.file)
        if not (builder.faults or file):
            builder.note_altered_pickles()
        if not builder.faults:  # an earlier fault is the likelier cause
            rank = builder.rank_of(file) if file else None
            builder.fault("damaged-file" if file else "unreadable", str(error), file, rank)
        raise FaultsError(builder.faults, pointer) from error
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # A pickle can hold anything where a reader expects a dict or a number, and that looks just like a bug.
        if not builder.faults:
            builder.note_altered_pickles()
        if builder.faults:
            raise FaultsError(builder.faults, pointer) from error
        line = traceback.extract_tb(error.__traceback__)[-1]
        raise ReaderError(
            f"The reader {reader.__module__} failed on {builder}, at {line.filename}:{line.lineno} "
            f"({type(error).__name__}: {str(error)[:200]}). Either it has a bug, or the files are not as their "
            "framework writes them. Keep them, and if the framework loads them, send this to the reader's authors.",
            builder,
        ) from error
