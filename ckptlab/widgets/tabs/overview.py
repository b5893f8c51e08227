"""The Overview tab: the model, the disk, and what the run saved about itself."""

import ipywidgets
import pandas as pd

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.basics.units import some
from ckptlab.report.contents import CAPTIONS
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import box, switch
from ckptlab.widgets.tabs.base import Tab

ATTRIBUTES = {
    "Saved settings": "settings",
    "Optimizer groups": "optimizer_groups",
    "Layers": "layers",
    "Files": "files",
}


class OverviewTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.treemap, self.disk = Plot(), Plot()
        self.which, self.rows = switch(*ATTRIBUTES), Rows(none="The files hold none.")
        self.watch(self.which, then=self._list)
        return [box("pair", self.treemap, self.disk), self.which, self.rows]

    def fill(self) -> None:
        self.treemap.draw(self.checkpoint.plot.treemap)
        self.disk.draw(self.checkpoint.plot.disk)
        self._list()

    def python(self) -> list[str]:
        return ["ck.plot.treemap()", "ck.plot.disk()", f"ck.{ATTRIBUTES[self.which.value]}"]

    def _list(self) -> None:
        checkpoint, attribute = self.checkpoint, ATTRIBUTES[self.which.value]
        self.rows.table.caption = CAPTIONS.get(attribute, "The arguments, configs and trainer state in the files.")
        self.rows.draw(lambda: _frame(checkpoint, attribute))


def _frame(checkpoint: Checkpoint, attribute: str) -> pd.DataFrame:
    frame = getattr(checkpoint, attribute)
    return frame.assign(names=frame["names"].map(some)) if attribute == "optimizer_groups" else frame
