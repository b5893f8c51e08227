"""The explorer's tabs."""

from ckptlab.widgets.tabs.base import Tab
from ckptlab.widgets.tabs.frames import FrameTab, RanksTab, TrafficTab
from ckptlab.widgets.tabs.merge import MergeTab
from ckptlab.widgets.tabs.report import ReportTab
from ckptlab.widgets.tabs.reshape import ReshapeTab

__all__ = ["Tab", "make_tabs"]


def make_tabs() -> dict[str, Tab]:
    """Every tab by its title, in the order shown."""
    return {
        "Ranks": RanksTab(),
        "Layers": FrameTab("layers"),
        "Tensors": FrameTab("tensors"),
        "Shards": FrameTab("shards"),
        "Files": FrameTab("files"),
        "Traffic": TrafficTab(),
        "Reshape": ReshapeTab(),
        "Merge": MergeTab(),
        "Report": ReportTab(),
    }
