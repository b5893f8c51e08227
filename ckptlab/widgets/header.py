"""The top of the explorer: where a checkpoint is chosen, and what is known of it at a glance."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab import bundled
from ckptlab.api.checking import check
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.basics.units import plural
from ckptlab.errors import DamagedError, HintError
from ckptlab.widgets.code import StorageOptions
from ckptlab.widgets.drawers import FolderBrowser, HintForm, ReportForm
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Panel, Rows, wait_for
from ckptlab.widgets.parts import box, on_enter, set_visible
from ckptlab.widgets.paths import PathField

MOST_UNFOLDED_ASSUMPTIONS = 2
DRAWERS = {
    "Browse": "Find checkpoints in a folder",
    "Hints": "Say what the files do not",
    "Report": "Export a report of this checkpoint",
}


class Header(ipywidgets.VBox):
    """One drawer at a time opens under the path. Each is made when first opened."""

    def __init__(self, on_choose: Callable[[str, Mapping[str, Any]], None], storage_options: StorageOptions) -> None:
        self._on_choose, self._storage_options = on_choose, storage_options
        self._chosen, self._hints = "", dict[str, Any]()
        self._checkpoint: Checkpoint | None = None
        self._samples = {name: str(path) for name, path in bundled.samples().items()}
        self.sample = ipywidgets.Dropdown(description="Sample", options=[("Choose…", ""), *self._samples.items()])
        self.path = PathField("Path", placeholder="A run folder, a step folder, one file or a URL")
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.toggles = {name: ipywidgets.ToggleButton(description=name, tooltip=tip) for name, tip in DRAWERS.items()}
        self.notice, self.drawer, self.damage = Notice(), box("stack"), box("stack")
        self.facts, self.verdict, self.assumptions = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self.health = Panel(self.verdict)
        self.opening = Panel(box("glance", self.facts, self.health), self.assumptions)

        self.sample.observe(self._choose_sample, "value")
        self.button.on_click(lambda _: self._submit())
        on_enter(self.path, self.button)
        for toggle in self.toggles.values():
            toggle.observe(self._toggle, "value")
        brand = ipywidgets.HTML("ckptlab").add_class("ckptlab-brand")
        top = box("row", brand, self.sample, self.path, box("row", self.button, *self.toggles.values()))
        super().__init__([top, self.notice, self.opening, self.damage, self.drawer])
        self.add_class("ckptlab-header").add_class("ckptlab-stack")
        set_visible(self.drawer, False)

    @cached_property
    def browser(self) -> FolderBrowser:
        return FolderBrowser(lambda path: self._on_choose(path, {}), self._storage_options)

    @cached_property
    def hints(self) -> HintForm:
        return HintForm(lambda hints: self._on_choose(self._chosen or self.path.use(), hints))

    @cached_property
    def report(self) -> ReportForm:
        return ReportForm(self._storage_options)

    @cached_property
    def faults(self) -> Rows:
        return Rows("All that ckptlab.check(path) finds.", "The check adds nothing to this.")

    def show_choice(self, path: str, hints: Mapping[str, Any]) -> None:
        self._chosen, self._hints = path, dict(hints)
        self.path.show(path)
        self.sample.value = path if path in self._samples.values() else ""
        self.notice.clear()
        self.opening.clear()
        for toggle in self.toggles.values():
            toggle.value = False

    def show(self, checkpoint: Checkpoint | None, first: ipywidgets.Widget) -> None:
        """The check waits until `first` is drawn, so as not to slow it."""
        self._checkpoint = checkpoint
        self.facts.value = "" if checkpoint is None else _facts(checkpoint.summary)
        self.assumptions.value = "" if checkpoint is None else _assumptions(checkpoint.assumptions)
        set_visible(self.assumptions, bool(self.assumptions.value))
        set_visible(self.damage, False)
        self.toggles["Report"].disabled = checkpoint is None
        self.health.clear()
        if checkpoint is not None:

            def checked(_: object) -> pd.DataFrame:
                wait_for(first)
                return checkpoint.check()

            self.health.ask(checked, self._show_health, "Checking…")

    def show_failure(self, error: Exception) -> None:
        """Offer what helps: the hints that the error names, or every fault."""
        path, hints = self._chosen, self._hints
        if isinstance(error, HintError):
            self.toggles["Hints"].value = True
            self.hints.show(hints, error.options)
        elif isinstance(error, DamagedError):
            self.faults.clear()
            checked = partial(check, path, hints=hints, storage_options=self._storage_options, progress=False)
            self.faults.draw(checked, "Listing the damage…")
            self.damage.children = [self.faults]
            set_visible(self.damage, True)

    def _show_health(self, findings: pd.DataFrame) -> None:
        counts = findings["severity"].value_counts()
        grave = [severity for severity in ("error", "warning") if counts.get(severity)]
        words = ", ".join(plural(counts[severity], severity) for severity in grave) or "no faults"
        self.verdict.value = _facts({"Quick check": words}, mark=grave[0] if grave else "good")

    def _toggle(self, change: Any) -> None:
        with self.notice.catching():
            name = change.owner.description
            if change.new:
                for other in self.toggles.keys() - {name}:
                    self.toggles[other].value = False
                self.drawer.children = [self._opened(name)]
            elif name == "Browse":
                self.browser.stop()
            set_visible(self.drawer, any(toggle.value for toggle in self.toggles.values()))

    def _opened(self, name: str) -> ipywidgets.Widget:
        if name == "Browse":
            self.browser.start_near("".join(self.path.use_all()))
            return self.browser
        if name == "Report" and self._checkpoint is not None:
            self.report.show(self._checkpoint)
            return self.report
        self.hints.show(self._hints)
        return self.hints

    def _choose_sample(self, change: Any) -> None:
        if change.new and change.new != self._chosen:
            self._on_choose(change.new, {})

    def _submit(self) -> None:
        with self.notice.catching():
            path = self.path.use()
            self._on_choose(path, self._hints if path == self._chosen else {})


def _facts(values: Mapping[str, str], mark: str | None = None) -> str:
    dd = f'<dd data-mark="{mark}">' if mark else "<dd>"
    items = (f"<div><dt>{escape(name)}</dt>{dd}{escape(text)}</dd></div>" for name, text in values.items())
    return f'<dl class="ckptlab-facts">{"".join(items)}</dl>'


def _assumptions(assumptions: list[str]) -> str:
    if not assumptions:
        return ""
    items = "".join(f"<li>{escape(assumption)}</li>" for assumption in assumptions)
    unfolded = " open" if len(assumptions) <= MOST_UNFOLDED_ASSUMPTIONS else ""
    return (
        f'<details class="ckptlab-notice ckptlab-warning ckptlab-assumptions"{unfolded}>'
        f"<summary>Read with {plural(len(assumptions), 'assumption')}</summary><ul>{items}</ul></details>"
    )
