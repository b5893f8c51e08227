"""The Health tab: the checks, and the difference from another checkpoint."""

from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab import plots
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.comparing import diff
from ckptlab.basics.options import TEXT, Option
from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.widgets.code import Name, call
from ckptlab.widgets.form import Form
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import caption, card, choice, given, on_enter
from ckptlab.widgets.paths import PathField
from ckptlab.widgets.tabs.base import Tab

NO_FINDINGS = {False: "No fault was found in the headers.", True: "No fault was found in any byte."}
ABOUT_DEEP = "The quick check reads headers. The deep one reads every byte, for CRCs, NaN and replicas that differ."
BEST_WEIGHTS = "most precise weights"
STATE = Option("state", TEXT, "The state to compare.")


class Findings(Rows):
    """A check's rows, under its answer to whether the step can resume."""

    def __init__(self) -> None:
        super().__init__("The gravest first.")
        self.resume = caption("")
        self.body.children = (self.resume, *self.body.children)

    def show(self, frame: pd.DataFrame) -> None:
        self.resume.value = escape(frame.attrs["resume"])
        super().show(frame)


class HealthTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.findings = Findings()
        self.checker = JobPanel("Deep check", self._check, caption(ABOUT_DEEP))
        self.other = PathField("Other checkpoint", placeholder="Another step, a reshape or a merge of this model")
        self.state = choice("State", {BEST_WEIGHTS: None})
        self.form = Form([STATE], own={"state": self.state})
        self.comparer = JobPanel("Compare", self._compare, self.other, self.state)
        self.change, self.differences = Plot(), Rows("A row for each tensor.")
        on_enter(self.other, self.comparer.button)
        return [
            card("Is it sound?", self.checker, self.findings),
            card("How does it differ from another?", self.comparer, self.change, self.differences, self.form),
        ]

    def reset(self) -> None:
        super().reset()
        self._deep, self._comparing = False, ""

    def fill(self) -> None:
        states = dict.fromkeys(tensor.state for tensor in self.checkpoint._index.table.tensors)
        self.state.options = [(BEST_WEIGHTS, None), *((state, state) for state in states)]
        self.state.index = 0
        self._list_findings()

    def python(self) -> list[str]:
        check = "ck.check(deep=True)" if self._deep else "ck.check()"
        if not self._comparing:
            return [check]
        return [check, f"changes = {self._comparing}", "from ckptlab import plots", "plots.diff_by_layer(changes)"]

    def compare(self, other: str) -> None:
        """Start a comparison with another checkpoint."""
        self.other.show(other)
        self.comparer.button.click()

    def _list_findings(self) -> None:
        checkpoint, deep = self.checkpoint, self.verdicts.deep(self.checkpoint)
        self._deep = deep is not None
        self.findings.none.value = escape(NO_FINDINGS[self._deep])
        self.findings.draw(lambda: checkpoint.check() if deep is None else deep.findings, "Checking the headers…")

    def _check(self) -> None:
        checkpoint = self.checkpoint

        def outcome(findings: pd.DataFrame) -> Outcome:
            verdict = self.verdicts.keep(checkpoint, findings)
            if self._checkpoint is not None and self.verdicts.deep(self._checkpoint) is verdict:
                self.act(self._list_findings)
            return [(verdict.gravest or "success", f"The deep check found {verdict.words}.")]

        self.checker.start(f"Checking {checkpoint.path}", lambda **job: checkpoint.check(deep=True, **job), outcome)

    def _compare(self) -> None:
        checkpoint, path, state = self.checkpoint, self.other.use(), self.state.value
        compared = (state,) if state else (WEIGHT, MASTER)
        unread = [one for _, one in self.state.options if one and one not in compared]

        def work(**job: Any) -> tuple[Checkpoint, pd.DataFrame]:
            other = self.open_like(checkpoint, path)
            return other, diff(checkpoint, other, state, **job)

        def show(changes: pd.DataFrame) -> None:
            self._comparing = call("ckptlab.diff", Name("ck"), Name(self.opening_like(path)), **given(state=state))
            self.change.draw(lambda: plots.diff_by_layer(changes))
            self.differences.draw(lambda: changes)

        def outcome(answer: tuple[Checkpoint, pd.DataFrame]) -> Outcome:
            other, changes = answer
            if checkpoint is self._checkpoint:
                self.act(show, changes)
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in changes["kind"].value_counts().items() if count)
            scope = f"Compared only the {state or BEST_WEIGHTS}" + f", not {some(unread)}" * bool(unread)
            said = f"{plural(len(changes), 'tensor')}: {kinds}. {scope}."
            sides: Outcome = [("info", f"{said}\na is {checkpoint.path}\nb is {other.path}")]
            assumed = {"a": checkpoint._view.assumed(compared), "b": other._view.assumed(compared)}
            return sides + [("warning", f"Assumed of {side}: {text}") for side in assumed for text in assumed[side]]

        self.change.clear()
        self.differences.clear()
        self.comparer.start(f"Comparing {checkpoint.path} with {path}", work, outcome)
