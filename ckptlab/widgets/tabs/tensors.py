"""The Tensors tab: every tensor, and a close look at one."""

import ipywidgets
import numpy as np
import pandas as pd

from ckptlab.analysis.shards import Shards
from ckptlab.widgets.code import call
from ckptlab.widgets.panel import Plot, Rows, clear_panels, drawing_of
from ckptlab.widgets.parts import box, set_visible, switch
from ckptlab.widgets.table import MOST_BUILT
from ckptlab.widgets.tabs.base import Tab

SHOWN_ALREADY = ["name", "state", "layer"]


class TensorsTab(Tab):
    """`tensor` is the name and state of the one that was clicked, or None."""

    def build(self) -> list[ipywidgets.Widget]:
        self.which = switch("Whole tensors", "Shards")
        self.rows = Rows("Click a row to see how it is cut, and its values.")
        self.cut, self.histogram, self.stats = Plot(), Plot(), Rows()
        self.detail = box("card", box("pair", self.cut, self.histogram), self.stats).add_class("ckptlab-stack")
        self.watch(self.which, then=self._list)
        self.rows.table.on_pick(lambda row: self.act(self._inspect, row))
        return [self.which, self.rows, self.detail]

    def reset(self) -> None:
        super().reset()
        self.tensor: tuple[str, str] | None = None
        set_visible(self.detail, False)

    def fill(self) -> None:
        self._list()

    def python(self) -> list[str]:
        calls = () if self.tensor is None else ("ck.plot.cut", "ck.plot.histogram", "ck.stats")
        return [f"ck.{self._attribute}", *(call(function, *self.tensor or ()) for function in calls)]

    def find(self, layer: str | None, name: str | None = None) -> None:
        """List the tensors of a layer, and look at the weights of one of them."""
        self.which.value, checkpoint, table = "Whole tensors", self.checkpoint, self.rows.table

        def show(tensors: pd.DataFrame) -> None:
            self.rows.show(tensors)
            table.query = "" if layer is None else f"layer={layer}"
            if len(rows := np.flatnonzero(tensors["name"] == name)):
                table.pick(int(rows[0]))

        self.rows.ask(lambda _: checkpoint.tensors, show)

    @property
    def _attribute(self) -> str:
        return "shards" if self.which.value == "Shards" else "tensors"

    def _list(self) -> None:
        checkpoint, attribute = self.checkpoint, self._attribute

        def rows() -> pd.DataFrame | Shards:
            is_paged = attribute == "shards" and len(checkpoint._shards) > MOST_BUILT
            return checkpoint._shards if is_paged else getattr(checkpoint, attribute)

        self.rows.draw(rows)

    def _inspect(self, row: pd.Series) -> None:
        checkpoint = self.checkpoint
        name, state = self.tensor = str(row["name"]), str(row["state"])
        clear_panels(self.detail)
        set_visible(self.detail, True)
        self.cut.draw(lambda: checkpoint.plot.cut(name, state))
        self.histogram.ask(
            lambda cancel: drawing_of(checkpoint.plot.histogram(name, state, progress=False, cancel=cancel)),
            self.histogram.show,
            "Reading its values…",
        )
        self.stats.ask(
            lambda cancel: checkpoint.stats(name, state, progress=False, cancel=cancel),
            lambda stats: self.stats.show(stats.drop(columns=SHOWN_ALREADY, errors="ignore")),
            "Computing its statistics…",
        )
