"""Going through a run's steps in order: from the cache where it has them, and past any that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptlab.analysis.runs import cache
from ckptlab.analysis.runs.measuring import Figures, measure
from ckptlab.analysis.runs.trend import faults_of
from ckptlab.basics.progress import Progress, reporting
from ckptlab.core.index import CheckpointIndex, FaultsError
from ckptlab.engine.options import JobOptions
from ckptlab.errors import ChangedError, CkptlabError, StoreError
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms.dequantize import real_values
from ckptlab.view.view import View

WHAT = "Reading the run"
SPOTS = 64  # tensors


class Step(NamedTuple):
    number: int
    nbytes: int
    fingerprint: str | None
    open: Callable[[], CheckpointIndex]  # no index is kept, as a run may have thousands of steps


def read_steps(steps: Sequence[Step], share: float, options: JobOptions) -> Iterator[tuple[Step, Figures | str]]:
    """Yield each step with its figures, or with why it has none."""
    sizes = [max(int(step.nbytes * share), 1) for step in steps]
    total, done = sum(sizes), 0
    with reporting(options.progress, WHAT, total) as report:
        for step, size in zip(steps, sizes, strict=True):
            options.stop_if_cancelled(WHAT)
            own = replace(options, progress=partial(_report_part, report, done, size, total))
            figures = cache.load(step.fingerprint, share) or _read(step, share, own)
            report(done := done + size, total)
            yield step, figures
    cache.prune()


def _report_part(report: Progress, before: int, size: int, total: int, done: int, of: int) -> None:
    report(before + size * done // max(of, 1), total)


def _read(step: Step, share: float, options: JobOptions) -> Figures | str:
    try:
        if (index := step.open()).faults:
            raise FaultsError(index.faults)
        figures = measure(real_values(View.of(index)), share, options)
    except CkptlabError as error:
        if not _is_of_one_step(error):
            raise
        return str(error)
    cache.save(cache.fingerprint(index), share, figures)
    return figures


def spot_check(open_step: Callable[[], CheckpointIndex], options: JobOptions) -> str | None:
    """Read a few thousand values from all over a step, and say what is plainly wrong with them."""
    try:
        view = real_values(View.of(open_step()))
        spread = list(view.states)[:: len(view.states) // SPOTS + 1]
        plain = {name: view.states[name] for name in spread if _needs_no_torch(view, name)}
        faults = faults_of(0, measure(replace(view, states=plain), 0, options))
    except CkptlabError as error:
        if not _is_of_one_step(error):
            raise
        return str(error)
    return f"in a spot check, {faults[0].part} {faults[0].text}. The run has diverged." if faults else None


def _needs_no_torch(view: View, name: str) -> bool:
    tensors = (view.tensor(name, state) for state in view.states[name])
    return all(one.is_copy and one.dtype in TRAINING_FLOATS for one in tensors)


def _is_of_one_step(error: CkptlabError) -> bool:
    """Tell a step's own fault from a cancellation, or from a failure of a device, a worker or the store."""
    return error.file is not None and (isinstance(error, ChangedError) or not isinstance(error, StoreError))
