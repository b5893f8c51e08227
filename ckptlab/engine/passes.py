"""Statistics passes, which a job makes over its sources before it writes. A killed job keeps what they found."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlab.basics.progress import Progress
from ckptlab.engine.journal import Journal, digest
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import ChunkResult, Scan, run_scans
from ckptlab.storage.files import File
from ckptlab.view.lowering import lowered


class Statistic(NamedTuple):
    """A scan of inputs that are not empty, and the picklable function that makes a small JSON value of its chunks."""

    scan: Scan
    summary: Callable[[Iterator[ChunkResult]], Any]


class Passes:
    """Runs the `count` passes of a job that then writes `nbytes`."""

    def __init__(self, count: int, nbytes: int, sources: Sequence[File], options: JobOptions, journal: Journal) -> None:
        self._count, self._nbytes, self._sources, self._options, self._journal = (
            count,
            nbytes,
            sources,
            options,
            journal,
        )
        self._made = 0

    def run(self, statistics: Sequence[Statistic]) -> list[Any]:
        """Make one pass, and return the value of each statistic."""
        keys = [digest((scan.function, [*map(lowered, scan.inputs)], summary)) for scan, summary in statistics]
        due = [(key, one) for key, one in zip(keys, statistics, strict=True) if key not in self._journal.statistics]
        what, options = (
            f"Measuring, pass {self._made + 1} of {self._count}",
            replace(self._options, progress=self.progress),
        )
        if due:
            with contextlib.closing(run_scans(what, [one.scan for _, one in due], self._sources, options)) as chunks:
                for position, own in itertools.groupby(chunks, lambda chunk: chunk.scan):
                    key, statistic = due[position]
                    self._journal.note_statistic(key, statistic.summary(own))
        self._made += 1
        return [self._journal.statistics[key] for key in keys]

    @property
    def progress(self) -> bool | Progress:
        """What the next pass, or else the writing, reports to. A function sees each as an equal share of the job."""
        progress = self._options.progress
        return functools.partial(self._report, progress, self._made) if callable(progress) else progress

    def _report(self, progress: Progress, before: int, done: int, total: int) -> None:
        share = self._nbytes * done // total if total else self._nbytes
        progress((before * self._nbytes + share) // (self._count + 1), self._nbytes)
