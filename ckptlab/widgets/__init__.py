"""The explorer. Its widgets hold no logic: each control calls the public API and shows the answer."""

from ckptlab.widgets.explorer import Explorer, explore
from ckptlab.widgets.tabs import HealthTab, MergeTab, OverviewTab, RanksTab, ReshapeTab, RunTab, TensorsTab, TrafficTab

__all__ = [
    "Explorer",
    "HealthTab",
    "MergeTab",
    "OverviewTab",
    "RanksTab",
    "ReshapeTab",
    "RunTab",
    "TensorsTab",
    "TrafficTab",
    "explore",
]
