"""Explore, reshape and merge distributed training checkpoints, with no training framework installed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptlab.averaging import average
from ckptlab.checking import check
from ckptlab.checkpoint import Checkpoint, open
from ckptlab.comparing import diff
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.programs import open_programs
from ckptlab.running import background
from ckptlab.scanning import scan
from ckptlab.zero import zero_config

if TYPE_CHECKING:
    from ckptlab.storage.folders import PathLike

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "CkptlabError",
    "CkptlabWarning",
    "average",
    "background",
    "check",
    "diff",
    "explore",
    "open",
    "open_programs",
    "scan",
    "zero_config",
]


def explore(path_or_checkpoint: PathLike | Checkpoint | None = None) -> Any:
    """The explorer, as a notebook widget. With no argument it shows a sample."""
    from ckptlab import widgets  # late, as ipywidgets is slow to import

    return widgets.explore(path_or_checkpoint)
