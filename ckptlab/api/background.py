"""A job that runs while the notebook goes on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Generic, TypeVar

from ckptlab.basics.display import Described, Description
from ckptlab.basics.progress import Progress
from ckptlab.basics.units import format_bytes
from ckptlab.engine.executors import POLL_SECONDS, aside
from ckptlab.errors import CancelledError, CkptlabError

R = TypeVar("R")


def background(job: Callable[..., R], /, *args: Any, progress: Progress | None = None, **options: Any) -> Job[R]:
    """Start `job(*args, **options)` on a thread, and return at once: `background(ck.merge, "out", dtype="bf16")`.

    `job` is `Checkpoint.merge`, `Plan.write`, `average` or `combine`. `progress` is called on the job's thread.
    """
    if not callable(job):
        raise CkptlabError(f"{job!r} is not a job to start. Give the method itself: background(ck.merge, out).")
    cancel = options.pop("cancel", None) or threading.Event()
    return Job(lambda report: job(*args, progress=report, cancel=cancel, **options), cancel, progress)


class Job(Described, Generic[R]):
    """A job in the background. Made by `ckptlab.background`."""

    def __init__(self, run: Callable[[Progress], R], cancel: threading.Event, progress: Progress | None) -> None:
        self.bytes_done = 0
        self.bytes: int | None = None  # in all, once the output is laid out
        self.rate: float | None = None  # bytes a second
        self._cancel, self._progress = cancel, progress
        self._first: tuple[float, int] | None = None  # a resumed job does not start from 0
        self._future = aside(lambda: run(self._report))

    def _report(self, done: int, total: int) -> None:
        now = time.monotonic()
        started, before = self._first = self._first or (now, done)
        self.bytes_done, self.bytes = done, total
        if done > before and now > started:
            self.rate = (done - before) / (now - started)
        if callable(self._progress):
            self._progress(done, total)

    @property
    def seconds_left(self) -> float | None:
        return (self.bytes - self.bytes_done) / self.rate if self.bytes and self.rate else None

    @property
    def status(self) -> str:
        """One of "running", "finished", "cancelled" and "failed"."""
        if not self._future.done():
            return "running"
        error = self._future.exception()
        return "finished" if error is None else "cancelled" if isinstance(error, CancelledError) else "failed"

    def cancel(self) -> None:
        """Ask it to stop and clean up. One that has already finished keeps its output."""
        self._cancel.set()

    def result(self) -> R:
        """Wait for the end; then return the job's result, or raise its error. Ctrl-C cancels the job."""
        try:
            while not wait([self._future], POLL_SECONDS).done:
                pass
        except KeyboardInterrupt:
            self.cancel()
            wait([self._future])
            raise
        return self._future.result()

    def on_end(self, callback: Callable[[Job[R]], object]) -> None:
        """Call `callback(job)` when it ends, however it ends; at once if it has."""
        self._future.add_done_callback(lambda _: callback(self))

    def _description(self) -> Description:
        status, facts = self.status, {}
        if self.bytes is not None:
            facts["Done"] = f"{format_bytes(self.bytes_done)} of {format_bytes(self.bytes)}"
        if status == "running" and self.rate:
            facts |= {"Rate": f"{format_bytes(int(self.rate))}/s", "Left": f"{self.seconds_left or 0:,.0f} s"}
        return f"Job, {status}", facts, [] if status == "running" else [str(self._future.exception() or self.result())]
