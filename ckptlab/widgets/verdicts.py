"""What the checks have found, kept so that every part of the page gives the same verdict."""

from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple

import pandas as pd

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.basics.units import plural


class Verdict(NamedTuple):
    findings: pd.DataFrame
    is_deep: bool

    @property
    def gravest(self) -> Literal["error", "warning"] | None:
        found = set(self.findings["severity"])
        return "error" if "error" in found else "warning" if "warning" in found else None

    @property
    def words(self) -> str:
        counts = self.findings["severity"].value_counts()
        return ", ".join(plural(counts[one], one) for one in ("error", "warning") if counts.get(one)) or "no faults"


class Verdicts:
    """A deep check takes long, so its verdict is kept for as long as the files and the hints stay the same."""

    def __init__(self, on_change: Callable[[], object] = lambda: None) -> None:
        self._on_change = on_change
        self._deep: dict[Hashable, Verdict] = {}
        self._ruled_out: Mapping[str, str] = {}

    def rule_out(self, reasons: Mapping[str, str]) -> None:
        """Keep what the Run tab holds against each step, by its path, in place of what it held before."""
        if reasons != self._ruled_out:
            self._ruled_out = reasons
            self._on_change()

    def ruled_out(self, checkpoint: Checkpoint) -> str:
        return self._ruled_out.get(checkpoint.path, "")

    def deep(self, checkpoint: Checkpoint) -> Verdict | None:
        return self._deep.get(_identity(checkpoint)) if self._deep else None

    def keep(self, checkpoint: Checkpoint, findings: pd.DataFrame) -> Verdict:
        verdict = self._deep[_identity(checkpoint)] = Verdict(findings, is_deep=True)
        self._on_change()
        return verdict

    def objection(self, checkpoint: Checkpoint) -> str:
        """Return the reason not to write from `checkpoint`, if one is known. A job finds the quick errors itself."""
        if (verdict := self.deep(checkpoint)) is None or verdict.gravest != "error":
            reason = self.ruled_out(checkpoint)
            return reason and f"The Run tab rules out {checkpoint.path}. {reason}"
        return f"The deep check found {verdict.words} in {checkpoint.path}. An output made from it may be damaged too."


def _identity(checkpoint: Checkpoint) -> Hashable:
    index = checkpoint._index
    return frozenset(record.file for record in index.records), repr(index.hints)
