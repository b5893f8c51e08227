"""The explorer: a header, and tabs that are each computed when first shown."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ipywidgets

from ckptlab import bundled
from ckptlab.api.background import Job
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.plan import Plan
from ckptlab.api.step_names import run_around
from ckptlab.errors import CkptlabError
from ckptlab.widgets.code import StorageOptions, hints_of
from ckptlab.widgets.header import Header
from ckptlab.widgets.job import JobStrip
from ckptlab.widgets.panel import wait_for
from ckptlab.widgets.parts import DRAWING, StyleSheet, box, set_visible
from ckptlab.widgets.tabs import TABS, RunTab, Source, Tab
from ckptlab.widgets.tabs.base import opened
from ckptlab.widgets.verdicts import Verdicts

FIRST_SAMPLE = "deepspeed-zero2"  # it needs no assumption, and has every state
RUN = "Run"  # the one tab that shows no single checkpoint


class Tabs(Mapping[str, Any]):
    """The tabs, by title.

    Each is made when first asked for: hundreds of widgets at once would make the page slow to open.
    """

    def __init__(self, storage_options: StorageOptions, join: Callable[[Tab], None]) -> None:
        self._storage_options, self._join = storage_options, join
        self.has_run = False
        self.made: dict[str, Tab] = {}
        self.slots = {title: box("stack") for title in TABS}

    def __getitem__(self, title: str) -> Any:
        with DRAWING:
            if title not in self.made:
                self.made[title] = TABS[title](storage_options=self._storage_options)
                self._join(self.made[title])
                self.slots[title].children = [self.made[title]]
            return self.made[title]

    def __iter__(self) -> Iterator[str]:
        return (title for title in TABS if title != RUN or self.has_run)

    def __len__(self) -> int:
        return len(list(iter(self)))


class Explorer(ipywidgets.VBox):
    """The whole explorer. `checkpoint` is the one on show, or None. `tabs` holds the views by title."""

    def __init__(self, source: Source | None = None, storage_options: StorageOptions = None) -> None:
        self._storage_options = storage_options
        self.checkpoint: Checkpoint | None = None
        self._run: tuple[str, Mapping[str, Any]] | None = None  # its folder, and the hints for its steps
        self.strip, verdicts = JobStrip(self._in_sight), Verdicts(lambda: self.header.show_verdict())
        self.header: Header = Header(self._choose, storage_options, verdicts, self.strip)
        self.tabs = Tabs(storage_options, lambda tab: self._join(tab, verdicts))
        self._deck = ipywidgets.Tab(list(self.tabs.slots.values()), titles=list(TABS))
        self._deck.observe(lambda _: self._fill_current_tab(), "selected_index")
        super().__init__([StyleSheet(), self.header, self.strip, self._deck])
        self.add_class("ckptlab").add_class("ckptlab-explorer")
        self._show(None)
        if source is not None:
            self.load(source)

    @property
    def plan(self) -> Plan | None:
        """The one that the Reshape tab shows."""
        return self.tabs["Reshape"].plan

    @property
    def job(self) -> Job[Any] | None:
        """The merge, average or write that was started last."""
        writers = [self.tabs[title].writer for title in ("Merge", "Reshape") if title in self.tabs.made]
        return max(writers, key=lambda writer: writer.started).job if writers else None

    def load(self, source: Source, hints: Mapping[str, Any] | None = None) -> None:
        """Show another checkpoint, and return once it is drawn. If it does not open, the header says why."""
        self._choose(source, hints or {})
        self.wait()

    def select(self, title: str) -> Any:
        """Bring a tab to the front, and return it once it is drawn."""
        if title == RUN and self._run is None:
            raise CkptlabError("What is open is no run of several steps. Open the folder that holds the steps.")
        tab = self.tabs[title]
        self._deck.selected_index = list(TABS).index(title)
        return tab.wait()

    def wait(self) -> None:
        """Return once all that was asked for is drawn. Jobs go on."""
        wait_for(self)

    def _join(self, tab: Tab, verdicts: Verdicts) -> None:
        tab.join(verdicts, self.strip, self.header.point_out_hints)
        if isinstance(tab, RunTab):
            tab.visit = self._visit

    def _choose(
        self, source: Source, hints: Mapping[str, Any], rescue: bool = False, then: Callable[[], object] = str
    ) -> None:
        """Open a checkpoint, and find its run. That is shown even if the checkpoint does not open."""
        path, known = (source.path, hints_of(source)) if isinstance(source, Checkpoint) else (os.fspath(source), hints)
        run: str | None = None

        def open_it(_: object) -> Checkpoint:
            nonlocal run
            run = run_around(path, self._storage_options)
            checkpoint = opened(source, hints, self._storage_options, rescue)
            if run != path:  # one rank's file, or a link such as `latest`, stands for its step
                run = run_around(checkpoint.path, self._storage_options)
            return checkpoint

        def show(checkpoint: Checkpoint | None) -> None:
            self._run = None if run is None else (run, dict(known))
            # The run's own folder is listed anew, as it may have gained steps. From step to step, the tab stays.
            if RUN in self.tabs.made and (run == path or self._run != self.tabs[RUN].source):
                self.tabs[RUN].reset()
            self._show(checkpoint)

        def succeeded(checkpoint: Checkpoint) -> None:
            show(checkpoint)
            then()

        def failed(error: Exception) -> None:
            show(None)
            self.header.show_failure(error)

        with DRAWING:
            self._run = None
            self._show(None)  # the last checkpoint's numbers must never stand under this one's path
            self.header.show_choice(path, known)
            self.header.opening.ask(open_it, succeeded, f"Opening {path}", failed)

    def _visit(self, path: str, kind: type[Tab], prepare: Callable[[Any], object]) -> None:
        """Open a step of the run, bring a tab to the front, and hand that to `prepare`."""

        def then() -> None:
            self._deck.selected_index = list(TABS.values()).index(kind)
            prepare(self.tabs[self._front])

        self._choose(path, self._run[1] if self._run else {}, then=then)

    def _show(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint, self.tabs.has_run = checkpoint, self._run is not None
        for title in self.tabs.made.keys() - {RUN}:
            self.tabs[title].reset()
        for name, is_absent in (("run", self._run is None), ("checkpoint", checkpoint is None)):
            (self._deck.add_class if is_absent else self._deck.remove_class)(f"ckptlab-no-{name}")
        if self._run is not None and checkpoint is None:
            self._deck.selected_index = list(TABS).index(RUN)
        elif self._run is None and checkpoint is not None and self._front == RUN:
            self._deck.selected_index = 0
        set_visible(self._deck, self._has_tabs)
        self._fill_current_tab()
        self.header.show(checkpoint, first=self._deck)

    @property
    def _front(self) -> str:
        return list(TABS)[self._deck.selected_index or 0]

    @property
    def _has_tabs(self) -> bool:
        return self.checkpoint is not None or self._run is not None

    def _fill_current_tab(self) -> None:
        with DRAWING:
            if self._front == RUN and self._run is not None:
                self.tabs[RUN].show_run(*self._run)
            elif self._front != RUN and self.checkpoint is not None:
                self.tabs[self._front].show(self.checkpoint)
            self.strip.refresh()

    def _in_sight(self) -> list[ipywidgets.Widget]:
        return [self.header, *([self.tabs.slots[self._front]] if self._has_tabs else [])]

    def __repr__(self) -> str:
        return "<ckptlab explorer: run this cell in JupyterLab to see it live>"


def explore(path_or_checkpoint: Source | None = None, storage_options: StorageOptions = None) -> Explorer:
    """The explorer, opened on a checkpoint, a path or a URL, or else on a sample.

    `storage_options` go to fsspec with every URL that it reads, and never into the page.
    """
    source = bundled.samples().get(FIRST_SAMPLE) if path_or_checkpoint is None else path_or_checkpoint
    return Explorer(source, storage_options)
