"""Running a job: tasks on threads, with progress, cancelling and a journal. The output is whole or absent."""

from __future__ import annotations

import contextlib
import html
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from ckptlab.engine import tasks
from ckptlab.engine.devices import Device
from ckptlab.engine.gather import require_whole
from ckptlab.engine.journal import Journal
from ckptlab.engine.pool import POLL_SECONDS, JobOptions, aside, run_tasks
from ckptlab.engine.tasks import Checksum, Shares, Task
from ckptlab.formats.output import OutputFile, Values
from ckptlab.formats.snapshot import Snapshot
from ckptlab.progress import reporting
from ckptlab.storage.files import File
from ckptlab.storage.sink import LocalSink
from ckptlab.units import format_bytes, plural

__all__ = ["JobOptions", "JobResult", "run_job"]


@dataclass(frozen=True, repr=False)
class JobResult:
    """What a job wrote."""

    path: Path
    files: tuple[Path, ...]
    bytes: int
    seconds: float
    device: str
    assumptions: tuple[str, ...]
    device_reason: str
    resumed_bytes: int

    def __repr__(self) -> str:
        written = f"{format_bytes(self.bytes)} in {plural(len(self.files), 'file')}"
        resumed = f", resumed after {format_bytes(self.resumed_bytes)}" * bool(self.resumed_bytes)
        return f"Wrote {written} to {self.path} ({self.seconds:.1f} s{resumed}; {self.device}, as {self.device_reason})"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>"


def run_job(
    what: str,
    snapshot: Snapshot,
    files: Sequence[OutputFile],
    sink: LocalSink,
    options: JobOptions,
    assumptions: Sequence[str] = (),
    check: Callable[[Path], None] | None = None,
) -> JobResult:
    """`check` sees the output before it is moved into place, and may raise."""
    started, device = time.monotonic(), Device(options.device, sum(file.nbytes for file in files))
    for values in (segment for file in files for segment in file.segments if isinstance(segment, Values)):
        require_whole(snapshot, values.tensor)
    with sink.claimed():
        job = _Filling(what, sink, device, options)
        pending = job.begin(snapshot, files)
        resumed = job.done
        job.fill(pending)
        job.seal()
        if check:
            check(sink.staging)
        job.flush()
        sink.commit()
    paths, seconds = tuple(sink.out / file.name for file in files), time.monotonic() - started
    return JobResult(sink.out, paths, job.total, seconds, device.name, tuple(assumptions), device.reason, resumed)


class _Filling:
    """A job's account of what is done. Only the job's own thread touches it."""

    def __init__(self, what: str, sink: LocalSink, device: Device, options: JobOptions) -> None:
        self._what, self._sink, self._device, self._options = what, sink, device, options
        self.done = self.total = self._tasks = 0
        self._checksums: dict[tuple[str, Checksum], int] = defaultdict(int)
        self._sources: set[File] = set()
        self._unsynced: set[str] = set()
        self._syncing: Future[None] | None = None
        self._syncing_tasks = 0

    def begin(self, snapshot: Snapshot, files: Sequence[OutputFile]) -> Iterator[Task]:
        """Make the files, or take up a killed job's. Returns the tasks that are left."""
        sink, sizes = self._sink, {file.name: file.nbytes for file in files if not file.same_as}
        sources = [entry.file for entry in snapshot.files if entry.role != "other"]
        layout = [(file.name, file.nbytes, file.same_as) for file in files]
        self._journal = Journal(sink.journal, (sources, layout, self._device.wanted))
        resumable = sink.holds(sizes) and self._journal.is_of_this_job()
        if not resumable:
            self._journal.begin()
            sink.begin(sizes)
        written = [file for file in files if not (file.same_as and sink.link(file.name, file.same_as))]
        self.total = sum(file.nbytes for file in written)
        pending = (task for file in written for task in tasks.tasks_of(snapshot, file, tasks.TASK_BYTES))
        return self._journal.replay(pending, self._count) if resumable else pending

    def fill(self, pending: Iterator[Task]) -> None:
        rounds = run_tasks(map(self._prepared, pending), lambda task: task.run(self._sink, self._device))
        bar = reporting(self._options.progress, self._what, self.total, self.done)
        with bar as report, contextlib.closing(rounds):
            for finished in rounds:
                for task, shares in finished:
                    self._journal.note_done(task, shares)
                    self._count(task, shares)
                self._keep_syncing()
                report(self.done, self.total)
                self._poll()

    def seal(self) -> None:
        """Write the checksums, and see that no source has changed since it was read."""
        for (name, checksum), crc in self._checksums.items():
            for place in checksum.places:
                self._sink.put(name, place, crc.to_bytes(4, "little"))
        for source in self._sources:
            with source.open():
                self._poll()

    def flush(self) -> None:
        """A sync cannot be interrupted, so it runs aside while this thread listens."""
        for sync in filter(None, (self._syncing, aside(self._sink.flush))):
            while not wait([sync], POLL_SECONDS).done:
                self._poll()
            sync.result()

    def _poll(self) -> None:
        self._options.stop_if_cancelled(self._what, self._sink)

    def _prepared(self, task: Task) -> Task:
        if task.has_arithmetic:
            self._device.start()
        return task

    def _count(self, task: Task, shares: Shares) -> None:
        self._poll()
        self.done, self._tasks = self.done + task.nbytes, self._tasks + 1
        self._sources |= task.sources
        self._unsynced.add(task.file)
        for checksum, share in shares.items():
            self._checksums[task.file, checksum] ^= share

    def _keep_syncing(self) -> None:
        """The disk works while the tasks do, and what has reached it survives a restart of the machine."""
        if self._syncing and self._syncing.done():
            self._syncing.result()
            self._journal.note_synced(self._syncing_tasks)
            self._syncing = None
        if self._sink.syncs and self._unsynced and not self._syncing:
            names, self._unsynced = self._unsynced, set()
            self._syncing, self._syncing_tasks = aside(lambda: self._sink.flush(names)), self._tasks
