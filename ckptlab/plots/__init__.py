"""Dataframes in, plain plotly figures out."""

from ckptlab.plots.bars import rank_sizes, traffic
from ckptlab.plots.matrix import transfers

__all__ = ["rank_sizes", "traffic", "transfers"]
