"""Explore, reshape and merge distributed training checkpoints, with no training framework installed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckptlab.errors import CkptlabError, CkptlabWarning

if TYPE_CHECKING:
    from ckptlab.averaging import average
    from ckptlab.checking import check
    from ckptlab.checkpoint import Checkpoint, open
    from ckptlab.comparing import diff
    from ckptlab.programs import open_programs
    from ckptlab.running import background
    from ckptlab.scanning import scan
    from ckptlab.widgets import explore
    from ckptlab.zero import zero_config

# Each is imported when first used: start-up is a large part of a small job's time.
_MODULE_OF = {
    "Checkpoint": "checkpoint",
    "average": "averaging",
    "background": "running",
    "check": "checking",
    "diff": "comparing",
    "explore": "widgets",
    "open": "checkpoint",
    "open_programs": "programs",
    "scan": "scanning",
    "zero_config": "zero",
}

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


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ckptlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckptlab.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
