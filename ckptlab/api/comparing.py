"""The difference between two checkpoints."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptlab.api.checkpoint import Checkpoint, open
from ckptlab.api.options import ALLOW
from ckptlab.basics.options import checked
from ckptlab.basics.progress import Progress
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import PathLike
from ckptlab.view.view import View

if TYPE_CHECKING:
    import pandas as pd

Comparable = Checkpoint | PathLike | Sequence[PathLike] | Mapping[str, Any]


def diff(
    a: Comparable,
    b: Comparable,
    state: str | None = None,
    *,
    allow: str | Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    device: Any = "auto",
    progress: bool | Progress = True,
    cancel: threading.Event | None = None,
    executor: Any = None,
) -> pd.DataFrame:
    """A row per tensor, with the kind and the size of its difference, across layouts and formats.

    Each side is a path, a checkpoint or a state dict. With no `state`, each side's most precise weights are compared.
    `allow` names kinds of difference, such as "rounding", and adds a column that says which rows are `allowed`.
    `storage_options` are for a side that is a URL. The rest is as for `Checkpoint.merge`.
    """
    from ckptlab.analysis import diff as analysis  # late, as it imports pandas

    kinds = checked([ALLOW], {"allow": allow}, None)["allow"]
    if executor is not None and any(isinstance(side, Mapping) for side in (a, b)):
        cause = "A state dict is in this process, where no worker can see it"
        raise CkptlabError(f"{cause}. Save it, or drop the executor.", None, "executor")
    ours, theirs = analysis.sides_of(_source(a, storage_options), _source(b, storage_options), state)
    changes = analysis.diff(ours, theirs, JobOptions(device, progress, cancel, executor))
    return changes if kinds is None else changes.assign(allowed=_allowed(changes, kinds))


def _allowed(changes: pd.DataFrame, kinds: Sequence[str]) -> pd.Series:
    """Mark the rows that differ only in these ways. Padding or a cast beside the kind must be allowed too."""
    paired = ~changes["kind"].isin(["only_a", "only_b"])
    is_padded = paired & (changes["shape_a"] != changes["shape_b"]) & (changes["kind"] != "transposed")
    is_cast = paired & (changes["dtype_a"] != changes["dtype_b"])
    allowed = changes["kind"].isin(["equal", *kinds])
    allowed &= (~is_padded | ("padding" in kinds)) & (~is_cast | ("rounding" in kinds))
    return allowed & bool(paired.any())  # sides with no name in common have not been compared at all


def _source(side: Comparable, storage_options: Mapping[str, Any] | None) -> View | Mapping[str, Any]:
    if isinstance(side, Mapping):
        return side
    if isinstance(side, str | os.PathLike | list | tuple):
        side = open(side, storage_options=storage_options)
    if not isinstance(side, Checkpoint):
        raise CkptlabError(f"A {type(side).__name__} cannot be compared. Give a path, a checkpoint or a state dict.")
    return side._view
