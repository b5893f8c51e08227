"""The top of the explorer: where a checkpoint is chosen, and what is known of it at a glance."""

import contextlib
from collections.abc import Callable, Mapping, Set
from functools import cached_property, partial
from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab import bundled
from ckptlab.api.checking import check
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.checkpoint import open as open_checkpoint
from ckptlab.api.options import DEGREES
from ckptlab.basics.options import options_of
from ckptlab.basics.units import plural
from ckptlab.core.hints import Hints
from ckptlab.errors import CkptlabError, DamagedError
from ckptlab.widgets.code import StorageOptions
from ckptlab.widgets.drawers import FolderBrowser, HintForm, ReportForm
from ckptlab.widgets.drawers.hints import RunHints
from ckptlab.widgets.drawers.report import Damaged
from ckptlab.widgets.job import JobStrip
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Panel, Rows, wait_for
from ckptlab.widgets.parts import box, on_enter, set_visible
from ckptlab.widgets.paths import PathField
from ckptlab.widgets.verdicts import Verdict, Verdicts

MOST_UNFOLDED_ASSUMPTIONS = 2
LONGEST_HINTS = 80  # characters in the header; the drawer has them whole
HINTS = {option.name for option in options_of(Hints)}
HINTS_ALONE = HINTS - {option.name for option in DEGREES}  # in a tab, `dp` is the degree of a new layout
DRAWERS = {
    "Browse": "Find checkpoints in a folder",
    "Hints": "Say what the files do not",
    "Report": "Export a report of this checkpoint",
}


class Header(ipywidgets.VBox):
    """One drawer at a time opens under the path. Each is made when first opened."""

    def __init__(
        self,
        on_choose: Callable[..., None],
        storage_options: StorageOptions,
        verdicts: Verdicts,
        strip: JobStrip,
    ) -> None:
        self._on_choose, self._storage_options = on_choose, storage_options
        self._verdicts, self._strip = verdicts, strip
        self._chosen, self._hints, self._run_hints = "", dict[str, Any](), RunHints()
        self._hint_form: HintForm | None = None
        self._quick: Verdict | None = None
        self._checkpoint: Checkpoint | None = None
        self._samples = {name: str(path) for name, path in bundled.samples().items()}
        self._samples[bundled.run().name] = str(bundled.run())
        self.sample = ipywidgets.Dropdown(description="Sample", options=[("Choose…", ""), *self._samples.items()])
        self.path = PathField("Path", placeholder="A run folder, a step folder, one file or a URL")
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.toggles = {name: ipywidgets.ToggleButton(description=name, tooltip=tip) for name, tip in DRAWERS.items()}
        self.notice, self.drawer, self.damage = Notice(), box("stack"), box("stack")
        self.facts, self.verdict, self.assumptions = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self.health = Panel(self.verdict)
        self.opening = Panel(box("glance", self.facts, self.health), self.assumptions)

        self.opening.notice.pointers = [partial(self.point_out_hints, names=HINTS)]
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
        return FolderBrowser(self._open, self._storage_options)

    @property
    def hints(self) -> HintForm:
        if self._hint_form is None:
            self._hint_form = HintForm(lambda: self._submit(with_form=True))
            self._hint_form.form.show(self._hints)
        return self._hint_form

    @cached_property
    def report(self) -> ReportForm:
        return ReportForm(self._storage_options, self._strip)

    @cached_property
    def faults(self) -> Rows:
        return Rows("All that ckptlab.check(path) finds.", "The check adds nothing to this.")

    @cached_property
    def rescue(self) -> ipywidgets.Button:
        button = ipywidgets.Button(description="Rescue what is whole", tooltip="The files are only read")
        button.on_click(lambda _: self._on_choose(self._chosen, self._hints, rescue=True))
        return button

    def show_choice(self, path: str, hints: Mapping[str, Any]) -> None:
        self._chosen, self._hints = path, dict(hints)
        self.path.show(path)
        if self._hint_form is not None:
            self._hint_form.form.show(hints)
        self.sample.value = path if path in self._samples.values() else ""
        self.notice.clear()
        self.opening.clear()
        for toggle in self.toggles.values():
            toggle.value = False

    def show(self, checkpoint: Checkpoint | None, first: ipywidgets.Widget) -> None:
        """Show a checkpoint's facts, and check it. The check waits until `first` is drawn, so as not to slow it."""
        self._checkpoint, self._quick = checkpoint, None
        self.facts.value = "" if checkpoint is None else _facts(checkpoint.summary | _in_force(self._hints))
        self.assumptions.value = "" if checkpoint is None else _assumptions(checkpoint.assumptions)
        set_visible(self.assumptions, bool(self.assumptions.value))
        set_visible(self.damage, False)
        self.toggles["Report"].disabled = checkpoint is None
        self.health.clear()
        if checkpoint is not None:
            self._run_hints.keep(self._hints, self._chosen, checkpoint.path)

            def checked(_: object) -> pd.DataFrame:
                wait_for(first)
                return checkpoint.check()

            self.health.ask(checked, self._show_health, "Checking…")

    def show_failure(self, error: Exception) -> None:
        """List every fault of a damaged checkpoint, and offer a rescue if one would work."""
        path, hints, options = self._chosen, self._hints, self._storage_options

        def examined(_: object) -> tuple[pd.DataFrame, bool]:
            findings = check(path, hints=hints, storage_options=options, progress=False)
            with contextlib.suppress(CkptlabError):
                return findings, not open_checkpoint(path, None, hints, options, rescue=True).tensors.empty
            return findings, False

        def show(answer: tuple[pd.DataFrame, bool]) -> None:
            self.faults.show(answer[0])
            set_visible(self.rescue, answer[1])

        if isinstance(error, DamagedError):
            self.faults.clear()
            set_visible(self.rescue, False)
            self.faults.ask(examined, show, "Listing the damage…")
            self.damage.children = [self.faults, box("row", self.rescue)]
            set_visible(self.damage, True)
            self.toggles["Report"].disabled = False

    def point_out_hints(self, error: Exception, message: str, names: Set[str] = HINTS_ALONE) -> str:
        """If `error` asks for one of these hints, open the drawer at its box."""
        if not (isinstance(error, CkptlabError) and names & set(error.options)):
            return message
        self.toggles["Hints"].value = True
        return self.hints.form.point_out(error, message)

    def show_verdict(self) -> None:
        """Show the gravest thing that is known, and which check found it."""
        if self._checkpoint is None or self._quick is None:
            return
        known = filter(None, (self._verdicts.deep(self._checkpoint), self._quick))
        verdict = min(known, key=lambda one: ("error", "warning", None).index(one.gravest))
        scope = "Deep check" if verdict.is_deep else "Quick check, headers only"
        if verdict.gravest != "error" and self._verdicts.ruled_out(self._checkpoint):
            self.verdict.value = _facts({"Run check": "ruled out"}, mark="error")
        else:
            self.verdict.value = _facts({scope: verdict.words}, mark=verdict.gravest or "good")

    def _show_health(self, findings: pd.DataFrame) -> None:
        self._quick = Verdict(findings, is_deep=False)
        self.show_verdict()

    def _toggle(self, change: Any) -> None:
        with self.notice.catching():
            name = change.owner.description
            if change.new:
                for other in self.toggles.keys() - {name}:
                    self.toggles[other].value = False
                self.drawer.children = [self._opened(name)]
            elif name == "Browse":
                self.browser.stop()
            if not (is_open := any(toggle.value for toggle in self.toggles.values())):
                self.drawer.children = []
            set_visible(self.drawer, is_open)
            self._strip.refresh()

    def _opened(self, name: str) -> ipywidgets.Widget:
        if name == "Browse":
            self.browser.start_near("".join(self.path.use_all()))
            return self.browser
        if name == "Report":
            self.report.show(self._checkpoint or Damaged(self._chosen, self._hints))
            return self.report
        return self.hints

    def _choose_sample(self, change: Any) -> None:
        if change.new and change.new != self._chosen:
            self._open(change.new)

    def _submit(self, with_form: bool = False) -> None:
        with self.notice.catching():
            self._open(self.path.use(), with_form)

    def _open(self, path: str, with_form: bool = False) -> None:
        """Open a path, with the hints that are meant for it.

        Hints that were just typed go with any path. Those in force go only with the steps of their own run.
        """
        typed = self._hints if self._hint_form is None else self._hint_form.form.values
        are_meant = with_form or typed != self._hints or path == self._chosen
        self._on_choose(path, typed if are_meant else self._run_hints.of(path))


def _in_force(hints: Mapping[str, Any]) -> dict[str, str]:
    said = ", ".join(f"{name}={value!r}" for name, value in hints.items())
    return {"Hints": said[:LONGEST_HINTS] + "…" * (len(said) > LONGEST_HINTS)} if said else {}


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
