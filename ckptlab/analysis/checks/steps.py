"""Running a deep check's reads on the engine's workers. A read that meets damage is a finding, and the rest go on."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.progress import Progress
from ckptlab.engine import tasks
from ckptlab.engine.crew import Bundle, Crew, batches
from ckptlab.engine.devices import Device
from ckptlab.engine.gather import Gather, filled, spans
from ckptlab.engine.options import JobOptions
from ckptlab.errors import DamagedError
from ckptlab.formats.snapshot import Snapshot
from ckptlab.storage.buffers import SLICE_BYTES
from ckptlab.storage.files import File, confirm_reads

WHAT = "Checking"


class Step(NamedTuple):
    """Equally long gathers. `look` is picklable. For each slice it gets the gathers, and then the bytes of each."""

    subject: Any
    look: Callable[..., Any]
    gathers: tuple[Gather, ...]
    has_arithmetic: bool = False  # numpy does it all

    @property
    def nbytes(self) -> int:
        return sum(gather.nbytes for gather in self.gathers)

    def parts(self, limit: int) -> Iterator[Step]:
        for span in spans(0, self.gathers[0].count, limit // max(gather.itemsize for gather in self.gathers)):
            yield self._replace(gathers=tuple(gather.part(*span) for gather in self.gathers))

    def run(self, device: Device) -> list[Any] | DamagedError:
        slices = self.parts(SLICE_BYTES) if all(gather.is_in_order for gather in self.gathers) else [self]
        try:
            return [self.look(part.gathers, *filled(part.gathers)) for part in slices]
        except DamagedError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise  # it was there when listed, so the fault may be this worker's
            return error


class Runner:
    def __init__(self, snapshot: Snapshot, options: JobOptions, report: Progress, total: int) -> None:
        self._options, self._report = options, report
        self._ranks = {entry.file: entry.rank for entry in snapshot.files}
        self._done, self._total = 0, total
        self.damage: dict[File, Finding] = {}  # the first of each file
        self._crew = Crew(options, snapshot.sources, total)
        self._crew.require_access()

    def results(self, steps: Iterable[Step]) -> Iterator[tuple[Any, list[Any]]]:
        """Each subject with the results of some of its slices, in order."""
        subjects = deque[Any]()  # they stay here, as they hold the whole snapshot

        def parts() -> Iterator[Step]:
            for part in (part for step in steps for part in step.parts(tasks.TASK_BYTES)):
                subjects.append(part.subject)
                yield part._replace(subject=None)

        with contextlib.closing(self._crew.results(map(Bundle, batches(parts(), tasks.TASK_BYTES)))) as rounds:
            for finished in rounds:
                for step, result in (
                    pair for one, results in finished for pair in zip(one.parts, results, strict=True)
                ):
                    subject = subjects.popleft()
                    self._done += step.nbytes
                    if isinstance(result, DamagedError):
                        files = [move.record.file for gather in step.gathers for move in gather.moves]
                        self.damaged(next((file for file in files if str(file) in str(result)), files[0]), result)
                    else:
                        yield subject, result
                self.poll()
        confirm_reads(self._crew.read)

    def damaged(self, file: File, error: DamagedError) -> None:
        self.damage.setdefault(file, Finding("error", "damaged-file", str(error), None, self._ranks[file], str(file)))

    def poll(self) -> None:
        self._report(min(self._done, self._total), self._total)
        self._options.stop_if_cancelled(WHAT)
