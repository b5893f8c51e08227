"""Jobs in the page: the button that starts one, its progress and outcome, and the strip that keeps it in view."""

import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from ckptlab.api.background import Job, background
from ckptlab.basics.units import format_bytes, some
from ckptlab.engine.jobs import JobResult
from ckptlab.errors import CancelledError
from ckptlab.storage.urls import without_secrets
from ckptlab.widgets.notice import Kind, Notice
from ckptlab.widgets.panel import Panel, quiet_warnings
from ckptlab.widgets.parts import DRAWING, box, caption, descendants, heading, set_visible

Outcome = list[tuple[Kind, str]]

SECONDS_BETWEEN_UPDATES = 0.1
SECONDS_BETWEEN_KEYS = 0.25  # a path is tried once its typing pauses


def written(result: JobResult) -> Outcome:
    """Say what was written, what was not cast, and what casts doubt on it."""
    outcome: Outcome = [("warning" if result.non_finite else "success", str(result))]
    if result.non_finite:
        outcome.append(("warning", f"There is NaN or infinity in {some(list(result.non_finite))}."))
    cautions = [*result.cautions, *(f"Assumed: {assumption}" for assumption in result.assumptions)]
    return outcome + [("warning", text) for text in cautions]


class JobStatus(ipywidgets.VBox):
    """A job's progress and Cancel while it runs, and then its outcome."""

    def __init__(self, on_change: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.notice, self.cancel_button = Notice(), ipywidgets.Button(description="Cancel")
        self.bar, self.amount = ipywidgets.FloatProgress(max=1).add_class("ckptlab-grow"), caption("")
        self.job: Job[Any] | None = None
        self.idle = threading.Event()
        self._on_change, self._on_end, self._updated = on_change, on_end, 0.0
        self._meter = box("row", self.cancel_button, self.bar, self.amount)
        self.cancel_button.on_click(lambda _: self.job and self.job.cancel())
        super().__init__([self.notice, self._meter])
        self.add_class("ckptlab-stack").add_class("ckptlab-status")
        set_visible(self._meter, False)
        self.idle.set()

    def run(self, activity: str, work: Callable[..., Any], outcome: Callable[[Any], Outcome]) -> None:
        self.bar.value, self.amount.value = 0, ""
        self.idle.clear()
        self._on_change()
        set_visible(self._meter, True)
        self.notice.show("busy", activity)
        self.job = background(quiet_warnings()(work), progress=self._progress)
        self.job.on_end(lambda job: self._end(job, outcome))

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
            set_visible(self._meter, False)
            self._on_end()
            self._on_change()
            self.idle.set()

    @property
    def is_running(self) -> bool:
        return not self.idle.is_set() and (self.job is None or self.job.status == "running")


class JobStrip(ipywidgets.VBox):
    """Shows each job whose own place is out of sight. An outcome stays until it has been seen there, or is dismissed.

    `in_sight` gives the parts of the page that are on show.
    """

    def __init__(self, in_sight: Callable[[], list[ipywidgets.Widget]]) -> None:
        self._in_sight = in_sight
        self._lines: dict[JobStatus, ipywidgets.Box] = {}
        super().__init__()
        self.add_class("ckptlab-stack").add_class("ckptlab-jobs")
        self.refresh()

    def add(self, title: str, status: JobStatus) -> None:
        dismiss = ipywidgets.Button(description="Dismiss")
        dismiss.on_click(lambda _: self._dismiss(status))
        self._lines[status] = box("job", heading(without_secrets(title)), status, dismiss)

    def refresh(self) -> None:
        with DRAWING:
            seen = {one for part in self._in_sight() for one in descendants(part)} if self._lines else set()
            self._lines = {one: line for one, line in self._lines.items() if one.is_running or one not in seen}
            for status, line in self._lines.items():
                set_visible(line.children[-1], not status.is_running)
            self.children = [line for status, line in self._lines.items() if status not in seen]
            set_visible(self, bool(self.children))

    def _dismiss(self, status: JobStatus) -> None:
        with DRAWING:
            self._lines.pop(status, None)
            self.refresh()


class JobPanel(ipywidgets.VBox):
    """A button that starts a job. `job` is the latest, or None. `beside` are options that share the button's row.

    While `objection` gives a reason against the job, a click asks first. `refusal` says why the job would be refused.
    """

    def __init__(self, verb: str, start: Callable[[], None], *beside: ipywidgets.Widget) -> None:
        self.button = ipywidgets.Button(description=verb, button_style="primary")
        self.anyway_button = ipywidgets.Button(description=f"{verb} anyway")
        self.objection: Callable[[], str] = str
        self.strip: JobStrip | None = None
        self.job: Job[Any] | None = None
        self.started, self._is_possible = 0.0, True
        self.refusal, self._is_refused = Panel(), False
        self._trial: Callable[[], object] | None = None
        self.status = JobStatus(self._follow, self._try_again)
        self.button.on_click(lambda _: self._click(start, insists=False))
        self.anyway_button.on_click(lambda _: self._click(start, insists=True))
        self._controls, self._question = box("row", *beside, self.button), box("row", self.anyway_button)
        super().__init__([self._controls, self.status, self.refusal, self._question])
        self.add_class("ckptlab-stack")
        set_visible(self._question, False)

    @property
    def notice(self) -> Notice:
        return self.status.notice

    @property
    def idle(self) -> threading.Event:
        return self.status.idle

    def start(self, activity: str, work: Callable[..., Any], outcome: Callable[[Any], Outcome] = written) -> None:
        """Start `work` in the background. It takes `progress` and `cancel`, and touches no widget."""
        self.refusal.clear()
        objection, self.started = self.objection(), time.monotonic()

        def doubted(result: Any) -> Outcome:
            said: Outcome = [("warning" if kind == "success" else kind, text) for kind, text in outcome(result)]
            return [*said, ("error", objection)]

        self.let_go()
        if self.strip is not None:
            self.strip.add(activity, self.status)
        self.status.run(activity, work, doubted if objection else outcome)
        self.job = self.status.job

    def offer(self, is_possible: bool) -> None:
        """Disable the button for as long as the job is known to be impossible."""
        self._is_possible = is_possible
        self._follow()

    def vet(self, trial: Callable[[], object] | None) -> None:
        """Follow a change of the form. `trial` raises what the job would; it writes nothing, and touches no widget."""
        self._trial = trial
        self.forget()
        self._try(SECONDS_BETWEEN_KEYS)

    def _try(self, pause: float = 0) -> None:
        if (trial := self._trial) is None or self.status.is_running:
            self._accept()
        else:
            self.refusal.ask(lambda stale: stale.wait(pause) or trial(), self._accept, "Checking…", self._refuse)

    def _try_again(self) -> None:
        """Try the job after one has ended, and hold the button back meanwhile: its output may now be in the way."""
        self._is_refused = True
        self._try()

    def _accept(self, _: object = None) -> None:
        self._is_refused = False
        self.refusal.clear()
        self._follow()

    def _refuse(self, error: Exception) -> None:
        self._is_refused, job, notice = True, self.status.job, self.refusal.notice
        if notice.value == self.notice.value:  # the job has just said so itself
            self.refusal.clear()
        elif job is not None and job.status == "finished":  # its own output is in the way, which is no fault
            notice.show("info", f"Before another: {notice.pointed_out(error)}")
        set_visible(self._question, False)
        self._follow()

    def forget(self) -> None:
        """Clear the last outcome. A job that is still running stays in view."""
        if self.idle.is_set():
            self.let_go()

    def let_go(self) -> None:
        """Make room for another job. The last goes on in the strip, unless its outcome has been seen."""
        set_visible(self._question, False)
        if self.status.job is None:
            self.notice.clear()
            return
        old, self.status = self.status, JobStatus(self._follow, self._try_again)
        self.notice.pointers, old.notice.pointers = old.notice.pointers, []
        self.children = [self._controls, self.status, self.refusal, self._question]
        self._follow()

    def _click(self, start: Callable[[], None], insists: bool) -> None:
        with DRAWING:
            # Enter comes here even if the button is disabled. It may bring what lifts a refusal, so the job decides.
            if not self.idle.is_set() or not self._is_possible:
                return
            self.let_go()
            with self.notice.catching():
                if not insists and (objection := self.objection()):
                    self.notice.show("warning", objection)
                    set_visible(self._question, True)
                else:
                    start()
            if self.status.job is None:
                self._try()

    def _follow(self) -> None:
        self.button.disabled = self.status.is_running or self._is_refused or not self._is_possible
        if self.strip is not None:
            self.strip.refresh()
