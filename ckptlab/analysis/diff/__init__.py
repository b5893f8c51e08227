"""How two checkpoints differ, tensor by tensor, whatever their layouts and formats."""

from ckptlab.analysis.diff.sides import Side, sides_of
from ckptlab.analysis.diff.table import diff

__all__ = ["Side", "diff", "sides_of"]
