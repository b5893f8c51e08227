"""A finding: something that is wrong, or worth knowing."""

from __future__ import annotations

from typing import Literal, NamedTuple

SEVERITIES = ("error", "warning", "info")


class Finding(NamedTuple):
    severity: Literal["error", "warning", "info"]
    code: str
    message: str
    name: str | None = None
    rank: int | None = None
    file: str | None = None
