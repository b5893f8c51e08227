"""The Run tab: how the steps of a run moved, where it went wrong, and where to restart."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from html import escape, unescape
from typing import Any

import ipywidgets
import pandas as pd
from plotly.graph_objects import Figure

from ckptlab.analysis.runs.history import joined
from ckptlab.api.run import USUAL_SHARE, Run, open_run
from ckptlab.api.step_names import folder_of
from ckptlab.basics.units import format_bytes, plural, some
from ckptlab.plots.timeline import MEASURES
from ckptlab.storage.sinks.protected import Protected
from ckptlab.widgets.code import StorageOptions, call
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.notice import Kind, Notice
from ckptlab.widgets.panel import Panel, Plot, Rows, drawing_of
from ckptlab.widgets.parts import DRAWING, box, caption, card, choice, given, on_enter, set_visible, tick
from ckptlab.widgets.paths import PathField, suggested_place
from ckptlab.widgets.tabs.base import Tab, opened
from ckptlab.widgets.tabs.health import HealthTab
from ckptlab.widgets.tabs.merge import MergeTab
from ckptlab.widgets.tabs.tensors import TensorsTab

# Opens a step in a kind of tab, and then hands that tab to a function.
Visit = Callable[[str, type[Tab], Callable[[Any], object]], None]

MOST_UNASKED_BYTES = 500 * 10**6  # a larger run is read only on a click
LEAST_PAUSE, DRAWING_SHARE = 0.5, 0.2  # seconds between pictures while reading, and the most of the time they may take
STEP_COLUMNS = ["step", "verdict", "loss", "learning_rate", "grad_norm", "can_resume", "bytes", "checked", "reason"]
EVERY_LAYER = {"layers": None}


class RunTab(Tab):
    """`run` is the one on show, or None. `findings` is its check, once its values have been read."""

    def __init__(self, source: Run | str | os.PathLike[str] | None = None, storage_options: StorageOptions = None):
        self.visit: Visit = self._visit_below
        super().__init__(None, storage_options)
        if source is not None:
            self.show_run(source if isinstance(source, Run) else os.fspath(source), {})
            self.wait()

    def build(self) -> list[ipywidgets.Widget]:
        self.verdict, self.restart = Notice(), caption("")
        self.back = ipywidgets.Button()
        self.extent = choice("How much", {"every value": False})
        self.reader = JobPanel("Read", self._read, self.extent)
        self.measure = choice("Colour", {words: name for name, words in MEASURES.items()})
        self.rows = choice("Rows", EVERY_LAYER)
        self.timeline, self.others = Plot(), Rows("The findings, the gravest first.")
        self.steps = Rows("The newest first. Click one to open it.")
        self.compare, self.average = (ipywidgets.Button(description=verb) for verb in ("Compare", "Average"))
        self.out, self.overwrite = PathField("Report"), tick("Replace an earlier output")
        self.exporter = JobPanel("Export", self._export, self.out, self.overwrite)
        self.below = box("stack")

        self.watch(self.measure, self.rows, then=self._draw)
        self.timeline.chart.on_cell(lambda cell: self.act(self.open_cell, int(cell[0]), unescape(cell[1])))
        self.steps.table.on_pick(lambda row: self.act(self.open_cell, int(row["step"])))
        self.steps.table.on_tick(self._follow_ticks)
        self.back.on_click(lambda _: self.act(lambda: self.open_cell(self._verdict["newest_good_step"])))
        self.compare.on_click(lambda _: self.act(self._compare))
        self.average.on_click(lambda _: self.act(self._average))
        on_enter(self.out, self.exporter.button)

        self._way_back = box("row", self.back, self.restart)
        self._view = box("row", self.measure, self.rows, caption("Click a cell to open that step and layer."))
        ticks = box("row", self.compare, self.average, caption("Tick two steps to compare, or several to average."))
        top = [self.verdict, self._way_back, self.reader, self.timeline, self._view, self.below, self.others]
        self.listing = Panel(*top, card("Steps", self.steps, ticks), self.exporter)
        return [self.listing]

    def reset(self) -> None:
        if self.reader.job is not None:
            self.reader.job.cancel()  # it writes nothing, and what it has read is cached
        super().reset()
        self.verdicts.rule_out({})
        self.run: Run | None = None
        self.findings: pd.DataFrame | None = None
        self.source: tuple[Run | str, Mapping[str, Any]] | None = None
        self._history, self._sample = joined([]), False
        set_visible(self.below, False)

    def show_run(self, source: Run | str, hints: Mapping[str, Any]) -> None:
        """List the run's steps from their headers, unless it is on show already."""

        def listed(cancel: Any) -> Run:
            if isinstance(source, Run):
                return source
            return open_run(source, hints=hints, storage_options=self.storage_options, cancel=cancel)

        with DRAWING:
            if (source, hints) != self.source:
                self.reset()
                self.source = source, hints
                self.code.show()
                set_visible(self.body, True)
                self.listing.ask(listed, self._show, "Reading the headers of each step…")

    def wait(self) -> "RunTab":
        """Return once the steps are listed, any reading of them has ended, and all is drawn."""
        super().wait()
        self.reader.idle.wait()
        return super().wait()

    def act(self, action: Callable[..., object], *args: Any) -> None:
        with self.notice.catching():
            if self.run is not None:
                action(*args)
                self.code.show(*self.python())

    def python(self) -> list[str]:
        assert self.run is not None
        reading = given(hints=self._hints or None) | {"storage_options": self.storage_options}
        lines, sample = [f"run = {call('ckptlab.open_run', self.run.path, **reading)}"], given(sample=self._sample)
        if self.findings is None:
            return [*lines, "run.steps"]
        drawing = call("run.plot.timeline", self.measure.value, **given(layer=self.rows.value), **sample)
        return [*lines, call("run.check", **sample), drawing, f"# {call('run.report', self.out.path, **sample)}"]

    def open_cell(self, step: int, row: str | None = None) -> None:
        """Open a step's tensors: all, or those of a row of the timeline, with the suspect's values."""
        layer, name = self.rows.value or row if row else None, None
        if self.findings is not None:
            name = next(iter(self.findings.loc[self.findings["layer"] == layer, "name"].dropna()), None)
        self.visit(self._paths[step], TensorsTab, lambda tab: tab.find(layer, name))

    @property
    def _hints(self) -> Mapping[str, Any]:
        return self.source[1] if self.source else {}

    @property
    def _verdict(self) -> Mapping[Any, Any]:
        return {} if self.findings is None else self.findings.attrs

    def _show(self, run: Run) -> None:
        self.run, steps = run, run.steps
        self._paths, size = dict(zip(steps["step"].tolist(), steps["path"], strict=True)), int(steps["bytes"].sum())
        self.extent.options = [
            (f"a {USUAL_SHARE:.0%} sample, about {format_bytes(size * USUAL_SHARE)}", True),
            (f"every value, {format_bytes(size)}", False),
        ]
        self.extent.value = size > MOST_UNASKED_BYTES
        self.out.show(suggested_place(folder_of(run.path), Protected((run.path,)), "report") + ".html")
        self.steps.table.ticked = []
        self.act(self._show_reading, joined([]), None)
        if size <= MOST_UNASKED_BYTES:
            self.reader.button.click()

    def _show_reading(self, history: pd.DataFrame, findings: pd.DataFrame | None) -> None:
        assert self.run is not None
        self._history, self.findings, steps = history, findings, self.run.steps
        self.verdict.show(*_in_words(steps, findings))
        good = self._verdict.get("newest_good_step")
        self.back.description = f"Open step {good or 0:,}"
        self.restart.value = escape(f"Restart from {self._verdict.get('newest_good')}")
        set_visible(self._way_back, good is not None)
        set_visible(self.reader, findings is None or self._sample)
        self.exporter.offer(findings is not None)
        bad = steps[steps["verdict"] == "error"]
        self.verdicts.rule_out(dict(zip(bad["path"], bad["reason"], strict=True)))
        self.steps.draw(lambda: _listed(steps))
        self.others.clear()
        if findings is not None and any(one not in findings.attrs["verdict"] for one in findings["message"]):
            self.others.draw(lambda: findings[["severity", "step", "layer", "message"]])
        self._offer_rows(history)
        self._follow_ticks()
        self._draw()

    def _offer_rows(self, history: pd.DataFrame) -> None:
        layers = history.loc[history["expert"].notna(), "layer"].astype(str).unique()
        options = (*EVERY_LAYER.items(), *((f"experts of layer {layer}", layer) for layer in layers))
        if options != tuple(self.rows.options):
            self.rows.options = options
            self.rows.index = 0
        set_visible(self.rows, len(options) > 1)
        set_visible(self._view, not history.empty)

    def _figure(self, run: Run, history: pd.DataFrame, findings: pd.DataFrame | None) -> Figure:
        return run.plot._timeline(history, findings, self.measure.value, self.rows.value)

    def _draw(self) -> None:
        if self.run is not None:
            self.timeline.draw(partial(self._figure, self.run, self._history, self.findings))

    def _read(self) -> None:
        assert self.run is not None
        run, sample = self.run, self.extent.value

        def show_part(frames: list[pd.DataFrame]) -> None:
            history = joined(frames)
            history.attrs = frames[-1].attrs
            drawing = drawing_of(self._figure(run, history, None))
            with DRAWING:
                if run is self.run:
                    self._history = history if self.findings is None else self._history  # they are drawn together
                    self.timeline.show_now(drawing)
                    set_visible(self._view, True)

        def work(**job: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
            frames, due = [], time.monotonic() + LEAST_PAUSE
            try:
                for frame in run.iter_history(sample, **job):
                    frames.append(frame)
                    if (began := time.monotonic()) >= due:
                        show_part(frames)
                        due = began + max(LEAST_PAUSE, (time.monotonic() - began) / DRAWING_SHARE)
            except Exception:
                if frames:  # what was read before a cancel stays in view
                    show_part(frames)
                raise
            return run.history(sample), run.check(sample)

        def outcome(answer: tuple[pd.DataFrame, pd.DataFrame]) -> Outcome:
            if run is self.run:
                self._sample = sample
                self.act(self._show_reading, *answer)
                self.extent.value = False  # all that is left to ask for
            return [("info", f"Read {answer[1].attrs['read']}.")]

        self.reader.start(f"Reading the steps of {run.path}", work, outcome)

    def _ticked(self) -> pd.DataFrame:
        """Return the rows of the steps that are ticked, the oldest first."""
        return self.steps.table.frame.take(self.steps.table.ticked).sort_values("step")

    def _follow_ticks(self) -> None:
        count = len(self.steps.table.ticked)
        self.compare.disabled, self.average.disabled = count != 2, count < 2

    def _compare(self) -> None:
        earlier, later = (self._paths[step] for step in self._ticked()["step"])
        self.visit(earlier, HealthTab, lambda tab: tab.compare(later))

    def _average(self) -> None:
        ticked = self._ticked()
        *others, last = (self._paths[step] for step in ticked["step"])
        names = [f"{step:,}" for step in ticked["step"]]
        said: Outcome = [("info", f"Merge will write the average of steps {some(names, 12)}.")]
        if bad := [name for name, verdict in zip(names, ticked["verdict"], strict=True) if verdict == "error"]:
            said.append(("warning", f"The Run tab rules out {plural(len(bad), 'step')} of these: {some(bad, 12)}."))
        self.visit(last, MergeTab, lambda tab: tab.offer_average(others, said))

    def _export(self) -> None:
        assert self.run is not None
        out = self.out.use()
        work = partial(self.run.report, out, sample=self._sample, overwrite=self.overwrite.value)
        self.exporter.start(f"Writing {out}", work, lambda path: [("success", f"Wrote {path}")])

    def _visit_below(self, path: str, kind: type[Tab], prepare: Callable[[Any], object]) -> None:
        """Show a step under the timeline, for a tab that stands alone."""

        def show(checkpoint: Any) -> None:
            tab.show(checkpoint)
            prepare(tab)

        panel = Panel(caption(path), tab := kind(storage_options=self.storage_options))
        self.below.children = [panel]
        set_visible(self.below, True)
        panel.ask(lambda _: opened(path, self._hints, self.storage_options), show, f"Opening {path}")


def _in_words(steps: pd.DataFrame, findings: pd.DataFrame | None) -> tuple[Kind, str]:
    if findings is None:
        bad = int((steps["verdict"] == "error").sum())
        seen = f" The headers and the saved loss rule out {bad:,} of them." * bool(bad)
        return "warning" if bad else "info", f"There is no verdict until the {len(steps):,} steps have been read.{seen}"
    found, verdict = set(findings["severity"]), findings.attrs["verdict"]
    if "error" in found or "warning" in found:
        return "error" if "error" in found else "warning", verdict
    return "info" if findings.attrs["sampled"] else "success", verdict


def _listed(steps: pd.DataFrame) -> pd.DataFrame:
    listed = steps.assign(can_resume=steps["can_resume"].map({True: "yes", False: "no"}))[STEP_COLUMNS]
    return listed.dropna(axis=1, how="all")[::-1]
