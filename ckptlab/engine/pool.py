"""Running tasks on threads. Writing and scanning both go through here."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from ckptlab.errors import CancelledError
from ckptlab.progress import Progress
from ckptlab.storage.sink import LocalSink

MAX_WORKERS = 8
POLL_SECONDS = 0.1
TASKS_AHEAD = 4  # for each worker: one slow task does not idle the others

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class JobOptions:
    device: Any = "auto"
    progress: bool | Progress = True
    cancel: threading.Event | None = None

    def stop_if_cancelled(self, what: str, sink: LocalSink | None = None) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError(f"{what} was cancelled." + (f" Nothing was written to {sink.out}." if sink else ""))


def workers() -> int:
    return min(MAX_WORKERS, max(2, os.cpu_count() or 1))


def run_tasks(pending: Iterator[T], run: Callable[[T], R]) -> Generator[list[tuple[T, R]], None, None]:
    """Yields the tasks that have finished, in order, with their results; ten times a second at least.

    Once it is closed no task runs, so the output may go.
    """
    pool, running = ThreadPoolExecutor(workers(), "ckptlab"), deque[tuple[T, Future[R]]]()
    try:
        yield []
        while True:
            running.extend(
                (task, pool.submit(run, task)) for task in islice(pending, TASKS_AHEAD * workers() - len(running))
            )
            if not running:
                return
            task, future = running[0]
            yield [(task, running.popleft()[1].result())] if wait([future], POLL_SECONDS).done else []
    finally:
        pool.shutdown(cancel_futures=True)


def aside(work: Callable[[], R]) -> Future[R]:
    """Start a call on a thread of its own, which nobody has to wait for."""
    future = Future[R]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ckptlab-aside", daemon=True).start()
    return future
