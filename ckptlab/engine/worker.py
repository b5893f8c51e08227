"""The worker's side of a job. What arrives here is plain data, and only small results go back."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ckptlab.basics.limits import Limits, limits
from ckptlab.engine.devices import Choice, Device
from ckptlab.engine.sharing import NotDeliveredError
from ckptlab.errors import CkptlabError
from ckptlab.storage.fetching import fetched
from ckptlab.storage.files import File, files_kept_open
from ckptlab.storage.remote.store import at_once
from ckptlab.view.reads import ReadPlan


class Work(Protocol):
    """Picklable, and safe to run twice."""

    @property
    def nbytes(self) -> int: ...

    @property
    def reads(self) -> Iterable[ReadPlan]: ...

    @property
    def has_arithmetic(self) -> bool:
        """Whether it needs torch, even on the CPU."""

    def run(self, device: Device) -> Any: ...


class Deferred(Protocol):
    """Stands for work that would take the client too long to make, and to send."""

    @property
    def nbytes(self) -> int: ...

    def made(self) -> Work: ...


def made(task: Work | Deferred) -> Work:
    return task.made() if hasattr(task, "made") else task


def files_read(task: Work) -> set[File]:
    return {copy.record.file for read in task.reads for copy in read.copies}


def at_hand(reads: Iterable[ReadPlan]) -> AbstractContextManager[None]:
    """Fetch together what these read of remote files, and keep it for the block."""
    remote = (read for read in reads if not all(copy.record.file.is_local for copy in read.copies))
    return fetched(extent for read in remote for extent in read.extents)


class Outcome(NamedTuple):
    results: list[Any]
    choice: Choice
    read: set[File]
    error: CkptlabError | NotDeliveredError | None = None  # not raised, as Dask would log it with a traceback


class WorkerContext:
    """What the tasks of one job share within one process."""

    def __init__(self, wanted: Any, nbytes: int, limits: Limits, token: str = "") -> None:
        self.device, self._limits = Device(wanted, nbytes, limits), limits
        self._arguments = tuple(self.device.wanted), nbytes, limits, token or secrets.token_hex(8)
        self._running: set[int] = set()
        self.is_closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _context_here, self._arguments

    def run(self, tasks: Sequence[Work | Deferred]) -> Outcome:
        results, files = list[Any](), set[File]()
        self._running.add(id(results))
        try:
            with limits(self._limits):
                for task in map(made, tasks):
                    if self.is_closed:
                        break
                    files |= files_read(task)
                    with files_kept_open():
                        result = task.run(self.device)
                    results.append(result)
        except (CkptlabError, NotDeliveredError) as error:
            return Outcome(results, self.device.choice, files, error)
        finally:
            self._running.discard(id(results))
        return Outcome(results, self.device.choice, files)

    def close(self) -> bool:
        """Let no further task start, and return whether one is still running."""
        self.is_closed = True
        return bool(self._running)

    def objection(self, sources: Sequence[File], witness: Callable[[], None] | None) -> str | None:
        """Say why this worker cannot take part, if it cannot."""
        checks = {
            "has no such device": self.device.require_present,
            "cannot see the source": lambda: at_once(File.require_unchanged, sources),
            "cannot see the output": witness or (lambda: None),
        }
        for complaint, check in checks.items():
            try:
                check()
            except CkptlabError as error:
                return f"{complaint}: {error.file or ','.join(self.device.wanted)}"
        return None


@functools.lru_cache(4)
def _context_here(wanted: tuple[str, ...], nbytes: int, limits: Limits, token: str) -> WorkerContext:
    return WorkerContext(wanted, nbytes, limits, token)
