"""What each rank sends in one optimizer step. A module for each kind of parallelism yields its collectives."""

from ckptlab.analysis.traffic.step import step_of
from ckptlab.analysis.traffic.tables import by_pair, by_rank

__all__ = ["by_pair", "by_rank", "step_of"]
