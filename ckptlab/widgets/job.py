"""A button that starts a job in the background, with its progress, Cancel and its outcome in the page."""

import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from ckptlab.api.running import Job, background
from ckptlab.basics.units import format_bytes, some
from ckptlab.engine.jobs import JobResult
from ckptlab.errors import CancelledError
from ckptlab.widgets.notice import Kind, Notice
from ckptlab.widgets.panel import quiet_warnings
from ckptlab.widgets.parts import DRAWING, box, caption, set_visible

Outcome = list[tuple[Kind, str]]

SECONDS_BETWEEN_UPDATES = 0.1


def written(result: JobResult) -> Outcome:
    outcome: Outcome = [("success", str(result))]
    if result.non_finite:
        outcome.append(("warning", f"There is NaN or infinity in {some(list(result.non_finite))}."))
    return outcome + [("warning", f"Assumed: {assumption}") for assumption in result.assumptions]


class JobPanel(ipywidgets.VBox):
    """`job` is the latest, or None. `beside` are options that share the button's row."""

    def __init__(self, verb: str, start: Callable[[], None], *beside: ipywidgets.Widget, stops: bool = True) -> None:
        self.button = ipywidgets.Button(description=verb, button_style="primary")
        self.cancel_button = ipywidgets.Button(description="Cancel")
        self.bar, self.amount = ipywidgets.FloatProgress(max=1).add_class("ckptlab-grow"), caption("")
        self.notice = Notice()
        self.job: Job[Any] | None = None
        self.idle = threading.Event()
        self._meter = box("row", self.cancel_button, self.bar, self.amount)
        self._updated = self.started = 0.0
        self.button.on_click(lambda _: self._click(start))
        self.cancel_button.on_click(lambda _: self.cancel())
        super().__init__([box("row", *beside, self.button), self.notice, *([self._meter] if stops else [])])
        self.add_class("ckptlab-stack")
        self._set_running(False)

    def start(self, activity: str, work: Callable[..., Any], outcome: Callable[[Any], Outcome] = written) -> None:
        """`work` takes `progress` and `cancel`, and touches no widget."""
        quiet_warnings()
        self.bar.value, self.amount.value, self.started = 0, "", time.monotonic()
        self._set_running(True)
        self.notice.show("busy", activity)
        self.job = background(work, progress=self._progress)
        self.job.on_end(lambda job: self._end(job, outcome))

    def cancel(self) -> None:
        if self.job is not None:
            self.job.cancel()

    def forget(self) -> None:
        """Clear the last outcome. A job that is still running stays in view."""
        if self.idle.is_set():
            self.notice.clear()

    def _click(self, start: Callable[[], None]) -> None:
        if self.idle.is_set():  # a double click arrives before the button is disabled
            with self.notice.catching():
                start()

    def _progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total or now - self._updated >= SECONDS_BETWEEN_UPDATES:
            self._updated, left = now, self.job and self.job.seconds_left
            self.bar.value = done / total if total else 1
            self.amount.value = f"{format_bytes(done)} of {format_bytes(total)}" + (
                f", {left:,.0f} s left" if left else ""
            )

    def _end(self, job: Job[Any], outcome: Callable[[Any], Outcome]) -> None:
        with DRAWING:
            try:
                self.notice.show_all(outcome(job.result()))
            except CancelledError:
                self.notice.show("info", "Cancelled. No output was left.")
            except Exception as error:
                self.notice.show_error(error)
            self._set_running(False)

    def _set_running(self, running: bool) -> None:
        set_visible(self._meter, running)
        self.button.disabled = running
        (self.idle.clear if running else self.idle.set)()
