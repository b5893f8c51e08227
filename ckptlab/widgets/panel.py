"""Parts of the page that are computed on a thread, where only the newest question's answer is ever shown."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape, unescape
from typing import NamedTuple, TypeVar

import ipywidgets
import pandas as pd
import plotly.graph_objects as go

from ckptlab.analysis.shards import Shards
from ckptlab.errors import CkptlabWarning
from ckptlab.plots.style import take_notes
from ckptlab.widgets.chart import Chart
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import DRAWING, box, caption, descendants, heading, set_visible
from ckptlab.widgets.table import TableWidget

T = TypeVar("T")

MOST_AT_ONCE = 2  # a new question need not wait for one stale answer, and a held key cannot fill the memory
TOP_MARGIN = 28  # pixels, for plotly's buttons
IS_QUIET = ContextVar("is_quiet", default=False)


class Panel(ipywidgets.VBox):
    """Its children show an answer. They are dimmed while the next is computed, and hidden if it fails."""

    def __init__(self, *children: ipywidgets.Widget) -> None:
        self.notice, self.body = Notice(), box("stack", *children)
        self.threads: list[threading.Thread] = []
        self._superseded = threading.Event()
        self._turns = threading.Semaphore(MOST_AT_ONCE)
        super().__init__([self.notice, self.body])
        self.add_class("ckptlab-panel")
        self.clear()

    def ask(
        self,
        compute: Callable[[threading.Event], T],
        show: Callable[[T], object],
        activity: str = "Working…",
        failed: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run `compute` on a thread, and then `show` its answer or call `failed`.

        `compute` touches no widget. Its event is set once the answer is no longer wanted.
        """
        with DRAWING:
            self.expire()
            self._superseded = threading.Event()
            self.notice.show("busy", activity)
            set_visible(self, True)
            arguments = (compute, show, failed, self._superseded)
            thread = threading.Thread(target=self._answer, args=arguments, name="ckptlab-panel", daemon=True)
            self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]
            thread.start()

    def expire(self) -> None:
        """Dim what is on show, and drop any answer that is on its way."""
        with DRAWING:
            self._superseded.set()
            self.add_class("ckptlab-stale")

    def clear(self) -> None:
        """Show nothing, and drop any answer that is on its way."""
        with DRAWING:
            self._superseded.set()
            self.notice.clear()
            self._settle(answered=False)
            set_visible(self, False)

    def _answer(
        self,
        compute: Callable[[threading.Event], T],
        show: Callable[[T], object],
        failed: Callable[[Exception], object] | None,
        superseded: threading.Event,
    ) -> None:
        try:
            with self._turns, quiet_warnings():
                if superseded.is_set():
                    return
                answer = compute(superseded)
            with DRAWING, quiet_warnings():
                if not superseded.is_set():
                    self.notice.clear()
                    show(answer)
                    self._settle(answered=True)
        except Exception as error:
            with DRAWING:
                if not superseded.is_set():
                    self.notice.show_error(error)
                    if failed is not None:
                        failed(error)
                    self._settle(answered=False)

    def _settle(self, answered: bool) -> None:
        set_visible(self.body, answered)
        (self.remove_class if answered else self.add_class)("ckptlab-blank")
        self.remove_class("ckptlab-stale")


class _OnAQuietThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return IS_QUIET.get() and issubclass(category, CkptlabWarning)


class _ShownInThePage(Warning, metaclass=_OnAQuietThread):
    """As the category of a filter, it matches our warnings inside `quiet_warnings` and nowhere else."""


@contextmanager
def quiet_warnings() -> Iterator[None]:
    """Drop this thread's warnings, which the page shows. `catch_warnings` would hide those of the user's cells too."""
    warnings.simplefilter("ignore", _ShownInThePage)
    token = IS_QUIET.set(True)
    try:
        yield
    finally:
        IS_QUIET.reset(token)


def clear_panels(widget: ipywidgets.Widget) -> None:
    for panel in descendants(widget):
        if isinstance(panel, Panel):
            panel.clear()


def wait_for(widget: ipywidgets.Widget) -> None:
    """Return once every panel in `widget` has its answer. One answer may ask for others."""
    while True:
        with DRAWING:
            panels = (one for one in descendants(widget) if isinstance(one, Panel))
            running = [thread for panel in panels for thread in panel.threads if thread.is_alive()]
        if not running:
            return
        running[0].join()


class Drawing(NamedTuple):
    title: str
    subtitle: str
    notes: list[str]
    spec: str  # empty if there is nothing to draw


class Plot(Panel):
    """A figure whose words are in the page, where they wrap: plotly would clip them in a narrow window."""

    def __init__(self, *, notes: bool = True) -> None:
        self.title, self.subtitle, self.chart, self.notes = heading(""), caption(""), Chart(), ipywidgets.HTML()
        super().__init__(self.title, self.subtitle, self.chart, *([self.notes] if notes else []))
        self.add_class("ckptlab-plot")

    def draw(self, figure: Callable[[], go.Figure], activity: str = "Drawing…") -> None:
        self.ask(lambda _: drawing_of(figure()), self.show, activity)

    def show_now(self, drawing: Drawing) -> None:
        """Replace what is on show, and any answer that is on its way, without dimming it first."""
        self._superseded.set()
        self.notice.clear()
        self.show(drawing)
        self._settle(answered=True)

    def show(self, drawing: Drawing) -> None:
        self.title.value, self.subtitle.value = escape(drawing.title), escape(drawing.subtitle)
        self.notes.value = notes_list(drawing.notes)
        self.chart.spec = drawing.spec
        set_visible(self.chart, bool(drawing.spec))


def drawing_of(figure: go.Figure) -> Drawing:
    notes, layout = take_notes(figure), figure.layout
    title, subtitle = unescape(layout.title.text or ""), unescape(layout.title.subtitle.text or "")
    layout.height -= layout.margin.t - TOP_MARGIN
    layout.title, layout.margin.t = None, TOP_MARGIN
    return Drawing(title, subtitle, notes, figure.to_json() if figure.data else "")


def notes_list(notes: list[str]) -> str:
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return items and f'<ul class="ckptlab-notes">{items}</ul>'


class Rows(Panel):
    """A frame; or, if it has no rows, a sentence that says what that means."""

    def __init__(self, about: str = "", none: str = "There are no rows.") -> None:
        self.table, self.none = TableWidget(about), caption(none)
        super().__init__(self.table, self.none)

    def draw(self, frame: Callable[[], pd.DataFrame | Shards], activity: str = "Working…") -> None:
        self.ask(lambda _: frame(), self.show, activity)

    def show(self, frame: pd.DataFrame | Shards) -> None:
        self.table.show(frame)
        set_visible(self.table, len(frame) > 0)
        set_visible(self.none, len(frame) == 0)
