"""Running a deep check's reads on the engine's workers. A read that meets damage is a finding, and the rest go on."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.limits import current_limits
from ckptlab.basics.progress import Progress
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import spans
from ckptlab.engine.devices import Device
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scheduler import Bundle, Scheduler, batches
from ckptlab.errors import DamagedError
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.files import File, confirm_reads
from ckptlab.view.reads import ReadPlan, filled

WHAT = "Checking"


class CheckStep(NamedTuple):
    """Equally long reads. `look` is picklable. For each slice it gets the reads, and then the bytes of each."""

    subject: Any
    look: Callable[..., Any]
    reads: tuple[ReadPlan, ...]
    has_arithmetic: bool = False  # numpy does it all

    @property
    def nbytes(self) -> int:
        return sum(read.nbytes for read in self.reads)

    def parts(self, limit: int) -> Iterator[CheckStep]:
        count = limit // max(itemsize(read.dtype) for read in self.reads)
        for span in spans(0, self.reads[0].numel, max(count - count % 16, 16)):  # raw bytes are cut between elements
            yield self._replace(reads=tuple(read.span(*span) for read in self.reads))

    def run(self, device: Device) -> list[Any] | DamagedError:
        slices = self.parts(current_limits().slice_bytes) if all(read.is_in_order for read in self.reads) else [self]
        try:
            return [self.look(part.reads, *filled(part.reads)) for part in slices]
        except DamagedError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise  # it was there when listed, so the fault may be this worker's
            return error


class Runner:
    def __init__(self, index: CheckpointIndex, options: JobOptions, report: Progress, total: int) -> None:
        self._options, self._report = options, report
        self._ranks = {entry.file: entry.rank for entry in index.files}
        self._done, self._total = 0, total
        self.damage: dict[File, Finding] = {}  # the first of each file
        self._scheduler = Scheduler(options, index.sources, total)
        self._scheduler.require_access()

    def results(self, steps: Iterable[CheckStep]) -> Iterator[tuple[Any, list[Any]]]:
        """Run the steps in order, and yield each subject with the results of some of its slices."""
        subjects = deque[Any]()  # they stay here, as they hold the whole index

        def parts() -> Iterator[CheckStep]:
            for part in (part for step in steps for part in step.parts(current_limits().task_bytes)):
                subjects.append(part.subject)
                yield part._replace(subject=None)

        bundles = map(Bundle, batches(parts(), current_limits().task_bytes))
        with contextlib.closing(self._scheduler.results(bundles)) as rounds:
            for finished in rounds:
                for step, result in (
                    pair for one, results in finished for pair in zip(one.parts, results, strict=True)
                ):
                    subject = subjects.popleft()
                    self._done += step.nbytes
                    if isinstance(result, DamagedError):
                        files = [copy.record.file for read in step.reads for copy in read.copies]
                        self.damaged(next((file for file in files if str(file) == result.file), files[0]), result)
                    else:
                        yield subject, result
                self.poll()
        confirm_reads(self._scheduler.read)

    def damaged(self, file: File, error: DamagedError) -> None:
        self.damage.setdefault(file, Finding("error", "damaged-file", str(error), None, self._ranks[file], str(file)))

    def poll(self) -> None:
        self._report(min(self._done, self._total), self._total)
        self._options.stop_if_cancelled(WHAT)
