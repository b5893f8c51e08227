"""The scanned steps of one run, and the choice of the one to go back to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.analysis.checks.resuming import Contents, lacks_beside
from ckptlab.analysis.runs.logged import Entry
from ckptlab.analysis.runs.measuring import Figures
from ckptlab.analysis.runs.reading import Step, read_steps, spot_check
from ckptlab.analysis.runs.verdict import Judge
from ckptlab.basics.units import some
from ckptlab.engine.options import JobOptions

Row = dict[str, Any]  # scan's columns, and what else the scanner learnt of a checkpoint
UNNUMBERED = -1
HEADERS, SPOTS, SAMPLE, VALUES, BYTES = "headers", "spot check", "sample", "every value", "every byte"
UNPROVED = (
    "Step {:,} has had only a spot check, and weights can go wrong before the loss shows it. "
    "Run `ckptlab run` or a deep scan before you restart from it."
)


class Series:
    """The rows of one run, the oldest first. Their verdicts are from headers, or from a deep check of each alone."""

    def __init__(self, rows: list[Row], log: Mapping[int, Entry]) -> None:
        self.rows, self.log = rows, log
        _compare(rows)
        self.steps = _one_for_each_step(rows)

    def judge(self) -> Judge:
        # Without a trainer's log the numbers may be epochs, and a saved loss says nothing of the save before.
        lag = int(any(row.get("has_log") for row in self.rows))
        return Judge(self.log, [row["age"] for row in self.steps], lag)

    def read(self, judge: Judge, share: float, options: JobOptions) -> Iterator[tuple[int, Figures]]:
        """Yield the figures of each step that can be read, once `judge` has had them."""
        steps = [Step(row["age"], row["bytes"], row["fingerprint"], row["open"]) for row in self.steps if "open" in row]
        for step, figures in read_steps(steps, share, options):
            if isinstance(figures, str):
                judge.skip(step.number, figures)
            else:
                judge.add(step.number, figures)
                yield step.number, figures

    def marked(self, judge: Judge, checked: str | None, options: JobOptions) -> list[Row]:
        """Return copies of the rows with the run's verdict in them. `checked` is what `judge` saw of each step."""
        verdict, rows = judge.verdict(), [dict(row) for row in self.rows]
        seen = {row["path"] for row in self.steps if row["age"] in judge.measured}
        for row in rows:
            if checked and row["path"] in seen:
                row["checked"] = checked
            # A model with no number, such as a final one, may be from after the run went wrong.
            if row["age"] == UNNUMBERED and verdict.suspect:
                row["is_ruled_out"] = True
            elif (reason := verdict.against(row["age"])) and row["verdict"] != "error":
                row |= {"verdict": "error", "reason": reason}
        # Whatever would be marked gets a look at its values first.
        while (newest := newest_good(rows)) and self._is_of_training(newest) and newest["path"] not in seen:
            seen.add(newest["path"])
            newest["checked"] = SPOTS if newest["checked"] == HEADERS else newest["checked"]
            if fault := spot_check(newest["open"], replace(options, device="cpu", progress=False, executor=None)):
                newest |= {"verdict": "error", "reason": f"{newest['path']}: {fault}"}
        if newest and verdict.suspect and newest["age"] not in judge.measured:
            newest["reason"] = " ".join(filter(None, [newest.get("reason"), UNPROVED.format(newest["age"])]))
        return [row | {"newest_good": row is newest} for row in rows]

    def _is_of_training(self, row: Row) -> bool:
        """Tell a step from a lone file of tensors, which may hold anything."""
        return len(self.steps) > 1 or row["contents"].has_optimizer


def _pattern(row: Row) -> str:
    return re.sub("[0-9]+", "", row["path"])


def _compare(rows: list[Row]) -> None:
    """Note what each step lacks that the earlier ones of its numbered series have."""
    series: dict[str, list[Contents]] = {}
    for row in (row for row in rows if "contents" in row):
        earlier = series.setdefault(_pattern(row), [])
        lacking, is_needed = lacks_beside(row["contents"], earlier)
        earlier.append(row["contents"])
        if lacking:
            row |= {"is_flawed": True, "can_resume": row["can_resume"] and not is_needed}
            row.setdefault("reason", f"{row['path']} lacks {some(lacking)}, which earlier steps have.")


def _one_for_each_step(rows: list[Row]) -> list[Row]:
    """Of several checkpoints of one step, take one that can resume, and then one of the longest series."""
    counts, steps = Counter(map(_pattern, rows)), dict[int, list[Row]]()
    for row in (row for row in rows if row["age"] != UNNUMBERED):
        steps.setdefault(row["age"], []).append(row)
    return [
        max(alike, key=lambda row: (bool(row.get("can_resume")), "open" in row, counts[_pattern(row)]))
        for alike in steps.values()
    ]


def newest_good(rows: list[Row]) -> Row | None:
    """Prefer a step that can resume, and then one with no file cut or lost."""
    sound = [row for row in rows if row["verdict"] in ("good", "warning") and not row["is_ruled_out"]]
    return max(reversed(sound), key=lambda row: (row["can_resume"], not row["is_flawed"]), default=None)
