"""Writing a plan: what it would take, and the job that does it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.checks.headers import as_error, with_all_faults
from ckptlab.analysis.problems import problems
from ckptlab.basics.display import Described, Description
from ckptlab.basics.units import format_bytes, plural
from ckptlab.core.index import CheckpointIndex, FaultsError
from ckptlab.engine import executors, tasks
from ckptlab.engine.jobs import JobResult, JobSpec, run_job
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats import detect
from ckptlab.formats.replacing import seals_among, stale_files
from ckptlab.formats.writers import writer_for
from ckptlab.pipeline.verify import verify
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import vocabularies, whole_shapes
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
    def __init__(self, index: CheckpointIndex, plan: ShardingPlan, format: str | None) -> None:
        self._index, self._plan = index, plan
        self._format, self._writer = writer_for(index, format)
        self._faults = with_all_faults(index).faults
        self._findings = [*map(as_error, self._faults), *problems(index, plan)]
        if not self._errors():
            self._findings += self._writer.problems(index, plan)
        self._files = [] if self._errors() else list(self._writer.files(index, plan))

    def _errors(self) -> list[str]:
        return [finding.message for finding in self._findings if finding.severity == "error"]

    def dry_run(self) -> DryRun:
        import pandas as pd

        from ckptlab.analysis import frames

        sizes = [(file.name, 0 if file.same_as else file.nbytes) for file in self._files]
        files = pd.DataFrame(sizes, columns=["file", "bytes"]).astype({"bytes": "int64"})
        total = int(files["bytes"].sum())
        memory = min(total, executors.threads(self._index.store is not None) * tasks.TASK_BYTES) * BUFFERS_PER_TASK
        return DryRun(self._format, files, total, memory, frames.findings(self._findings))

    def run(self, sink: Sink, options: JobOptions, deep: bool) -> JobResult:
        index = self._index
        if self._faults:
            raise FaultsError(self._faults)
        if errors := self._errors():
            more = f" ({plural(len(errors) - 1, 'more error')}; dry_run=True lists all.)" * (len(errors) > 1)
            raise CkptlabError(f"Cannot write {index.path} as {self._format}: {errors[0]}{more}")
        cautions = [finding.message for finding in self._findings if finding.severity == "warning"]
        for text in cautions:
            warnings.warn(text, CkptlabWarning, stacklevel=3)

        def check(folder: Folder) -> None:
            written = detect.read_at(folder, None, None, self._hints())
            repadded = vocabularies(index, whole_shapes(index))
            misplaced = partial(self._writer.misplaced, index, self._plan)
            verify(index, written, repadded, misplaced, deep, options)

        files = self._files
        order = JobSpec("Reshaping", index, files, index.sources, cautions, check, seals_among(files), stale_files)
        return run_job(order, sink, options)

    def _hints(self) -> dict[str, Any]:
        """The source's, and the cuts that were made: most formats do not record them."""
        index, plan = self._index, self._plan
        axes = {name: cut.axis for name, cut in plan.cuts.items()}
        known = {"heads": index.model.heads, "kv_heads": index.model.kv_heads, "dp": plan.grid.dp}
        key = index.hints.weights_key if self._format == index.format else None
        return vars(index.hints) | known | {"split_axis": axes, "optimizer_groups": None, "weights_key": key}
