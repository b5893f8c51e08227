"""The part of the Reshape tab that holds a layout's memory to the GPU's, and ranks the layouts for some GPUs."""

from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab import plots
from ckptlab.analysis.layouts import USUAL_FIGURES
from ckptlab.api.options import LAYOUTS_OPTIONS, STEP_SETTINGS
from ckptlab.api.plan import Plan
from ckptlab.widgets.code import call
from ckptlab.widgets.form import Form
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import box, field, on_enter
from ckptlab.widgets.tabs.base import Tab

USUAL_GPU = "80GB"
OF_THE_RANKING = ("gpus", "illegal")


class AdvisorPanel(ipywidgets.VBox):
    """A plan's memory in training, and a ranking of other layouts.

    One form serves both the plan's memory and the ranking, so that the two agree.
    """

    def __init__(self, tab: Tab, on_pick: Callable[[pd.Series], None]) -> None:
        self._tab, self._on_pick = tab, on_pick
        self.gpus, self.button = field("GPUs"), ipywidgets.Button(description="Suggest layouts")
        self.form = Form([*LAYOUTS_OPTIONS, *STEP_SETTINGS], own={"gpus": self.gpus})
        self.held, self.plot = Plot(), Plot()
        self.rows = Rows("The best first. Click one to preview it.", "No layout is legal.")
        self.button.on_click(lambda _: tab.act(self._suggest))
        self.rows.table.on_pick(lambda row: tab.act(self._pick, row))
        on_enter(self.gpus, self.button)
        tab.watch(*(one for one in self.form.fields.values() if one is not self.gpus), then=self._refresh)
        tab.watch(self.gpus)
        super().__init__([self.form, self.held, box("row", self.gpus, self.button), self.rows, self.plot])
        self.add_class("ckptlab-stack")

    def reset(self) -> None:
        self._plan: Plan | None = None
        self._picked: pd.Series | None = None
        self._is_asked = False

    def fill(self) -> None:
        """Start from the saved figures. Those that have to be assumed stand in their boxes, to be seen."""
        checkpoint, saved = self._tab.checkpoint, self._tab.saved_settings()
        assumed = {name: usual for name, usual in USUAL_FIGURES.items() if saved[name] is None}
        self.form.say_saved(saved)
        self.form.show(assumed | {"gpus": int(checkpoint.ranks["rank"].count()) or 1, "gpu_memory": USUAL_GPU})

    def python(self) -> list[str]:
        ranking = [call(name, **self.form.values) for name in ("ck.layouts", "ck.plot.layouts")]
        return [call("plan.plot.memory", **self._settings()), *ranking * self._is_asked]

    def show_memory(self, plan: Plan | None) -> None:
        self._plan = plan
        settings = self._settings()
        if plan is None:
            self.held.expire()
        else:
            self.held.draw(lambda: plan.plot.memory(**settings))

    def _settings(self) -> dict[str, Any]:
        """Return the settings for the plan's memory.

        A picked layout brings its own number of micro-batches, which keeps the global batch.
        """
        settings = {name: value for name, value in self.form.values.items() if name not in OF_THE_RANKING}
        row, plan = self._picked, self._plan
        if row is not None and plan and all(row[axis] == getattr(plan.topology, axis) for axis in ("tp", "pp", "dp")):
            settings["accumulation"] = int(row["accumulation"])
        return settings

    def _pick(self, row: pd.Series) -> None:
        self._picked = None if pd.isna(row["accumulation"]) else row
        self._on_pick(row)

    def _refresh(self) -> None:
        self._picked = None
        self.show_memory(self._plan)
        if self._is_asked:
            self._suggest()

    def _suggest(self) -> None:
        checkpoint, asked, self._is_asked = self._tab.checkpoint, self.form.values, True
        asked.setdefault("gpus", 0)  # which is refused in words
        self.plot.clear()
        self.rows.ask(lambda _: checkpoint.layouts(**asked), self._show, "Comparing layouts…")

    def _show(self, layouts: pd.DataFrame) -> None:
        self.rows.show(layouts)
        self.plot.draw(lambda: plots.layouts(layouts))
