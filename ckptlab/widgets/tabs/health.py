"""The Health tab: the checks, and the difference from another checkpoint."""

import ipywidgets
import pandas as pd

from ckptlab import plots
from ckptlab.api.comparing import diff
from ckptlab.basics.units import plural
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import caption, card, on_enter
from ckptlab.widgets.paths import PathField
from ckptlab.widgets.tabs.base import Tab

NO_FINDINGS = "No fault was found."
ABOUT_DEEP = "The quick check reads headers. The deep one reads every byte, for CRCs, NaN and replicas that differ."


class HealthTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.findings = Rows("The gravest first.", NO_FINDINGS)
        self.checker = JobPanel("Deep check", self._check, caption(ABOUT_DEEP))
        self.other = PathField("Other checkpoint", placeholder="Another step, a reshape or a merge of this model")
        self.comparer = JobPanel("Compare", self._compare, self.other)
        self.change, self.differences = Plot(), Rows("A row for each tensor.")
        on_enter(self.other, self.comparer.button)
        return [
            card("Is it sound?", self.findings, self.checker),
            card("How does it differ from another?", self.comparer, self.change, self.differences),
        ]

    def reset(self) -> None:
        super().reset()
        self._deep, self._compared = False, ""
        for job in (self.checker, self.comparer):
            job.cancel()
            job.forget()

    def fill(self) -> None:
        self.findings.draw(self.checkpoint.check, "Checking the headers…")

    def python(self) -> list[str]:
        check = "ck.check(deep=True)" if self._deep else "ck.check()"
        if not self._compared:
            return [check]
        comparing = f"changes = ckptlab.diff(ck, {self.opening_like(self._compared)})"
        return [check, comparing, "from ckptlab import plots", "plots.diff_by_layer(changes)"]

    def _check(self) -> None:
        checkpoint = self.checkpoint

        def show(findings: pd.DataFrame) -> None:
            self._deep = True
            self.findings.draw(lambda: findings)

        def outcome(findings: pd.DataFrame) -> Outcome:
            if checkpoint is not self._checkpoint:
                return []
            self.act(show, findings)
            errors = int((findings["severity"] == "error").sum())
            return [("error" if errors else "success", f"The deep check found {plural(errors, 'error')}.")]

        self.checker.start(f"Checking {checkpoint.path}", lambda **job: checkpoint.check(deep=True, **job), outcome)

    def _compare(self) -> None:
        checkpoint, path = self.checkpoint, self.other.use()

        def show(changes: pd.DataFrame) -> None:
            self._compared = path
            self.change.draw(lambda: plots.diff_by_layer(changes))
            self.differences.draw(lambda: changes)

        def outcome(changes: pd.DataFrame) -> Outcome:
            if checkpoint is not self._checkpoint:
                return []
            self.act(show, changes)
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in changes["kind"].value_counts().items() if count)
            return [("info", f"{plural(len(changes), 'tensor')}: {kinds}.")]

        self.change.clear()
        self.differences.clear()
        self.comparer.start(
            f"Comparing with {path}", lambda **job: diff(checkpoint, self.open_like(checkpoint, path), **job), outcome
        )
