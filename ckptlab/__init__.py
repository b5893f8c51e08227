"""Explore, reshape and merge distributed training checkpoints, with no training framework installed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckptlab.errors import CkptlabError, CkptlabWarning

if TYPE_CHECKING:
    from ckptlab.api.averaging import average
    from ckptlab.api.background import background
    from ckptlab.api.checking import check
    from ckptlab.api.checkpoint import Checkpoint, open
    from ckptlab.api.combining import combine
    from ckptlab.api.comparing import diff
    from ckptlab.api.programs import open_programs
    from ckptlab.api.reporting import write_report
    from ckptlab.api.run import open_run
    from ckptlab.api.scanning import scan
    from ckptlab.api.zero import zero_config
    from ckptlab.basics.limits import limits
    from ckptlab.widgets import explore

# Each is imported when first used: start-up is a large part of a small job's time.
_MODULE_OF = {
    "Checkpoint": "api.checkpoint",
    "average": "api.averaging",
    "background": "api.background",
    "check": "api.checking",
    "combine": "api.combining",
    "diff": "api.comparing",
    "explore": "widgets",
    "limits": "basics.limits",
    "open": "api.checkpoint",
    "open_programs": "api.programs",
    "open_run": "api.run",
    "scan": "api.scanning",
    "write_report": "api.reporting",
    "zero_config": "api.zero",
}
_SUBMODULES = ("bundled", "plots")

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "CkptlabError",
    "CkptlabWarning",
    "average",
    "background",
    "check",
    "combine",
    "diff",
    "explore",
    "limits",
    "open",
    "open_programs",
    "open_run",
    "scan",
    "write_report",
    "zero_config",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"ckptlab.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ckptlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckptlab.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
