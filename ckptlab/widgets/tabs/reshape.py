"""The Reshape tab: sliders for the degrees, and a preview of the layout that they give."""

from html import escape

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.plan import Plan
from ckptlab.widgets.chart import Chart
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import box, caption, set_visible
from ckptlab.widgets.table import Table
from ckptlab.widgets.tabs.base import Tab

# By the keyword of `reshape`: the slider's label and its stops. The saved degree is always a stop too.
SLIDERS = {
    "tp": ("Tensor parallel", (1, 2, 3, 4, 6, 8, 16)),
    "pp": ("Pipeline parallel", (*range(1, 9), 10, 12, 16, 20, 24, 32)),
    "dp": ("Data parallel", (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)),
    "zero_stage": ("ZeRO stage", (0, 1, 2, 3)),
}
UNSET = "unset"
MOST_PROBLEMS = 5


class ReshapeTab(Tab):
    """`plan` is the one on show, or None."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.sliders: dict[str, ipywidgets.SelectionSlider] = {}
        self.controls = box("sliders")
        self.heading, self.status, self.problems = caption(""), Notice(), Notice()
        self.sizes, self.transfers = Chart(), Chart()
        self.table = Table("A row for each new rank, with the bytes that it would own.")
        self.preview = box("stack", self.problems, box("pair", self.sizes, self.transfers), self.table)
        super().__init__(self.controls, box("row", self.heading, self.status), self.preview)

    def fill(self, checkpoint: Checkpoint) -> None:
        # New sliders, because one that is already drawn keeps its old range when its stops change.
        for slider in self.sliders.values():
            slider.close()
        self.sliders = {keyword: self._slider(keyword, getattr(checkpoint.topology, keyword)) for keyword in SLIDERS}
        self.controls.children = list(self.sliders.values())
        self._redraw()

    def _slider(self, keyword: str, saved: int | None) -> ipywidgets.SelectionSlider:
        label, stops = SLIDERS[keyword]
        # Unknown is not 1: until such a slider moves, the plan is asked for no degree on its axis.
        options, value = ([UNSET, *stops], UNSET) if saved is None else (sorted({*stops, saved}), saved)
        slider = ipywidgets.SelectionSlider(description=label, options=options, value=value, continuous_update=False)
        slider.observe(lambda _: self._redraw(), "value")
        return slider

    def _redraw(self) -> None:
        degrees = {keyword: slider.value for keyword, slider in self.sliders.items() if slider.value != UNSET}
        self.plan = None
        self.preview.add_class("ckptlab-stale")
        with self.status.during("Planning…"):
            self._show_plan(self.checkpoint.reshape(**degrees))
        self.preview.remove_class("ckptlab-stale")
        set_visible(self.preview, self.plan is not None)
        set_visible(self.heading, self.plan is not None)

    def _show_plan(self, plan: Plan) -> None:
        in_header = self.checkpoint.assumptions
        problems = [(row.severity, row.message) for row in plan.problems.itertuples() if row.message not in in_header]
        if (more := len(problems) - MOST_PROBLEMS) > 0:
            problems[MOST_PROBLEMS:] = [("info", f"And {more:,} more, which ck.reshape(...).problems lists.")]
        self.problems.show_all(problems)
        before, after = escape(str(self.checkpoint.topology)), escape(str(plan.topology))
        self.heading.value = (
            f"Saved layout: <b>{before}</b>. New: <b>{after}</b>. This is a preview: nothing is written."
        )
        self.sizes.show(plan.plot.rank_sizes())
        self.transfers.show(plan.plot.transfers())
        self.table.show(plan.ranks)
        self.plan = plan
