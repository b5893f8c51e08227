"""The explorer's tabs. Each also works alone, given a checkpoint or a path."""

from ckptlab.widgets.tabs.base import Source, Tab
from ckptlab.widgets.tabs.health import HealthTab
from ckptlab.widgets.tabs.merge import MergeTab
from ckptlab.widgets.tabs.overview import OverviewTab
from ckptlab.widgets.tabs.ranks import RanksTab
from ckptlab.widgets.tabs.reshape import ReshapeTab
from ckptlab.widgets.tabs.run import RunTab
from ckptlab.widgets.tabs.tensors import TensorsTab
from ckptlab.widgets.tabs.traffic import TrafficTab

__all__ = [
    "TABS",
    "HealthTab",
    "MergeTab",
    "OverviewTab",
    "RanksTab",
    "ReshapeTab",
    "RunTab",
    "Source",
    "Tab",
    "TensorsTab",
    "TrafficTab",
]

TABS: dict[str, type[Tab]] = {
    "Overview": OverviewTab,
    "Tensors": TensorsTab,
    "Ranks": RanksTab,
    "Traffic": TrafficTab,
    "Reshape": ReshapeTab,
    "Merge": MergeTab,
    "Health": HealthTab,
    "Run": RunTab,  # the style sheet takes it to be the last
}
