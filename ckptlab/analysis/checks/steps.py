"""Running a deep check's reads on the engine's threads. A read that meets damage is a finding, and the rest go on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ckptlab.engine import tasks
from ckptlab.engine.buffers import SLICE_BYTES, filled
from ckptlab.engine.compute import spans
from ckptlab.engine.gather import Gather
from ckptlab.engine.pool import JobOptions, run_tasks
from ckptlab.errors import DamagedError
from ckptlab.findings import Finding
from ckptlab.progress import Progress
from ckptlab.storage.files import File

WHAT = "Checking"


class Step(NamedTuple):
    """Equally long gathers. `look` gets the gathers of each slice in turn, and then the bytes of each."""

    subject: Any
    look: Callable[..., Any]
    gathers: tuple[Gather, ...]

    @property
    def nbytes(self) -> int:
        return sum(gather.nbytes for gather in self.gathers)

    def parts(self, limit: int) -> Iterator[Step]:
        for span in spans(0, self.gathers[0].count, limit // max(gather.itemsize for gather in self.gathers)):
            yield self._replace(gathers=tuple(gather.part(*span) for gather in self.gathers))

    def run(self) -> list[Any] | DamagedError:
        slices = self.parts(SLICE_BYTES) if all(gather.is_in_order for gather in self.gathers) else [self]
        try:
            return [self.look(part.gathers, *filled(part.gathers)) for part in slices]
        except DamagedError as error:
            return error


class Runner:
    def __init__(self, options: JobOptions, report: Progress, total: int, ranks: dict[File, int | None]) -> None:
        self._options, self._report, self._ranks = options, report, ranks
        self._done, self._total = 0, total
        self.damage: dict[File, Finding] = {}  # the first of each file

    def results(self, steps: Iterable[Step]) -> Iterator[tuple[Any, list[Any]]]:
        """Each subject with the results of some of its slices, in order."""
        parts = (part for step in steps for part in step.parts(tasks.TASK_BYTES))
        rounds = run_tasks(tasks.batches(parts, tasks.TASK_BYTES), lambda batch: [step.run() for step in batch])
        with contextlib.closing(rounds):
            for finished in rounds:
                for step, result in (pair for batch in finished for pair in zip(*batch, strict=True)):
                    self._done += step.nbytes
                    if isinstance(result, DamagedError):
                        files = [move.record.file for gather in step.gathers for move in gather.moves]
                        self.damaged(next((file for file in files if str(file) in str(result)), files[0]), result)
                    else:
                        yield step.subject, result
                self.poll()

    def damaged(self, file: File, error: DamagedError) -> None:
        self.damage.setdefault(file, Finding("error", "damaged-file", str(error), None, self._ranks[file], str(file)))

    def poll(self) -> None:
        self._report(min(self._done, self._total), self._total)
        self._options.stop_if_cancelled(WHAT)
