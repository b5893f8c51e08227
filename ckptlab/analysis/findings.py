"""Findings: what is wrong or worth knowing, as rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import pandas as pd

SEVERITIES = ("error", "warning", "info")


class Finding(NamedTuple):
    severity: Literal["error", "warning", "info"]
    code: str
    message: str
    name: str | None = None
    rank: int | None = None
    file: str | None = None


def findings_frame(findings: Iterable[Finding]) -> pd.DataFrame:
    """The gravest first."""
    rows = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return pd.DataFrame(rows, columns=list(Finding._fields)).astype({"rank": "Int64"})
