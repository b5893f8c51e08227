"""Dataframes in, plain plotly figures out."""

from ckptlab.plots.bars import before_after, memory, rank_sizes, traffic
from ckptlab.plots.by_layer import diff_by_layer, stats_by_layer
from ckptlab.plots.cut import cut
from ckptlab.plots.disk import disk
from ckptlab.plots.matrix import traffic_matrix, transfers
from ckptlab.plots.messages import message_sizes
from ckptlab.plots.scatter import layouts
from ckptlab.plots.stages import layers
from ckptlab.plots.timeline import timeline
from ckptlab.plots.treemap import treemap
from ckptlab.plots.values import value_histogram

__all__ = [
    "before_after",
    "cut",
    "diff_by_layer",
    "disk",
    "layers",
    "layouts",
    "memory",
    "message_sizes",
    "rank_sizes",
    "stats_by_layer",
    "timeline",
    "traffic",
    "traffic_matrix",
    "transfers",
    "treemap",
    "value_histogram",
]
