"""The difference between two checkpoints."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptlab.checkpoint import Checkpoint, open
from ckptlab.engine.pool import JobOptions
from ckptlab.errors import CkptlabError
from ckptlab.formats.snapshot import Snapshot
from ckptlab.progress import Progress
from ckptlab.storage.folders import PathLike

if TYPE_CHECKING:
    import pandas as pd

Comparable = Checkpoint | PathLike | Sequence[PathLike] | Mapping[str, Any]


def diff(
    a: Comparable,
    b: Comparable,
    state: str | None = None,
    *,
    device: Any = "auto",
    progress: bool | Progress = True,
    cancel: threading.Event | None = None,
) -> pd.DataFrame:
    """A row per tensor, with the kind and the size of its difference, across layouts and formats.

    Each side is a path, a checkpoint or a state dict. With no `state`, each side's most precise weights are compared.
    """
    from ckptlab.analysis import diff as analysis  # late, as it imports pandas

    ours, theirs = analysis.side_of(_source(a), state), analysis.side_of(_source(b), state)
    return analysis.diff(ours, theirs, JobOptions(device, progress, cancel))


def _source(side: Comparable) -> Snapshot | Mapping[str, Any]:
    if isinstance(side, Mapping):
        return side
    if isinstance(side, str | os.PathLike | list | tuple):
        side = open(side)
    if not isinstance(side, Checkpoint):
        raise CkptlabError(f"A {type(side).__name__} cannot be compared. Give a path, a checkpoint or a state dict.")
    return side._snapshot
