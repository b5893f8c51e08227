"""The Reshape tab: sliders for the degrees, a preview of the layout that they give, and writing it."""

from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab.api.plan import Plan
from ckptlab.formats.writers import WRITERS
from ckptlab.widgets.code import call
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Panel, Plot, Rows, clear_panels
from ckptlab.widgets.parts import box, caption, card, choice, given, set_visible, switch, tick
from ckptlab.widgets.paths import PathField, suggested_output
from ckptlab.widgets.tabs.advisor import AdvisorPanel
from ckptlab.widgets.tabs.base import Tab

# By the keyword of `reshape`: the slider's label and its stops. The saved degree is always a stop too.
SLIDERS = {
    "tp": ("Tensor parallel", (1, 2, 3, 4, 6, 8, 16)),
    "pp": ("Pipeline parallel", (*range(1, 9), 10, 12, 16, 20, 24, 32)),
    "dp": ("Data parallel", (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)),
    "ep": ("Expert parallel", (1, 2, 4, 8, 16, 32, 64)),
    "zero_stage": ("ZeRO stage", (0, 1, 2, 3)),
}
UNSET = "unset"
MOST_PROBLEMS = 5
DETAILS = {"Advisor": "", "New ranks": "plan.ranks", "Stages": "plan.plot.layers()", "All problems": "plan.problems"}


class ReshapeTab(Tab):
    """`plan` is the one on show, or None."""

    def build(self) -> list[ipywidgets.Widget]:
        self.sliders: dict[str, ipywidgets.SelectionSlider] = {}
        self.controls, self.heading, self.problems = box("sliders"), caption(""), Notice()
        self.sizes, self.transfers = Plot(), Plot()
        self.preview = Panel(self.heading, self.problems, box("pair", self.sizes, self.transfers))
        self.which, self.rows, self.stages = switch(*DETAILS), Rows(none="There is no problem."), Plot()
        self.advisor = AdvisorPanel(self, self._adopt)
        self.out = PathField("Folder")
        self.format = choice("Format", {"as the source": None} | {name: name for name in WRITERS})
        self.verify, self.overwrite = tick("Compare every byte afterwards"), tick("Replace an earlier output")
        self.writer = JobPanel("Write", self._write, self.verify, self.overwrite)
        self.watch(self.which, then=self._show_details)
        self.watch(self.out, self.format, self.verify, self.overwrite)
        details = box("stack", self.which, self.advisor, self.rows, self.stages)
        writing = card("Write this layout", box("row", self.format, self.out), self.writer)
        return [self.controls, self.preview, details, writing]

    def reset(self) -> None:
        super().reset()
        self.plan: Plan | None = None
        self.overwrite.value, self.format.index = False, 0
        self.writer.forget()

    def fill(self) -> None:
        checkpoint = self.checkpoint
        self._set_sliders({keyword: getattr(checkpoint.topology, keyword) for keyword in SLIDERS})
        self.advisor.start_at(int(checkpoint.ranks["rank"].count()) or 1)
        self.out.show(suggested_output(checkpoint, "reshaped"))

    def python(self) -> list[str]:
        shown = [DETAILS[self.which.value]] if self.which.index else self.advisor.python()
        lines = ["plan.problems", "plan.plot.before_after()", "plan.plot.transfers()", *shown]
        writing = call("plan.write", self.out.path, **self._options())
        return [f"plan = {call('ck.reshape', **self._degrees())}", *dict.fromkeys(lines), f"# {writing}"]

    def _degrees(self) -> dict[str, Any]:
        return {keyword: slider.value for keyword, slider in self.sliders.items() if slider.value != UNSET}

    def _options(self) -> dict[str, Any]:
        return given(format=self.format.value, verify=self.verify.value, overwrite=self.overwrite.value)

    def _adopt(self, layout: pd.Series) -> None:
        self._set_sliders({keyword: None if pd.isna(layout[keyword]) else int(layout[keyword]) for keyword in SLIDERS})

    def _set_sliders(self, degrees: dict[str, int | None]) -> None:
        """New ones, because a slider that is already drawn keeps its old range when its stops change."""
        old, self.sliders = self.sliders, {keyword: self._slider(keyword, degrees[keyword]) for keyword in SLIDERS}
        self.controls.children = list(self.sliders.values())
        for slider in old.values():
            slider.close()
        self.watch(*self.sliders.values(), then=self._replan)
        self._replan()

    def _slider(self, keyword: str, degree: int | None) -> ipywidgets.SelectionSlider:
        label, stops = SLIDERS[keyword]
        saved = getattr(self.checkpoint.topology, keyword)
        # Unknown is not 1: until such a slider moves, the plan is asked for no degree on its axis.
        options = [UNSET] * (None in (saved, degree)) + sorted(
            stop for stop in {*stops, saved, degree} if stop is not None
        )
        value = UNSET if degree is None else degree
        return ipywidgets.SelectionSlider(description=label, options=options, value=value, continuous_update=False)

    def _replan(self) -> None:
        checkpoint, degrees = self.checkpoint, self._degrees()

        def planned(_: object) -> tuple[Plan, pd.DataFrame]:
            plan = checkpoint.reshape(**degrees)
            return plan, plan.problems

        self.plan = None
        self.sizes.expire()
        self.transfers.expire()
        self._show_details()
        self.preview.ask(planned, self._show_plan, "Planning…", failed=lambda _: clear_panels(self.preview.body))

    def _show_plan(self, answer: tuple[Plan, pd.DataFrame]) -> None:
        plan, problems = answer
        self.plan = plan
        before, after = escape(str(plan.source_topology)), escape(str(plan.topology))
        self.heading.value = f"From <b>{before}</b> to <b>{after}</b>. This is a preview: nothing is written."
        self.problems.show_all(_messages(problems[problems["code"] != "assumption"]))
        self.sizes.draw(plan.plot.before_after)
        self.transfers.draw(plan.plot.transfers)
        self._show_details()

    def _show_details(self) -> None:
        plan, which = self.plan, self.which.value
        set_visible(self.advisor, which == "Advisor")
        self.rows.clear()
        self.stages.clear()
        if plan is not None and which == "Stages":
            self.stages.draw(plan.plot.layers)
        elif plan is not None and which != "Advisor":
            self.rows.draw(lambda: plan.ranks if which == "New ranks" else plan.problems)

    def _write(self) -> None:
        """From the sliders as they stand, since the preview may lag behind them."""
        checkpoint, degrees, out, options = self.checkpoint, self._degrees(), self.out.use(), self._options()
        self.writer.start(f"Writing {out}", lambda **job: checkpoint.reshape(**degrees).write(out, **options, **job))


def _messages(problems: pd.DataFrame) -> Outcome:
    messages = [(row.severity, row.message) for row in problems.head(MOST_PROBLEMS).itertuples()]
    more = len(problems) - len(messages)
    return messages + [("info", f"And {more:,} more, under All problems.")] * bool(more)
