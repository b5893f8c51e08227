"""A training run as a whole: its steps, how they moved, where it went wrong and where to restart."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptlab.analysis.checks.resuming import TRAINER_STEP
from ckptlab.analysis.runs.logged import Entry
from ckptlab.analysis.runs.verdict import Judge, RunFinding
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.options import SAMPLE_OPTION
from ckptlab.api.scanning import scanned, steps_frame
from ckptlab.api.series import SAMPLE, VALUES, Row, Series, newest_good
from ckptlab.api.step_names import folder_of
from ckptlab.basics.display import Described, Description
from ckptlab.basics.findings import SEVERITIES
from ckptlab.basics.options import checked, options_of
from ckptlab.basics.units import plural, some
from ckptlab.core.index import FaultsError
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError, UnknownNameError
from ckptlab.storage.folders import PathLike, locate
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import without_secrets

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

USUAL_SHARE = 0.01


def open_run(
    folder: PathLike,
    *,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cancel: threading.Event | None = None,
) -> Run:
    """List the steps of a run from their headers. A step that is damaged is listed as such.

    `folder` holds the steps, on a disk or at a URL. Where a step has several models, name one as `scan` does in its
    column `run`, such as `"out/*/actor"`. The rest is as for `ckptlab.open`.
    """
    top, star, model = folder.partition("/*/") if isinstance(folder, str) else (folder, "", "")
    options = JobOptions("cpu", False, cancel)
    runs = [run for run in scanned(top, False, hints, storage_options, options) if run.steps]
    runs = [run for run in runs if run.rows[0]["run"].endswith(star + model)]
    runs = [run for run in runs if len(run.steps) > 1] or runs  # a final model or an export is no second run
    shown = without_secrets(str(folder))
    if not runs:
        advice = "Give the folder in which a run saves them, under names such as checkpoint-500 or epoch_3.pt."
        raise CkptlabError(f"{shown} holds no numbered steps. {advice}", shown)
    if len(runs) > 1:
        names = some([run.rows[0]["run"] for run in runs])
        raise CkptlabError(f"{shown} holds {len(runs)} runs: {names}. Give one of them.", shown)
    return Run(runs[0], options, storage_options)


class _Reading(NamedTuple):
    """What one pass over all the steps gave."""

    frames: list[pd.DataFrame]
    judge: Judge
    rows: list[Row]


class Run(Described):
    """The steps that a run had saved when it was opened. Made by `ckptlab.open_run`."""

    def __init__(self, series: Series, options: JobOptions, storage_options: Mapping[str, Any] | None) -> None:
        self._storage_options = storage_options
        self._series, self._readings = series, dict[float, _Reading]()
        self._unread = series.marked(series.judge(), None, options)
        self.path: str = series.rows[0]["run"]

    @property
    def steps(self) -> pd.DataFrame:
        """A row per step: `scan`'s columns, and the loss, learning rate and gradient norm that were saved with it.

        The verdicts are from the most thorough reading so far, which the column `checked` names.
        """
        rows = self._own(self._readings[max(self._readings)].rows if self._readings else self._unread)
        newest = self._restart(rows)
        rows = [row | {"step": row["age"], "newest_good": row is newest} for row in rows]
        return steps_frame(rows, dict.fromkeys(Entry._fields, "float64"))

    @property
    def log(self) -> pd.DataFrame:
        """A row per logged step, saved or not: the loss, the learning rate and the gradient norm."""
        from ckptlab.analysis.frames import frame_of

        rows = ((step, *entry) for step, entry in sorted(self._series.log.items()))
        return frame_of(rows, {"step": "int64"} | dict.fromkeys(Entry._fields, "float64"))

    def open(self, step: int) -> Checkpoint:
        """Open one of the steps, by its number."""
        if (row := next((row for row in self._series.steps if row["age"] == step), None)) is None:
            raise UnknownNameError(f"{self.path} has no step {step!r}. The numbers are in `steps`.", self.path)
        if "open" not in row:
            raise CkptlabError(row["reason"], row["path"])
        if (index := row["open"]()).faults:
            raise FaultsError(index.faults)
        return Checkpoint(index)

    def iter_history(self, sample: bool | float = False, **job: Any) -> Iterator[pd.DataFrame]:
        """Yield the rows of `history` a step at a time, as each is read. It takes the same arguments."""
        from ckptlab.analysis.runs.history import step_rows

        share, options = self._share(sample), _job_options(job, self.path)
        if share in self._readings:
            yield from (frame.copy() for frame in self._readings[share].frames)
            return
        judge, frames, before = self._series.judge(), [], None
        for step, figures in self._series.read(judge, share, options):
            frames.append(step_rows(step, figures, before))
            frames[-1].attrs, before = _coverage(share), figures
            yield frames[-1].copy()
        rows = self._series.marked(judge, VALUES if share == 1 else SAMPLE, options)
        self._readings[share] = _Reading(frames, judge, rows)

    def history(self, sample: bool | float = False, **job: Any) -> pd.DataFrame:
        """A row per step and layer, and one per expert: the weights' size, their update, Adam's step and NaN counts.

        Each step is read once, and then comes from a cache. `sample=True` reads 1% of each tensor, and a number reads
        that share. `job` is `device`, `progress`, `cancel` and `executor`, as for `Checkpoint.stats`.
        """
        from ckptlab.analysis.runs.history import joined

        frame = joined(self._read(sample, job).frames)
        frame.attrs = _coverage(self._share(sample))
        return frame

    def check(self, sample: bool | float = False, **job: Any) -> pd.DataFrame:
        """A row per finding. If the run went wrong, the first names the step and the layer.

        The frame's `attrs` have the `verdict` in words, `suspect_step`, `suspect_layer`, `newest_good_step`, and as
        `newest_good` the path to restart from. The arguments are those of `history`.
        """
        from ckptlab.analysis.frames import TEXT, frame_of

        reading, coverage = self._read(sample, job), _coverage(self._share(sample))
        verdict, newest = reading.judge.verdict(), self._restart(self._own(reading.rows))
        found = [*verdict.findings, *_of_files(self._series.steps)]
        found = list({(one.step, one.message): one for one in found}.values())
        found.sort(key=lambda one: SEVERITIES.index(one.severity))
        frame = frame_of(found, dict.fromkeys(RunFinding._fields, TEXT) | {"step": "Int64", "expert": "Int64"})
        frame.attrs = coverage | {
            "verdict": _in_words(reading.judge, len(self._series.steps), newest, coverage["read"]),
            "suspect_step": verdict.suspect and verdict.suspect.step,
            "suspect_layer": verdict.suspect and verdict.suspect.layer,
            "newest_good_step": newest and newest["age"],
            "newest_good": newest and _restart_path(newest),
        }
        return frame

    @property
    def newest_good(self) -> Checkpoint | None:
        """The last step that can resume from before the run went wrong, if any. It rests on a full `check`."""
        step = self.check().attrs["newest_good_step"]
        return None if step is None else self.open(step)

    @property
    def plot(self) -> RunPlots:
        return RunPlots(self)

    def report(
        self,
        path: PathLike,
        *,
        sample: bool | float = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **job: Any,
    ) -> Path | str:
        """Write the verdict, the timeline and the findings, in any format of `Checkpoint.report`.

        The steps are read first, unless they have been. `sample` and `job` are as for `history`.
        """
        from ckptlab.report import incident_report, require_room, write_report

        folder, _ = locate(folder_of(self.path), self._storage_options)
        linked = (row["path"] for row in self._series.rows if folder.is_local)  # a step may be a link to elsewhere
        protect = Protected((*folder.addresses, *linked))
        require_room(output := Output(path, overwrite, True, storage_options, folder.store), protect)
        frames = {"findings": self.check(sample, **job), "steps": self.steps}
        frames |= {"history": self.history(sample), "log": self.log}
        timeline = partial(self.plot._timeline, frames["history"], frames["findings"])
        return write_report(output, incident_report(self.path, self._description()[1], frames, timeline), protect)

    def _read(self, sample: bool | float, job: Mapping[str, Any]) -> _Reading:
        for _ in self.iter_history(sample, **job):
            pass
        return self._readings[self._share(sample)]

    def _share(self, sample: bool | float) -> float:
        sample = checked([SAMPLE_OPTION], {"sample": sample}, self.path)["sample"]
        return USUAL_SHARE if sample is True else float(sample or 1)

    def _own(self, rows: list[Row]) -> list[Row]:
        paths = {row["path"] for row in self._series.steps}
        return [row for row in rows if row["path"] in paths]

    def _restart(self, rows: list[Row]) -> Row | None:
        """Return the row to go back to. One that cannot resume will do only if the run never saves an optimizer."""
        newest = newest_good(rows)
        saves_optimizer = any(row["contents"].has_optimizer for row in rows if "contents" in row)
        return newest if newest and (newest["can_resume"] or not saves_optimizer) else None

    def _description(self) -> Description:
        steps = self._series.steps
        facts = {
            "Steps": f"{len(steps):,}, from {steps[0]['age']:,} to {steps[-1]['age']:,}",
            "Format": ", ".join(dict.fromkeys(row["format"] for row in steps if "format" in row)) or "unknown",
        }
        if not self._readings:
            return f"Run {self.path}", facts, ["Its values have not been read. `check()` gives a verdict."]
        return f"Run {self.path}", facts, [self.check(max(self._readings)).attrs["verdict"]]


class RunPlots:
    """Each method returns a plotly Figure."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def timeline(
        self, measure: str = "relative_update", layer: str | None = None, sample: bool | float = False, **job: Any
    ) -> Figure:
        """The loss above a heat map of layers by steps, with the suspect and the step to go back to.

        `measure` is a column of `Run.history`, which takes `sample` and `job`. With a `layer`, rows are its experts.
        """
        from ckptlab.plots.timeline import measure_name

        measure_name(measure)  # refuses a wrong one before any data is read
        return self._timeline(self._run.history(sample, **job), self._run.check(sample), measure, layer)

    def _timeline(
        self, history: pd.DataFrame, findings: pd.DataFrame | None, measure: str, layer: str | None
    ) -> Figure:
        from ckptlab import plots

        log = self._run.log
        saved = [step for step, entry in self._run._series.log.items() if entry.loss is not None]
        return plots.timeline(history, self._run.steps, log[log["step"].isin(saved)], findings, measure, layer)

    def __repr__(self) -> str:
        return "Plots of a run: timeline()"


def _job_options(job: Mapping[str, Any], path: str) -> JobOptions:
    return JobOptions(**checked(options_of(JobOptions), job, path))


def _coverage(share: float) -> dict[str, Any]:
    """Say what a result rests on, for its `attrs`."""
    sampled = f"a sample of {100 * share:g}% of each tensor, which can miss a fault in the rest"
    return {"sampled": share < 1, "share": share, "read": sampled if share < 1 else "every value"}


def _of_files(rows: list[Row]) -> Iterator[RunFinding]:
    """Yield the gravest thing that the headers show of each step."""
    for row in (row for row in rows if "reason" in row):
        severity, code = ("error", "damaged-step") if row["verdict"] == "error" else ("warning", "doubtful-step")
        yield RunFinding(severity, code, row["age"], None, None, None, row["reason"])


def _restart_path(row: Row) -> str:
    """Return the path to resume from. For the Trainer it is its own folder, and not DeepSpeed's within it."""
    match = TRAINER_STEP.fullmatch(row["path"])
    return row["path"].removesuffix(match[2] or "") if match else row["path"]


def _in_words(judge: Judge, count: int, newest: Row | None, read: str) -> str:
    verdict, measured = judge.verdict(), len(judge.measured)
    if verdict.suspect:
        finding = verdict.suspect.message
    elif verdict.damaged or measured < count:
        finding = f"{plural(count - len(judge.measured - verdict.damaged.keys()), 'step')} cannot be used."
        finding += " The others keep to the run's trend." * (measured > 2)
    else:
        finding = "No step left the run's trend." if measured > 2 else "Too few steps show a trend; nothing is far off."
    if newest is None:
        advice = "No sound step can resume."
    else:
        advice = f"{'Go back to' if verdict.suspect else 'The newest good one is'} step {newest['age']:,}"
        advice += "." if newest["can_resume"] else ", which has no optimizer state."
    basis = f"This is from {read}, in {measured:,} of {plural(count, 'step')}."
    if judge.renamed:
        basis += f" Weights with a new name or size at step {some(list(map(str, judge.renamed)))} start a new trend."
    return f"{finding} {advice} {basis}"
