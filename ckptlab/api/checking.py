"""A verdict on what a path holds, even if it is too damaged to open."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptlab.analysis import checks
from ckptlab.analysis.checks.headers import as_error
from ckptlab.analysis.checks.resuming import can_resume
from ckptlab.basics.findings import Finding
from ckptlab.basics.progress import Progress
from ckptlab.core.index import CheckpointIndex, FaultsError
from ckptlab.engine.options import JobOptions
from ckptlab.errors import ReaderError
from ckptlab.formats import detect
from ckptlab.storage.folders import PathLike

if TYPE_CHECKING:
    import pandas as pd


def check(
    path: PathLike | Sequence[PathLike],
    deep: bool = False,
    *,
    tag: str | None = None,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | Progress = True,
    cancel: threading.Event | None = None,
    executor: Any = None,
) -> pd.DataFrame:
    """A row per finding, the gravest first. Damage is a finding; a path that means no one checkpoint is an error.

    The frame's `attrs` have `can_resume`, and the reason as `resume`. `deep` also reads every byte. The rest is as for
    `ckptlab.open` and `Checkpoint.merge`.
    """
    options = JobOptions("cpu", progress, cancel, executor)
    return findings_frame(*examine(lambda: detect.read(path, tag, hints, storage_options), deep, options))


def findings_frame(index: CheckpointIndex | None, found: list[Finding]) -> pd.DataFrame:
    """Return the findings as rows, with the answer to whether the step can resume."""
    from ckptlab.analysis import frames

    frame, resume = frames.findings(found), can_resume(index, found)
    frame.attrs = {"can_resume": resume.possible, "resume": resume.reason}
    return frame


def examine(
    read: Callable[[], CheckpointIndex], deep: bool, options: JobOptions
) -> tuple[CheckpointIndex | None, list[Finding]]:
    """Read a checkpoint and check it. Return its index, or None if it is too damaged to have one, and the findings."""
    index: CheckpointIndex | None
    try:
        index = read()
    except FaultsError as error:
        index, found, pointer = None, list(map(as_error, error.faults)), error.pointer
    except ReaderError as error:
        return None, [Finding("error", "reader-failed", str(error))]
    else:
        found, pointer = checks.findings(index, deep, options), index.pointer
    if pointer and any(finding.severity == "error" for finding in found):
        message = (
            f"{pointer.file} names a save that has errors, and a resume will start from it. Restore that save, or "
            "name the newest good one, which `ckptlab scan` marks."
        )
        found.append(Finding("error", "bad-latest", message, file=pointer.file))
    return index, found
