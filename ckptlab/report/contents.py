"""What a report holds, whatever its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import pandas as pd
from plotly.graph_objects import Figure

from ckptlab.analysis.shards import Shards
from ckptlab.basics.findings import SEVERITIES
from ckptlab.basics.units import plural
from ckptlab.report.values import ROWS_AT_ONCE, batches

FORMAT = "ckptlab-report"
VERSION = 1  # of the JSON report and of a folder's manifest
CAPTIONS = {
    "findings": "A row for each finding, the gravest first.",
    "tensors": "A row for each whole tensor and state.",
    "layers": "A row for each layer, in model order.",
    "shards": "A row for each saved piece of a tensor.",
    "ranks": "A row for each rank, with the bytes that it saved.",
    "files": "A row for each file, and where its bytes went.",
    "optimizer_groups": "A row for each parameter group of the optimizer.",
    "stats": "A row for each tensor and state, with the statistics of its values.",
    "diff": "A row for each tensor, with the kind and size of its difference.",
    "steps": "A row for each saved step.",
    "history": "A row for each step and layer, and for each expert.",
    "log": "A row for each step that the trainer logged.",
    "listing": "A row for each file that is there.",
    "memory": "A row for each rank, with the bytes that it holds in training.",
    "traffic": "A row for each rank, axis and op of one optimizer step.",
}
PLAN_CAPTIONS = CAPTIONS | {
    "layers": "A row for each layer, with its new stage.",
    "shards": "A row for each piece that a new rank would own.",
    "ranks": "A row for each new rank, with the bytes that it would save.",
    "source_ranks": "A row for each old rank, with the bytes that it saved.",
    "transfers": "A row for each old and new rank that have bytes in common.",
}
HEADINGS = {"checkpoint": "Checkpoint report", "plan": "Reshape report", "run": "Run report"}


class Coverage(NamedTuple):
    """What a report's findings rest on."""

    name: str  # for programs
    words: str  # for the headline, after "from"
    meaning: str  # sentences on what that can and cannot show


HEADERS = Coverage(
    "headers",
    "headers only",
    "The quick check was run, which cannot see a damaged value. A deep check reads every byte.",
)
EVERY_BYTE = Coverage(
    "every byte",
    "every byte",
    "The deep check was run, for checksums, NaN and copies that differ. Weights that have grown and are still finite "
    "show only beside the run's other steps.",
)
UNREADABLE = Coverage(
    "some headers", "the headers that could be read", "The damage stopped the check, so there may be more of it."
)
LAYOUT = Coverage("layout", "the layout only", "No data was read. A dry run of the write also checks its format.")


@dataclass(frozen=True)
class ReportContents:
    kind: Literal["checkpoint", "plan", "run"]
    title: str
    summary: Mapping[str, str]  # for people
    facts: Mapping[str, Any]  # for programs
    assumptions: Sequence[str]
    frames: Mapping[str, pd.DataFrame]  # "findings" is always one
    left_out: Mapping[str, str] = field(default_factory=dict)  # why a table could not be worked out
    coverage: Coverage = HEADERS
    timeline: Sequence[Figure] = ()  # of a run
    shards: Shards | None = None  # all of that table, which is the only one that may be too long to build

    def covering(self, coverage: Coverage) -> Self:
        return replace(self, coverage=coverage)

    @property
    def heading(self) -> str:
        return HEADINGS[self.kind]

    @property
    def scope(self) -> str:
        """What the findings cover, so that none is not taken for more than it is."""
        resume = self.frames["findings"].attrs.get("resume")
        return " ".join(filter(None, (resume, self.coverage.meaning)))

    @property
    def verdict(self) -> str:
        """The headline, which always says what was read."""
        counts = self.frames["findings"]["severity"].value_counts()
        found = [plural(counts[severity], severity) for severity in SEVERITIES[:2] if counts.get(severity)]
        extent = self.coverage.words
        if self.coverage is HEADERS and "stats" in self.frames:
            extent = "headers and statistics"
        return f"{' and '.join(found) or 'No errors or warnings'}, from {extent}"

    @property
    def conclusion(self) -> str:
        """Of a run: where it went wrong, and where to restart."""
        return self.frames["findings"].attrs.get("verdict", "")

    @property
    def gaps(self) -> list[str]:
        """A sentence for each reason why tables are left out."""
        names: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            names.setdefault(reason, []).append(name)
        return [f"Left out: {', '.join(tables)}. {reason}" for reason, tables in names.items()]

    def caption(self, name: str) -> str:
        return (PLAN_CAPTIONS if self.kind == "plan" else CAPTIONS)[name]

    def rows(self, name: str) -> int:
        """The length of a table, of which its frame may hold only the start."""
        return self.frames[name].attrs.get("rows", len(self.frames[name]))

    def is_whole(self, name: str) -> bool:
        return self.rows(name) == len(self.frames[name])

    def pages(self, name: str) -> Iterator[pd.DataFrame]:
        """Yield every row of a table, some at a time."""
        if self.shards is None or self.is_whole(name):
            return batches(self.frames[name])
        return self.shards.pages(ROWS_AT_ONCE)

    def notes(self, name: str, shown: int | None = None) -> list[str]:
        """What to know when reading a table, of which only `shown` rows may be there."""
        notes, rows = list(self.frames[name].attrs.get("notes", ())), self.rows(name)
        if shown is None or shown >= rows:
            return notes
        cut = f"These are the first {shown:,} of {rows:,} rows. A .parquet, .csv or .json report holds them all."
        return [cut, *notes]

    def manifest(self, extension: str | None = None) -> dict[str, Any]:
        """All but the rows. With an `extension`, each table names its file."""
        tables = {
            name: {"rows": self.rows(name), "columns": list(frame.columns), "notes": self.notes(name)}
            | ({"file": name + extension} if extension else {})
            for name, frame in self.frames.items()
        }
        return {
            "format": FORMAT,
            "version": VERSION,
            "kind": self.kind,
            "title": self.title,
            "summary": dict(self.summary),
            "verdict": self.verdict,
            "checked": self.coverage.name,
            "facts": dict(self.facts),
            "assumptions": list(self.assumptions),
            "left_out": dict(self.left_out),
            "tables": tables,
        }


def label(name: str) -> str:
    return name.replace("_", " ").capitalize()
