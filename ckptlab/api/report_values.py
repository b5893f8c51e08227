"""The parts of a checkpoint's report that read its values: statistics, and the difference from another."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.options import JobOptions
from ckptlab.errors import DamagedError
from ckptlab.view.view import View

if TYPE_CHECKING:
    import pandas as pd

TABLES = ("layers", "optimizer_groups", "tensors", "ranks", "files", "shards")  # that the headers give


class Written(NamedTuple):
    path: Path | str
    findings: pd.DataFrame


def value_tables(
    view: View, with_stats: bool, other: View | None, job: JobOptions
) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
    """Return the tables that were asked for, and the reason for each that damage has stopped."""
    from ckptlab.analysis.stats import stats

    wanted = {"stats": lambda: stats(view, None, None, "tensor", job)} if with_stats else {}
    wanted |= {"diff": lambda: _compared(view, other, job)} if other else {}
    tables, left_out = {}, {}
    for name, compute in wanted.items():
        try:
            tables[name] = compute()
        except DamagedError as error:
            left_out[name] = str(error)
    return tables, left_out


def not_finite(stats: pd.DataFrame) -> list[Finding]:
    """Return a finding for any NaN that statistics met, so that a report's headline does not pass over it."""
    if not (names := list(stats.loc[stats["nans"] + stats["infs"] > 0, "name"].unique())):
        return []
    message = f"The statistics met NaN or infinity in {plural(len(names), 'tensor')}: {some(names)}."
    message += " A deep check names the files."
    return [Finding("error" if stats["nans"].any() else "warning", "not-finite", message, names[0])]  # masks hold inf


def _compared(ours: View, theirs: View, job: JobOptions) -> pd.DataFrame:
    from ckptlab.analysis.diff import diff, sides_of

    changes = diff(*sides_of(ours, theirs, None), job)
    sides = f"a is this checkpoint, and b is {theirs.path}. Only their most precise weights were compared."
    changes.attrs["notes"] = [sides, *(f"Assumed of b: {text}" for text in theirs.assumed((WEIGHT, MASTER)))]
    return changes
