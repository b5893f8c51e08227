"""What a job needs of a sink, and what a task needs of one of its files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

from ckptlab.errors import CkptlabError, StoreError
from ckptlab.storage.folders import Folder

Receipts = Mapping[str, Sequence[str]]  # for each file, those of its ranges in order
Call = Callable[[], None]
RunCalls = Callable[[Sequence[Call]], object]
# From an output's names and the folder as it stands, to the other files there that must go. It may refuse the folder.
FindStale = Callable[[Collection[str], Folder], Sequence[str]]
WORKSPACE = ".ckptlab-partial"  # where an output is built, inside its own folder


class OutputLayout(NamedTuple):
    sizes: Mapping[str, int]  # by path within the output
    seals: Sequence[str] = ()  # the files that make the rest pass for a checkpoint, in the order to write them
    is_checked: bool = False  # whether it will be read before it is published
    links: Sequence[str] = ()  # further names for its files
    find_stale: FindStale | None = None

    @property
    def names(self) -> list[str]:
        return [*self.sizes, *self.links]


class Range(ABC):
    """A contiguous range of an output file, which a task fills from its first byte to its last."""

    is_withheld = False  # set it, and an object store is not sent the bytes
    receipt = ""  # once it is closed: what the sink needs, to use these bytes or to trust them later

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None: ...

    def patch(self, offset: int, data: bytes) -> None:
        """Change bytes at this offset of the file, as far as they lie in the range."""
        raise TypeError("a sink that can seek changes its bytes itself")


class TargetFile(Protocol):
    """One file of an output. It is small and picklable, and works from any machine that sees the output."""

    def open(self, number: int, offset: int, count: int) -> AbstractContextManager[Range]:
        """Open a range for writing. `number` counts the file's ranges from 1. The same range may be written twice."""


class Log(Protocol):
    """Where the journal is kept."""

    def read(self) -> bytes: ...

    def replace(self, data: bytes) -> None: ...

    def append(self, data: bytes) -> None: ...


class Sink(Protocol):
    """A folder of output.

    While it is `claimed`: `admit` a layout, `begin` unless it `is_begun` by a killed job, fill, `assemble`, `commit`.
    """

    out: Path | str
    journal: Log
    syncs: bool  # whether written bytes can be lost until `flush`, and should not be
    is_seekable: bool  # whether it has `put` and `link`

    def place(self, name: str) -> Path | str:
        """Return where a file of the output will be."""

    def claimed(self) -> AbstractContextManager[None]:
        """Keep other jobs from this output for a block. Whatever is not committed by the end is removed."""

    def admit(self, layout: OutputLayout) -> None:
        """Take this layout, or refuse it if it cannot take its place among the files that are there."""

    def is_begun(self) -> bool: ...

    def begin(self) -> None: ...

    def least_bytes(self, size: int) -> int:
        """Return the least size of every range but the last, in a file of `size` bytes."""
        return 0

    def target(self, name: str) -> TargetFile: ...

    def witness(self) -> Call:
        """Return a picklable call that fails on a machine that cannot write this output."""

    def link(self, name: str, to: str) -> bool:
        """Make `name` a hard link if the file system has them; otherwise an empty file, to be filled."""
        raise TypeError("only a sink that can seek has links")

    def put(self, name: str, offset: int, data: bytes) -> None:
        """Change a few bytes that have been written."""
        raise TypeError("only a sink that can seek changes its bytes")

    def outlives_its_job(self, receipt: str) -> bool:
        """Say whether the range with this receipt is still there though it was never flushed."""
        return True

    def flush(self, names: Iterable[str] | None = None) -> None:
        """Wait until these files, or all, are safe; unless the sink does not sync."""
        return

    def assemble(self, receipts: Receipts, on_workers: RunCalls) -> Folder:
        """Return the whole output, with the layout's sizes, not yet published. `on_workers` runs calls that move it."""

    def commit(self) -> None: ...


def already_exists(out: object) -> CkptlabError:
    advice = "Choose another name, or pass overwrite=True (--overwrite) to replace an earlier output."
    return CkptlabError(f"{out} already exists. {advice}", out, "overwrite")


def unlike(path: object, kind: str) -> CkptlabError:
    return CkptlabError(f"{path} is a {kind}, unlike the output. Choose another name, or move it away.", path)


def require_size(path: object, size: int | None, wanted: int) -> None:
    if size != wanted:
        cause = f"{path} has {size or 0:,} bytes, though {wanted:,} were written"
        raise StoreError(f"{cause}. Check its storage, and run the job again.", path)


def another_job(out: object) -> CkptlabError:
    return CkptlabError(f"Another job is writing {out}. Wait for it to end, or choose another name.", out)


def require_inside(out: object, names: Iterable[str]) -> None:
    for name in names:
        if ".." in PurePosixPath(name).parts or name.startswith("/"):
            raise CkptlabError(f"{name!r} would lie outside {out}. Rename that tensor, or use another format.", out)
