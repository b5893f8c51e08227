"""The part of the Reshape tab that ranks the layouts for some number of GPUs."""

from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd

from ckptlab import plots
from ckptlab.widgets.code import call
from ckptlab.widgets.panel import Plot, Rows, clear_panels
from ckptlab.widgets.parts import box, given, on_enter, typed
from ckptlab.widgets.tabs.base import Tab


class AdvisorPanel(ipywidgets.VBox):
    def __init__(self, tab: Tab, on_pick: Callable[[pd.Series], None]) -> None:
        self._tab = tab
        self._asked: dict[str, Any] = {}
        self.gpus = ipywidgets.Text(description="GPUs")
        self.memory = ipywidgets.Text(description="Memory of each", value="80GB")
        self.button = ipywidgets.Button(description="Suggest layouts")
        self.rows, self.plot = Rows("The best first. Click one to preview it.", "No layout is legal."), Plot()
        self.button.on_click(lambda _: tab.act(self._suggest))
        self.rows.table.on_pick(lambda row: tab.act(on_pick, row))
        for text in (self.gpus, self.memory):
            on_enter(text, self.button)
        super().__init__([box("row", self.gpus, self.memory, self.button), self.rows, self.plot])
        self.add_class("ckptlab-stack")

    def start_at(self, gpus: int) -> None:
        self._asked, self.gpus.value = {}, str(gpus)

    def python(self) -> list[str]:
        return [call("ck.layouts", **self._asked)] if self._asked else []

    def _suggest(self) -> None:
        checkpoint = self._tab.checkpoint
        asked = self._asked = {"gpus": typed(self.gpus)} | given(gpu_memory=typed(self.memory))
        clear_panels(self)
        self.rows.ask(lambda _: checkpoint.layouts(**asked), self._show, "Comparing layouts…")

    def _show(self, layouts: pd.DataFrame) -> None:
        self.rows.show(layouts)
        self.plot.draw(lambda: plots.layouts(layouts))
