"""The report of a checkpoint, even of one that is too damaged to open."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptlab.api.checking import examine, findings_frame
from ckptlab.api.checkpoint import Checkpoint, open
from ckptlab.api.checkpoint_report import TABLES, Written
from ckptlab.api.options import REPORT_OPTIONS
from ckptlab.basics.options import checked
from ckptlab.basics.progress import Progress
from ckptlab.basics.units import format_bytes
from ckptlab.core.topology import Topology
from ckptlab.engine.options import JobOptions
from ckptlab.errors import DamagedError, unless_unreadable
from ckptlab.formats import detect
from ckptlab.storage.folders import PathLike, locate
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected


def write_report(
    source: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    deep: bool = False,
    stats: bool = False,
    diff: Checkpoint | PathLike | None = None,
    tag: str | None = None,
    hints: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    device: Any = "auto",
    progress: bool | Progress = True,
    cancel: threading.Event | None = None,
    executor: Any = None,
) -> Path | str:
    """Write a report of the checkpoint at `source`. If it is too damaged to open, the report lists the damage.

    The options are those of `ckptlab.open` and `Checkpoint.report`. The hints also serve a `diff` that is a path.
    """
    parts, job = {"deep": deep, "stats": stats, "diff": diff}, JobOptions(device, progress, cancel, executor)
    return report_on(source, tag, hints, Output(out, overwrite, True, storage_options), parts, job).path


def report_on(
    source: PathLike | Sequence[PathLike],
    tag: str | None,
    hints: Mapping[str, Any] | None,
    output: Output,
    parts: Mapping[str, Any],
    job: JobOptions,
) -> Written:
    """Report on what a path holds. `parts` has the values of `REPORT_OPTIONS`."""
    try:
        checkpoint = open(source, tag, hints, output.storage_options)
    except DamagedError:
        return _report_damage(source, tag, hints, output, parts, job)
    return checkpoint._report(output, parts, job, hints)


def _report_damage(
    source: PathLike | Sequence[PathLike],
    tag: str | None,
    hints: Mapping[str, Any] | None,
    output: Output,
    parts: Mapping[str, Any],
    job: JobOptions,
) -> Written:
    """Report the findings and the files of a checkpoint that does not open."""
    from ckptlab import report
    from ckptlab.analysis import frames

    folder, file = locate(source, output.storage_options)
    path, index = str(file or folder), None
    deep, stats, other = checked(REPORT_OPTIONS, parts, path).values()
    with unless_unreadable():
        index = detect.read_at(folder, file, tag, hints)
    protect = index.protected if index else Protected(() if file else folder.addresses, (file.address,) if file else ())
    report.require_room(output, protect)

    options = JobOptions("cpu", job.progress, job.cancel, job.executor)
    findings = findings_frame(*examine(lambda: index or detect.read_at(folder, file, tag, hints), deep, options))
    files = [entry.file for entry in index.files] if index else [file] if file else list(folder.walk())
    listing = frames.frame_of(((str(one), one.size) for one in files), {"path": frames.TEXT, "bytes": "int64"})

    facts: dict[str, Any] = {"path": path, "format": None, "step": None}
    facts |= {"path": index.path, "format": index.format, "step": index.step} if index else {}
    facts |= dict.fromkeys(("topology", "source_topology"), vars(index.topology if index else Topology()))
    summary = {"State": "too damaged to open", "Format": facts["format"], "Step": facts["step"]}
    summary |= {"Files": f"{len(files):,}", "Size on disk": format_bytes(listing["bytes"].sum())}
    what_is_left = report.EVERY_BYTE._replace(words="every byte that could be read")
    absent = [*TABLES, "memory", "traffic", *["stats"] * stats, *["diff"] * (other is not None)]
    contents = report.ReportContents(
        "checkpoint",
        facts["path"],
        {name: str(value) for name, value in summary.items() if value is not None},
        facts,
        [assumption.text for assumption in index.assumptions] if index else [],
        {"findings": findings, "listing": listing},
        dict.fromkeys(
            absent, "The checkpoint is too damaged to open. A rescue may recover the tensors that are whole."
        ),
    ).covering(report.UNREADABLE if index is None else what_is_left if deep else report.HEADERS)
    return Written(report.write_report(output, contents, protect), findings)
