"""Running a job: tasks on threads, with progress and cancelling. The output is whole or absent."""

from __future__ import annotations

import html
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from ckptlab.engine import tasks
from ckptlab.engine.devices import choose_device
from ckptlab.engine.gather import require_whole
from ckptlab.engine.tasks import OutputFile, Task, Values
from ckptlab.errors import CancelledError
from ckptlab.formats.snapshot import Snapshot
from ckptlab.progress import Progress, reporting
from ckptlab.storage.sink import LocalSink
from ckptlab.units import format_bytes, plural

MAX_WORKERS = 8
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class JobOptions:
    device: str = "auto"
    progress: bool | Progress = True
    cancel: threading.Event | None = None


@dataclass(frozen=True, repr=False)
class JobResult:
    """What a job wrote."""

    path: Path
    files: tuple[Path, ...]
    bytes: int
    seconds: float
    device: str
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        written = f"{format_bytes(self.bytes)} in {plural(len(self.files), 'file')}"
        return f"Wrote {written} to {self.path} ({self.seconds:.1f} s, {self.device})"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>"


def run_job(
    what: str,
    snapshot: Snapshot,
    files: Sequence[OutputFile],
    sink: LocalSink,
    options: JobOptions,
    assumptions: Sequence[str] = (),
) -> JobResult:
    started = time.monotonic()
    values = [segment for file in files for segment in file.segments if isinstance(segment, Values)]
    for tensor in dict.fromkeys(value.region.tensor for value in values):
        require_whole(snapshot, tensor)
    casts = any(value.dtype != snapshot.table.tensors[value.region.tensor].dtype for value in values)
    device = choose_device(options.device, casts)
    sizes = {file.name: file.nbytes for file in files}
    total = sum(sizes.values())
    pending = (task for file in files for task in tasks.tasks_of(snapshot, file, tasks.TASK_BYTES))

    def stop_if_cancelled() -> None:
        if options.cancel is not None and options.cancel.is_set():
            raise CancelledError(f"{what} was cancelled. Nothing was written to {sink.out}.")

    with sink.building(sizes), reporting(options.progress, what, total) as report:
        _run_tasks(pending, lambda task: task.run(sink, device), lambda done: report(done, total), stop_if_cancelled)
        stop_if_cancelled()
    paths = tuple(sink.out / name for name in sizes)
    return JobResult(sink.out, paths, total, time.monotonic() - started, device, tuple(assumptions))


def _run_tasks(
    pending: Iterator[Task], run: Callable[[Task], int], report: Callable[[int], None], check: Callable[[], None]
) -> None:
    """Returns or raises only once no task is running, so that the caller may delete the output."""
    workers, done = min(MAX_WORKERS, max(2, os.cpu_count() or 1)), 0
    pool, running = ThreadPoolExecutor(workers, "ckptlab"), set[Future[int]]()
    try:
        while True:
            check()
            running |= {pool.submit(run, task) for task in itertools.islice(pending, 2 * workers - len(running))}
            if not running:
                return
            finished, running = wait(running, POLL_SECONDS, FIRST_COMPLETED)
            done += sum(future.result() for future in finished)
            report(done)
    finally:
        pool.shutdown(cancel_futures=True)
