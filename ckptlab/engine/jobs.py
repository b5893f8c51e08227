"""Running a job: tasks on threads, with progress and cancelling. The output is whole or absent."""

from __future__ import annotations

import contextlib
import html
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptlab.engine import tasks
from ckptlab.engine.devices import Device
from ckptlab.engine.gather import require_whole
from ckptlab.engine.pool import JobOptions, run_tasks
from ckptlab.engine.tasks import Checksum
from ckptlab.formats.output import OutputFile, Values
from ckptlab.formats.snapshot import Snapshot
from ckptlab.progress import reporting
from ckptlab.storage.sink import LocalSink
from ckptlab.units import format_bytes, plural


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
    check: Callable[[Path], None] | None = None,
) -> JobResult:
    """`check` sees the output before it is moved into place, and may raise."""
    started, device = time.monotonic(), Device(options.device)
    for values in (segment for file in files for segment in file.segments if isinstance(segment, Values)):
        require_whole(snapshot, values.tensor)
    sizes = {file.name: file.nbytes for file in files if not file.same_as}
    checksums: dict[tuple[str, Checksum], int] = defaultdict(int)
    with sink.building(sizes):
        written = [file for file in files if not (file.same_as and sink.link(file.name, file.same_as))]
        total, done = sum(file.nbytes for file in written), 0
        pending = (task for file in written for task in tasks.tasks_of(snapshot, file, tasks.TASK_BYTES))
        rounds = run_tasks(
            (device.start() or t if t.has_arithmetic else t for t in pending), lambda task: task.run(sink, device)
        )
        with reporting(options.progress, what, total) as report, contextlib.closing(rounds):
            for results in rounds:
                for task, shares in results:
                    file, nbytes = task.file, task.nbytes
                    done += nbytes
                    for checksum, share in shares.items():
                        checksums[file, checksum] ^= share
                report(done, total)
                options.stop_if_cancelled(what, sink)
        for (file, checksum), crc in checksums.items():
            for place in checksum.places:
                sink.put(file, place, crc.to_bytes(4, "little"))
        if check:
            check(sink.staging)
    paths = tuple(sink.out / file.name for file in files)
    return JobResult(sink.out, paths, total, time.monotonic() - started, device.name, tuple(assumptions))
