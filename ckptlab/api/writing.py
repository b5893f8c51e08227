"""Writing a plan: what it would take, and the job that does it."""

from __future__ import annotations

import shlex
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ckptlab.analysis.checks.headers import as_error, with_all_faults
from ckptlab.analysis.problems import problems
from ckptlab.basics.display import Described, Description
from ckptlab.basics.limits import current_limits
from ckptlab.basics.units import format_bytes, plural
from ckptlab.core.index import FaultsError
from ckptlab.engine import executors
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats.common.serving_files import serving_files
from ckptlab.formats.writers import writer_for
from ckptlab.pipeline.publish import publish
from ckptlab.pipeline.renaming import Model
from ckptlab.pipeline.verify import verify
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.sinks.base import Sink
from ckptlab.view.view import View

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
    launch_flags: tuple[str, ...] = ()  # as in the result of the write

    def _description(self) -> Description:
        facts = {
            "Files": f"{len(self.files):,}",
            "Disk": format_bytes(self.bytes),
            "Memory for data": f"at most {format_bytes(self.memory_bytes)}",
        } | ({"Launch with": shlex.join(self.launch_flags)} if self.launch_flags else {})
        return f"Dry run of {self.format}", facts, [f"{p.severity}: {p.message}" for p in self.problems.itertuples()]


class Writing:
    def __init__(self, model: Model, plan: ShardingPlan, format: str | None) -> None:
        self._view, self._plan, (index,) = model.view, plan, model.view.sources
        self._format, self.writer = writer_for(index, format)
        if self._format == "deepspeed":  # the others hold each weight once
            self._view = View.of(index, plan.grid.tp)
        self._serving = serving_files([index])
        self._faults = with_all_faults(index).faults
        self.findings = [*map(as_error, self._faults), *model.findings]
        if not any(one.severity == "error" for one in model.findings):  # or the plan is not of the model to be written
            self.findings += problems(self._view.index, plan)
        if not self.errors:
            self.findings += self.writer.problems(self._view, plan)

    @property
    def errors(self) -> list[str]:
        return [finding.message for finding in self.findings if finding.severity == "error"]

    @property
    def _files(self) -> list[OutputFile]:
        if self.errors:
            return []
        files = list(self.writer.files(self._view, self._plan))
        return [*files, *self._serving.copies({file.name for file in files})]

    def launch_flags(self, out: str) -> tuple[str, ...]:
        return () if self.errors else tuple(self.writer.launch_flags(self._view, self._plan, out))

    def dry_run(self, out: str) -> DryRun:
        import pandas as pd

        from ckptlab.analysis import frames

        sizes = [(file.name, 0 if file.same_as else file.nbytes) for file in self._files]
        files = pd.DataFrame(sizes, columns=["file", "bytes"]).astype({"bytes": "int64"})
        total = int(files["bytes"].sum())
        threads = executors.threads(self._view.index.store is not None)
        memory = min(total, threads * current_limits().task_bytes) * BUFFERS_PER_TASK
        return DryRun(self._format, files, total, memory, frames.findings(self.findings), self.launch_flags(out))

    def run(self, sink: Sink, options: JobOptions, deep: bool) -> JobResult:
        if self._faults:
            raise FaultsError(self._faults)
        if errors := self.errors:
            more = f" ({plural(len(errors) - 1, 'more error')}; dry_run=True lists all.)" * (len(errors) > 1)
            raise CkptlabError(f"Cannot write {self._view.path} as {self._format}: {errors[0]}{more}", self._view.path)
        cautions = [finding.message for finding in self.findings if finding.severity == "warning"]
        for text in cautions:
            warnings.warn(text, CkptlabWarning, stacklevel=3)
        check = partial(verify, self._view, self._plan, self._format, deep, options)
        result = publish("Reshaping", self._view, files := self._files, cautions, sink, options, check)
        flags = self.launch_flags(str(result.path))
        return replace(result, left_behind=self._serving.left_behind(files), launch_flags=flags)
