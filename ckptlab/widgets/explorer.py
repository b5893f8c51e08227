"""The explorer: a header, and tabs that are each computed when first shown."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ipywidgets

from ckptlab import bundled
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.plan import Plan
from ckptlab.api.running import Job
from ckptlab.widgets.code import StorageOptions, hints_of
from ckptlab.widgets.header import Header
from ckptlab.widgets.job import JobStrip
from ckptlab.widgets.panel import wait_for
from ckptlab.widgets.parts import DRAWING, StyleSheet, box, set_visible
from ckptlab.widgets.tabs import TABS, Source, Tab
from ckptlab.widgets.tabs.base import opened
from ckptlab.widgets.verdicts import Verdicts

FIRST_SAMPLE = "deepspeed-zero2"  # it needs no assumption, and has every state


class Tabs(Mapping[str, Any]):
    """Each is made when first asked for: hundreds of widgets at once would make the page slow to open."""

    def __init__(self, storage_options: StorageOptions, join: Callable[[Tab], None]) -> None:
        self._storage_options, self._join = storage_options, join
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
        return iter(TABS)

    def __len__(self) -> int:
        return len(TABS)


class Explorer(ipywidgets.VBox):
    """`checkpoint` is the one on show, or None. `tabs` holds the views by title."""

    def __init__(self, source: Source | None = None, storage_options: StorageOptions = None) -> None:
        self._storage_options = storage_options
        self.checkpoint: Checkpoint | None = None
        self.strip, verdicts = JobStrip(self._in_sight), Verdicts(lambda: self.header.show_verdict())
        self.header: Header = Header(self._choose, storage_options, verdicts, self.strip)
        self.tabs = Tabs(storage_options, lambda tab: tab.join(verdicts, self.strip, self.header.point_out_hints))
        self._deck = ipywidgets.Tab(list(self.tabs.slots.values()), titles=list(self.tabs))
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
        tab = self.tabs[title]
        self._deck.selected_index = list(self.tabs).index(title)
        return tab.wait()

    def wait(self) -> None:
        """Return once all that was asked for is drawn. Jobs go on."""
        wait_for(self)

    def _choose(self, source: Source, hints: Mapping[str, Any], rescue: bool = False) -> None:
        def open_it(_: object) -> Checkpoint:
            return opened(source, hints, self._storage_options, rescue)

        path, known = (source.path, hints_of(source)) if isinstance(source, Checkpoint) else (os.fspath(source), hints)
        with DRAWING:
            self._show(None)  # the last checkpoint's numbers must never stand under this one's path
            self.header.show_choice(path, known)
            self.header.opening.ask(open_it, self._show, f"Opening {path}", self.header.show_failure)

    def _show(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        for tab in self.tabs.made.values():
            tab.reset()
        set_visible(self._deck, checkpoint is not None)
        self._fill_current_tab()
        self.header.show(checkpoint, first=self._deck)

    def _fill_current_tab(self) -> None:
        with DRAWING:
            if self.checkpoint is not None and self._deck.selected_index is not None:
                self.tabs[list(self.tabs)[self._deck.selected_index]].show(self.checkpoint)
            self.strip.refresh()

    def _in_sight(self) -> list[ipywidgets.Widget]:
        front = self.checkpoint is not None and self._deck.selected_index is not None
        return [self.header, *([self._deck.children[self._deck.selected_index]] if front else [])]

    def __repr__(self) -> str:
        return "<ckptlab explorer: run this cell in JupyterLab to see it live>"


def explore(path_or_checkpoint: Source | None = None, storage_options: StorageOptions = None) -> Explorer:
    """The explorer, opened on a checkpoint, a path or a URL, or else on a sample.

    `storage_options` go to fsspec with every URL that it reads, and never into the page.
    """
    source = bundled.samples().get(FIRST_SAMPLE) if path_or_checkpoint is None else path_or_checkpoint
    return Explorer(source, storage_options)
