"""Writing a plan: what it would take, and the job that does it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.checks.headers import as_error, with_all_faults
from ckptlab.analysis.problems import problems
from ckptlab.analysis.schemes import vocabularies, whole_shapes
from ckptlab.basics.display import Described, Description
from ckptlab.basics.units import format_bytes, plural
from ckptlab.engine import executors, tasks
from ckptlab.engine.jobs import JobResult, Order, run_job
from ckptlab.engine.options import JobOptions
from ckptlab.engine.verify import verify
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats import detect
from ckptlab.formats.replacing import seals_among, stale_files
from ckptlab.formats.snapshot import FaultsError, Snapshot
from ckptlab.formats.writers import writer_for
from ckptlab.layout.placement import Scheme
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks.base import Sink

if TYPE_CHECKING:
    import pandas as pd

BUFFERS_PER_TASK = 3  # what is read, its cast, and the scratch of a strided read


@dataclass(frozen=True, repr=False)
class DryRun(Described):
    """What a write would make and need. With an error among its problems it has no files."""

    format: str
    files: pd.DataFrame
    bytes: int
    memory_bytes: int
    problems: pd.DataFrame

    def _description(self) -> Description:
        facts = {
            "Files": f"{len(self.files):,}",
            "Disk": format_bytes(self.bytes),
            "Memory for data": f"at most {format_bytes(self.memory_bytes)}",
        }
        return f"Dry run of {self.format}", facts, [f"{p.severity}: {p.message}" for p in self.problems.itertuples()]


class Writing:
    def __init__(self, snapshot: Snapshot, scheme: Scheme, format: str | None) -> None:
        self._snapshot, self._scheme = snapshot, scheme
        self._format, self._writer = writer_for(snapshot, format)
        self._faults = with_all_faults(snapshot).faults
        self._findings = [*map(as_error, self._faults), *problems(snapshot, scheme)]
        if not self._errors():
            self._findings += self._writer.problems(snapshot, scheme)
        self._files = [] if self._errors() else list(self._writer.files(snapshot, scheme))

    def _errors(self) -> list[str]:
        return [finding.message for finding in self._findings if finding.severity == "error"]

    def dry_run(self) -> DryRun:
        import pandas as pd

        from ckptlab.analysis import frames

        sizes = [(file.name, 0 if file.same_as else file.nbytes) for file in self._files]
        files = pd.DataFrame(sizes, columns=["file", "bytes"]).astype({"bytes": "int64"})
        total = int(files["bytes"].sum())
        memory = min(total, executors.threads(self._snapshot.store is not None) * tasks.TASK_BYTES) * BUFFERS_PER_TASK
        return DryRun(self._format, files, total, memory, frames.findings(self._findings))

    def run(self, sink: Sink, options: JobOptions, deep: bool) -> JobResult:
        snapshot = self._snapshot
        if self._faults:
            raise FaultsError(self._faults)
        if errors := self._errors():
            more = f" ({plural(len(errors) - 1, 'more error')}; dry_run=True lists all.)" * (len(errors) > 1)
            raise CkptlabError(f"Cannot write {snapshot.path} as {self._format}: {errors[0]}{more}")
        cautions = [finding.message for finding in self._findings if finding.severity == "warning"]
        for text in cautions:
            warnings.warn(text, CkptlabWarning, stacklevel=3)

        def check(folder: Folder) -> None:
            written = detect.read_at(folder, None, None, self._hints())
            repadded = vocabularies(snapshot, whole_shapes(snapshot))
            misplaced = partial(self._writer.misplaced, snapshot, self._scheme)
            verify(snapshot, written, repadded, misplaced, deep, options)

        files = self._files
        order = Order("Reshaping", snapshot, files, snapshot.sources, cautions, check, seals_among(files), stale_files)
        return run_job(order, sink, options)

    def _hints(self) -> dict[str, Any]:
        """The source's, and the cuts that were made: most formats do not record them."""
        snapshot, scheme = self._snapshot, self._scheme
        axes = {name: cut.axis for name, cut in scheme.cuts.items()}
        known = {"heads": snapshot.model.heads, "kv_heads": snapshot.model.kv_heads, "dp": scheme.grid.dp}
        key = snapshot.hints.weights_key if self._format == snapshot.format else None
        return vars(snapshot.hints) | known | {"split_axis": axes, "optimizer_groups": None, "weights_key": key}
