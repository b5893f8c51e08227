"""Dataframes in, plain plotly figures out."""

from ckptlab.plots.bars import before_after, rank_sizes, traffic
from ckptlab.plots.matrix import transfers
from ckptlab.plots.stages import layers

__all__ = ["before_after", "layers", "rank_sizes", "traffic", "transfers"]
