"""Dataframes in, plain plotly figures out."""

from ckptlab.plots.bars import before_after, memory, rank_sizes, traffic
from ckptlab.plots.matrix import traffic_matrix, transfers
from ckptlab.plots.scatter import layouts
from ckptlab.plots.stages import layers

__all__ = ["before_after", "layers", "layouts", "memory", "rank_sizes", "traffic", "traffic_matrix", "transfers"]
