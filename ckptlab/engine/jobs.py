"""Running a job that writes: its tasks, with progress, cancelling and a journal. The output is whole or absent."""

from __future__ import annotations

import contextlib
import functools
import html
import itertools
import operator
import shlex
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ckptlab.basics.limits import current_limits
from ckptlab.basics.progress import Progress, reporting
from ckptlab.basics.units import format_bytes, plural, some
from ckptlab.core.regions import spans
from ckptlab.engine.devices import Device
from ckptlab.engine.executors import POLL_SECONDS, aside
from ckptlab.engine.journal import Done, Journal
from ckptlab.engine.options import JobOptions
from ckptlab.engine.passes import Passes
from ckptlab.engine.scheduler import Scheduler
from ckptlab.engine.segments import OutputFile
from ckptlab.engine.sharing import Shared
from ckptlab.engine.steps import CRC_BYTES, Checksum
from ckptlab.engine.tasks import Plan, TaskRange, Trial
from ckptlab.errors import CkptlabError
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.remote.store import at_once
from ckptlab.storage.sinks.base import Call, FindStale, OutputLayout, Sink
from ckptlab.view.expressions import Expression, Stored
from ckptlab.view.lowering import require_whole


@dataclass(frozen=True, repr=False)
class JobResult:
    """What a job wrote."""

    path: Path | str  # a URL is text
    files: tuple[Path | str, ...]
    bytes: int
    seconds: float
    device: str
    assumptions: tuple[str, ...]
    device_reason: str
    resumed_bytes: int
    not_cast: tuple[str, ...] = ()  # the floats that `dtype` left alone
    non_finite: tuple[str, ...] = ()  # the tensors that were computed, and have a NaN or an infinity
    unused: tuple[str, ...] = ()  # a sentence for each file of the sources that has tensors which were not read
    cautions: tuple[str, ...] = ()  # the warnings about what else lies in the output's folder
    left_behind: tuple[str, ...] = ()  # the files of a model's folder that were not copied, each with the reason
    launch_flags: tuple[str, ...] = ()  # after an import: the words of a command line that loads the output

    def __repr__(self) -> str:
        written = f"{format_bytes(self.bytes)} in {plural(len(self.files), 'file')}"
        resumed = f", resumed after {format_bytes(self.resumed_bytes)}" * bool(self.resumed_bytes)
        how = f"{self.seconds:.1f} s{resumed}; {self.device}, as {self.device_reason}"
        spared = f". Not cast: {some(list(self.not_cast))}" * bool(self.not_cast)
        unused = f". Unused: {some([text.rstrip('.') for text in self.unused])}" * bool(self.unused)
        left = f". Left behind: {some(list(self.left_behind), 6)}" * bool(self.left_behind)
        flags = f". Launch with: {shlex.join(self.launch_flags)}" * bool(self.launch_flags)
        return f"Wrote {written} to {self.path} ({how}){spared}{unused}{left}{flags}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>"


class Measuring(NamedTuple):
    """The passes that a job makes once the output's place is its own. They change values, and never the layout."""

    passes: int
    files: Callable[[Passes], Sequence[OutputFile]]  # makes them, and returns the files with their real values


class JobSpec(NamedTuple):
    """What a job is to write."""

    what: str  # as its progress bar says
    files: Sequence[OutputFile]
    sources: Sequence[File]
    assumptions: Sequence[str] = ()
    check: Callable[[Folder], None] | None = None  # sees the output before it is published, and may raise
    seals: Sequence[str] = ()  # the files to write last, in order
    find_stale: FindStale | None = None
    measuring: Measuring | None = None


def run_job(spec: JobSpec, sink: Sink, options: JobOptions) -> JobResult:
    started, files = time.monotonic(), spec.files
    scheduler = Scheduler(options, spec.sources, sum(file.nbytes for file in files), remote_output=not sink.is_seekable)
    for segment in (segment for file in files for segment in file.segments if isinstance(segment, Expression)):
        for leaf in (node for node in segment.nodes() if isinstance(node, Stored)):
            require_whole(leaf.index, leaf.tensor)
    with sink.claimed():
        job = JobRunner(spec, sink, scheduler, options)
        if spec.measuring:
            job.measure(spec.measuring)
        job.fill()
        written = job.assemble()
        if spec.check:
            spec.check(written)
        job.flush()
        sink.commit()
    paths, (names, reason, _) = tuple(sink.place(file.name) for file in files), scheduler.choice
    seconds, assumptions = time.monotonic() - started, tuple(spec.assumptions)
    result = JobResult(sink.out, paths, job.total, seconds, ",".join(names), assumptions, reason, job.resumed)
    return replace(result, non_finite=tuple(job.non_finite))


class JobRunner:
    """A job's account of what is done. Only the job's own thread touches it."""

    def __init__(self, spec: JobSpec, sink: Sink, scheduler: Scheduler, options: JobOptions) -> None:
        """Make the output's files, or take up those of a killed job."""
        self._spec, self._sink, self._scheduler, self._options = spec, sink, scheduler, options
        self._done = self.resumed = self._tasks = 0
        self._checksums: dict[tuple[int, Checksum], int] = defaultdict(int)
        self._receipts: dict[str, dict[int, str]] = defaultdict(dict)
        self._withheld: list[tuple[TaskRange, tuple[Checksum, ...]]] = []  # the tasks that must run again
        self._unmatched = 0  # the shares of such tasks, which the second run cancels
        self.non_finite: dict[str, None] = {}
        self._unsynced: set[str] = set()
        self._syncing: Future[None] | None = None
        self._syncing_tasks = 0

        files = spec.files if sink.is_seekable else [replace(file, same_as=None) for file in spec.files]
        sizes = {file.name: file.nbytes for file in files if not file.same_as}
        links = [file.name for file in files if file.same_as]
        sink.admit(OutputLayout(sizes, spec.seals, spec.check is not None, links, spec.find_stale))
        shape = [(file.name, file.nbytes, file.same_as) for file in files]
        self._journal = Journal(sink, (list(spec.sources), shape, scheduler.wanted))
        if not (sink.is_begun() and self._journal.is_of_this_job):
            self._journal.forget_the_rest()
            sink.begin()
        self._files = [file for file in files if not (file.same_as and sink.link(file.name, file.same_as))]
        self.total = sum(file.nbytes for file in self._files)
        scheduler.require_access(sink.witness())

    def measure(self, measuring: Measuring) -> None:
        passes = Passes(measuring.passes, self.total, self._spec.sources, self._options, self._journal)
        real = {file.name: file for file in measuring.files(passes)}
        self._files = [replace(file, segments=real[file.name].segments) for file in self._files]
        self._options = replace(self._options, progress=passes.progress)

    def fill(self) -> None:
        pending = self._resumed(self._ranges(self._scheduler.share(Plan(self._files, not self._sink.is_seekable))))
        with reporting(self._options.progress, self._spec.what, self.total, self._done) as report:
            self._run(pending, report)
            if self._sink.is_seekable:
                for (file, checksum), crc in self._checksums.items():
                    for place in checksum.places:
                        self._sink.put(self._files[file].name, place, crc.to_bytes(CRC_BYTES, "little"))
            elif self._withheld:
                self._run(self._resumed(self._with_crcs()), report)
        if self._unmatched:
            raise CkptlabError(f"A part of {self._sink.out} came out differently when made again. Use device='cpu'.")

    def _ranges(self, plan: Shared[Plan]) -> Iterator[TaskRange]:
        """Cut each file into equal ranges and a shorter last one, as Cloudflare R2 demands of an upload's parts."""
        for at, file in enumerate(self._files):
            size = max(current_limits().task_bytes, self._sink.least_bytes(file.nbytes))
            for number, (start, stop) in enumerate(spans(0, file.nbytes, size), 1):
                yield TaskRange(plan, at, number, start, stop - start, self._sink.target(file.name))

    def _with_crcs(self) -> Iterator[TaskRange]:
        for task, holes in self._withheld:
            crcs = tuple(self._checksums[task.file, hole] for hole in holes)
            yield task._replace(crcs=crcs, target=self._sink.target(self._files[task.file].name))

    def _resumed(self, pending: Iterator[TaskRange]) -> Iterator[TaskRange]:
        """Count the tasks that a killed job did, and return the rest. The workers work out the digests."""
        doubtful = deque(itertools.islice(pending, self._journal.left))
        trials = (Trial(task) for task in tuple(doubtful) if self._journal.left)
        with contextlib.closing(self._scheduler.results(trials)) as rounds:
            for finished in rounds:
                for _, (digest, files) in finished:
                    if done := self._journal.replay(digest):
                        self._scheduler.read |= files
                        self.resumed += self._count(doubtful.popleft(), done)
                self._poll()
        doubtful.extend(itertools.islice(pending, 1))
        if doubtful:
            self._journal.forget_the_rest()
        return itertools.chain(doubtful, pending)

    def _run(self, pending: Iterator[TaskRange], report: Progress) -> None:
        with contextlib.closing(self._scheduler.results(pending)) as rounds:
            for finished in rounds:
                self._journal.note_done(done for _, done in finished)
                for task, done in finished:
                    self._count(task, done)
                self._keep_syncing()
                report(self._done, self.total)
                self._poll()

    def assemble(self) -> Folder:
        """Finish the output's files, unless a source has changed since it was read."""
        at_once(File.require_unchanged, self._scheduler.read)
        self._poll()
        receipts = {name: [parts[number] for number in sorted(parts)] for name, parts in self._receipts.items()}
        return self._sink.assemble(receipts, self._on_workers)

    def _on_workers(self, calls: Sequence[Call]) -> None:
        with contextlib.closing(self._scheduler.results(_Errand(call, self.total) for call in calls)) as rounds:
            for _ in rounds:
                self._poll()

    def flush(self) -> None:
        """Sync the output. That cannot be interrupted, so another thread does it while this one listens."""
        for sync in filter(None, (self._syncing, aside(self._sink.flush))):
            while not wait([sync], POLL_SECONDS).done:
                self._poll()
            sync.result()

    def _poll(self) -> None:
        self._options.stop_if_cancelled(self._spec.what, self._sink.out)

    def _count(self, task: TaskRange, done: Done) -> int:
        """Note a finished task, and return its progress in bytes. A task that runs twice makes half each time."""
        nbytes = task.nbytes // 2 if done.holes else task.nbytes - task.nbytes // 2 * bool(task.crcs)
        self._done, self._tasks, name = self._done + nbytes, self._tasks + 1, self._files[task.file].name
        self._unsynced.add(name)
        self.non_finite |= dict.fromkeys(done.non_finite)
        if done.holes:
            self._withheld.append((task, done.holes))
        if done.holes or task.crcs:
            self._unmatched = functools.reduce(operator.xor, done.shares.values(), self._unmatched)
        if not self._sink.is_seekable:
            self._receipts[name][task.number] = done.receipt
        for checksum, share in () if task.crcs else done.shares.items():
            self._checksums[task.file, checksum] ^= share
        return nbytes

    def _keep_syncing(self) -> None:
        """Sync finished files while the tasks go on, so that they survive a restart of the machine."""
        if self._syncing and self._syncing.done():
            self._syncing.result()
            self._journal.note_synced(self._syncing_tasks)
            self._syncing = None
        if self._sink.syncs and self._unsynced and not self._syncing:
            names, self._unsynced = self._unsynced, set()
            self._syncing, self._syncing_tasks = aside(lambda: self._sink.flush(names)), self._tasks


class _Errand(NamedTuple):
    """A call of the sink's, as a task."""

    call: Call
    nbytes: int
    reads: tuple[()] = ()
    has_arithmetic: bool = False

    def run(self, device: Device) -> None:
        self.call()
