"""The report of a checkpoint that opens: its tables and findings, and on request its statistics and a diff."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptlab.analysis import checks
from ckptlab.api.checking import findings_frame
from ckptlab.api.inventory import Inventory
from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.options import JobOptions
from ckptlab.errors import DamagedError
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.view.view import View

if TYPE_CHECKING:
    import pandas as pd

TABLES = ("layers", "optimizer_groups", "tensors", "ranks", "files", "shards")  # that the headers give


class Written(NamedTuple):
    path: Path | str
    findings: pd.DataFrame


def write_checkpoint_report(
    checkpoint: Inventory, output: Output, deep: bool, stats: bool, other: Inventory | None, job: JobOptions
) -> Written:
    from ckptlab import report

    index = checkpoint._index
    protect = Protected.union(one._index.protected for one in (checkpoint, other) if one)
    report.require_room(output, protect)  # before terabytes are read

    changed = list(checks.changed_since_opening(index))
    found = changed or checks.findings(index, deep, replace(job, device="cpu"))
    values, left_out = _value_tables(checkpoint._view, stats, other._view if other else None, job)
    found += _not_finite(values["stats"]) if "stats" in values and not deep else []
    tables = {"findings": findings_frame(index, found)} | values
    for name in TABLES:
        tables[name] = report.enough_of(checkpoint._shards) if name == "shards" else getattr(checkpoint, name)
    contents = checkpoint._report_contents("checkpoint", checkpoint.summary, tables, checkpoint._shards, left_out)
    contents = contents.covering(report.EVERY_BYTE if deep and not changed else report.HEADERS)
    return Written(report.write_report(output, contents, protect), tables["findings"])


def _value_tables(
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


def _not_finite(stats: pd.DataFrame) -> list[Finding]:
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
