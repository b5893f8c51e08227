"""A button that runs long work on a thread, with progress, Cancel and the outcome in the page."""

import threading
import time
from collections.abc import Callable

import ipywidgets

from ckptlab.errors import CancelledError
from ckptlab.units import format_bytes
from ckptlab.widgets.notice import Kind, Notice, explain
from ckptlab.widgets.parts import box, caption, set_visible

Outcome = list[tuple[Kind, str]]

SECONDS_BETWEEN_UPDATES = 0.1


class JobPanel(ipywidgets.VBox):
    def __init__(self, verb: str, *, cancellable: bool) -> None:
        self.button = ipywidgets.Button(description=verb, button_style="primary")
        self.cancel_button = ipywidgets.Button(description="Cancel")
        self.bar = ipywidgets.FloatProgress(max=1).add_class("ckptlab-grow")
        self.amount = caption("")
        self.notice = Notice()
        self.cancelled = threading.Event()
        self.thread: threading.Thread | None = None
        self._updated = 0.0
        self.cancel_button.on_click(lambda _: self.cancelled.set())
        controls = [self.cancel_button, self.bar, self.amount] if cancellable else []
        super().__init__([box("row", self.button, *controls), self.notice])
        self.add_class("ckptlab-stack")
        self._set_running(False)

    @property
    def running(self) -> bool:
        return bool(self.button.disabled)

    def start(self, activity: str, work: Callable[[], Outcome]) -> None:
        if self.running:  # a double click arrives before the button is disabled
            return
        self.cancelled.clear()
        self.bar.value, self.amount.value = 0, ""
        self._set_running(True)
        self.notice.show("busy", activity)
        self.thread = threading.Thread(target=self._run, args=(work,), name="ckptlab-job")
        self.thread.start()

    def progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total or now - self._updated >= SECONDS_BETWEEN_UPDATES:
            self._updated = now
            self.bar.value = done / total if total else 1
            self.amount.value = f"{format_bytes(done)} of {format_bytes(total)}"

    def forget(self) -> None:
        """Clear the last outcome. A job that is still running stays in view."""
        if not self.running:
            self.notice.clear()

    def _run(self, work: Callable[[], Outcome]) -> None:
        try:
            self.notice.show_all(work())
        except CancelledError:
            self.notice.show("info", "Cancelled. No output was left.")
        except Exception as error:
            self.notice.show("error", explain(error))
        finally:
            self._set_running(False)

    def _set_running(self, running: bool) -> None:
        self.cancel_button.disabled = not running
        set_visible(self.bar, running)
        set_visible(self.amount, running)
        self.button.disabled = running
