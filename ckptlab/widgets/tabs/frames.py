"""The tabs that show one of a checkpoint's frames, with its plot if it has one."""

from ckptlab.checkpoint import Checkpoint
from ckptlab.report.contents import CAPTIONS
from ckptlab.widgets.chart import Chart
from ckptlab.widgets.parts import set_visible
from ckptlab.widgets.table import Table
from ckptlab.widgets.tabs.base import Tab


class FrameTab(Tab):
    def __init__(self, frame: str) -> None:
        self._frame = frame
        self.table = Table(CAPTIONS[frame])
        super().__init__(self.table)

    def fill(self, checkpoint: Checkpoint) -> None:
        self.table.show(getattr(checkpoint, self._frame))


class RanksTab(Tab):
    def __init__(self) -> None:
        self.chart, self.table = Chart(), Table(CAPTIONS["ranks"])
        super().__init__(self.chart, self.table)

    def fill(self, checkpoint: Checkpoint) -> None:
        self.chart.show(checkpoint.plot.rank_sizes())
        self.table.show(checkpoint.ranks)


class TrafficTab(Tab):
    def __init__(self) -> None:
        self.chart, self.table = Chart(), Table(CAPTIONS["traffic"])
        super().__init__(self.chart, self.table)

    def fill(self, checkpoint: Checkpoint) -> None:
        traffic = checkpoint.traffic(partial=True)
        self.chart.show(checkpoint.plot.traffic())
        self.table.show(traffic)
        set_visible(self.table, not traffic.empty)
