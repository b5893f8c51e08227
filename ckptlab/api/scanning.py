"""Every checkpoint under a folder, with a verdict on each. Nothing is ever deleted."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.checks.resuming import TRAINER_FILE, Contents, can_resume, has_weights
from ckptlab.analysis.runs.cache import fingerprint
from ckptlab.analysis.runs.logged import Entry, log_of, saved_entry
from ckptlab.api.checking import examine
from ckptlab.api.series import BYTES, HEADERS, UNNUMBERED, Row, Series
from ckptlab.api.step_names import STEP_NAME, number_in, run_of
from ckptlab.basics.findings import SEVERITIES
from ckptlab.basics.progress import Progress
from ckptlab.core.hints import parse_hints
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.topology import AXES
from ckptlab.engine.options import JobOptions
from ckptlab.errors import (
    CancelledError,
    CkptlabError,
    HintError,
    NoTensorsError,
    StoreError,
    UnsupportedError,
    unless_unreadable,
)
from ckptlab.formats import detect, registry
from ckptlab.formats.common.accounting import may_hold_weights
from ckptlab.storage.containers.sniffing import TENSOR_SUFFIXES
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder, PathLike, locate, natural_key

if TYPE_CHECKING:
    import pandas as pd

NUMBERS = ("step", *AXES, "zero_stage", "bytes")
COLUMNS = ("path", "run", "format", *NUMBERS, "verdict", "newest_good", "reason", "can_resume", "checked")
BESIDE_WEIGHTS = re.compile(r"optimizer(_0|\.pt|\.bin)|additional_chat_templates")  # in a step of the Trainer


def scan(
    folder: PathLike,
    deep: bool = False,
    *,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | Progress = True,
    cancel: threading.Event | None = None,
    executor: Any = None,
) -> pd.DataFrame:
    """A row per checkpoint under `folder`, by run and step. The options are those of `ckptlab.check`.

    `deep` also holds each run's steps against its trend, as `Run.check` does.
    """
    options, rows = JobOptions("cpu", progress, cancel, executor), []
    for series in scanned(folder, deep, hints, storage_options, options):
        judge = series.judge()
        for _ in series.read(judge, 1.0, options) if deep and len(series.steps) > 1 else ():
            pass
        rows += series.marked(judge, None, options)
    return steps_frame(rows, {})


def scanned(
    folder: PathLike,
    deep: bool,
    hints: Mapping[str, Any] | None,
    storage_options: Mapping[str, Any] | None,
    options: JobOptions,
) -> list[Series]:
    """Find and check each checkpoint under `folder` by itself, and group them by run."""
    top, file = locate(folder, storage_options)
    parse_hints(hints, top)
    scanner = _Scanner(hints, deep, options)
    found = [scanner.row(top, file)[0]] if file else scanner.rows(top)
    rows: list[Row] = [
        {"age": _age(row), "checked": BYTES if deep and "open" in row else HEADERS} | row for row in found
    ]
    rows.sort(key=lambda row: (natural_key(row["run"]), row["age"], natural_key(row["path"])))
    return [Series(list(own), scanner.log(run)) for run, own in itertools.groupby(rows, key=lambda row: row["run"])]


def steps_frame(rows: list[Row], more: Mapping[str, str]) -> pd.DataFrame:
    """Return scan's columns, and `more` with their dtypes."""
    import pandas as pd

    kinds = dict.fromkeys(NUMBERS, "Int64") | {"newest_good": "bool", "can_resume": "boolean", **more}
    frame = pd.DataFrame(rows, columns=[*COLUMNS, *more]).astype(kinds)
    frame.attrs["assumptions"] = {row["path"]: row.get("assumptions", []) for row in rows}
    return frame


class _Scanner:
    def __init__(self, hints: Mapping[str, Any] | None, deep: bool, options: JobOptions) -> None:
        self._hints, self._deep, self._options = hints, deep, options
        self._logs: dict[str, dict[int, tuple[int, Entry]]] = {}  # by run and logged step, with the save that had it

    def log(self, run: str) -> dict[int, Entry]:
        return {step: entry for step, (_, entry) in self._logs.get(run, {}).items()}

    def _note_log(self, row: Row, index: CheckpointIndex) -> None:
        """Add a step's logged figures to its row, and to its run's log.

        Each line comes from the first save that has it: later ones may be left from before a restart.
        """
        own, age, log = log_of(index), _age(row), self._logs.setdefault(row["run"], {})
        row |= (saved := saved_entry(index, own))._asdict() | {"has_log": bool(own)}
        if not own and saved != Entry() and age != UNNUMBERED:
            own = {age: saved}
        log |= {step: (age, entry) for step, entry in own.items() if step not in log or age < log[step][0]}

    def rows(self, top: Folder) -> Iterator[Row]:
        """Yield a row per checkpoint under `top`.

        Links are followed last, so a folder is listed once, by its own name.
        """
        pending, seen = deque([top]), set[str]()
        while pending:
            folder = pending.popleft()
            self._options.stop_if_cancelled("Scanning")
            if (real := os.path.realpath(str(folder)) if folder.is_local else str(folder)) in seen:
                continue
            seen.add(real)
            try:
                rows, children = self._visit(folder)
            except (CancelledError, StoreError):
                raise
            except CkptlabError as error:  # it may not be listed
                rows, children = [_new_row(str(folder)) | {"verdict": "unknown", "reason": str(error)}], []
            yield from rows
            for child in children:
                (pending.append if child.is_local and os.path.islink(str(child)) else pending.appendleft)(child)

    def _visit(self, folder: Folder) -> tuple[list[Row], list[Folder]]:
        """Return the rows of the checkpoints here, and the subfolders that are no part of one."""
        children = [child for name, child in folder.folders.items() if not name.startswith(".")]
        is_step = bool(STEP_NAME.fullmatch(folder.name)) and not folder.name[0].isdigit()
        has_parts = not all(BESIDE_WEIGHTS.fullmatch(child.name) for child in children)
        if any(map(detect.is_pointer_file, folder.files.values())):
            return [self.row(folder, None)[0]] if is_step and not has_parts else [], children
        if registry.claimant(folder):
            row, index = self.row(folder, None)
            if index is None:
                return [row], [child for child in children if STEP_NAME.fullmatch(child.name)]
            own = list(map(str, index.sources))
            others = [child for child in children if not any(path.startswith(f"{child}/") for path in own)]
            if any(STEP_NAME.fullmatch(child.name) for child in others):
                self._note_if_stale(row, folder)
            return [row], others
        links = detect.links_in(folder)  # a link to a file here is no further step
        files = [file for file in _weight_files(folder) if links.get(file.name) not in folder.files]
        if is_step and (foreign := detect.foreign_files(folder)) and all(file.name in foreign for file in files):
            return [self.row(folder, None)[0]], []
        if is_step and not (files or has_parts):
            reason = f"{folder} is named like a step, but holds no weights. Its save may not have ended."
            facts = {"bytes": _size(folder.walk()), "verdict": "error", "can_resume": False, "reason": reason}
            return [_new_row(str(folder)) | facts], []
        rows = []
        for file in files:
            with contextlib.suppress(NoTensorsError):
                rows.append(self.row(folder, file)[0])
        return rows, children

    def _note_if_stale(self, row: Row, folder: Folder) -> None:
        """Rule out a model in a run's own folder if opening that folder gives a later step."""
        with unless_unreadable():
            if (opened := detect.read_at(folder, None, None, self._hints).path) != row["path"]:
                row["is_ruled_out"] = True
                row.setdefault("reason", f"The model in {folder} itself is of an earlier step than {opened}.")

    def row(self, folder: Folder, file: File | None) -> tuple[Row, CheckpointIndex | None]:
        path = str(file or folder)
        row = _new_row(path) | {"bytes": file.size if file else _size(folder.walk())}
        read = partial(detect.read_at, folder, file, None if file else detect.ITSELF, self._hints)
        try:
            index, found = examine(read, self._deep, self._options)
        except (HintError, StoreError, UnsupportedError) as error:
            return row | {"verdict": "unknown", "reason": str(error)}, None
        worst = min(found, key=lambda one: (SEVERITIES.index(one.severity), one.code == "gap"), default=None)
        row |= (
            {"verdict": "unknown" if worst.code == "reader-failed" else worst.severity, "reason": worst.message}
            if worst and worst.severity != "info"
            else {"verdict": "good"}
        )
        codes = {finding.code for finding in found}
        is_whole = index is not None and has_weights(index) and codes.isdisjoint(("cannot-resume", "part-of-model"))
        row |= {"is_ruled_out": not is_whole, "is_flawed": "damaged-side-file" in codes}
        row["can_resume"] = can_resume(index, found).possible
        if index:
            row |= {"format": index.format, "step": index.step, **asdict(index.topology)}
            row["assumptions"] = [assumption.text for assumption in index.assumptions]
            row["contents"] = Contents.of(index)
            row |= {"open": read, "fingerprint": fingerprint(index)}
            self._note_log(row, index)
        if index and not file:
            row["bytes"] = _size(entry.file for entry in index.files if folder.relative(entry.file))
        return row, index


def _weight_files(folder: Folder) -> list[File]:
    """Return the files that may each be a checkpoint. The Trainer's own state is none."""
    if any(map(TRAINER_FILE.fullmatch, folder.files)):
        return [
            one for name, one in folder.files.items() if not BESIDE_WEIGHTS.fullmatch(name) and may_hold_weights(one)
        ]
    return [file for name, file in folder.files.items() if name.endswith(TENSOR_SUFFIXES)]


def _size(files: Iterator[File]) -> int:
    return sum({file.inode or file: file.size for file in files}.values())


def _new_row(path: str) -> Row:
    return {"path": path, "run": run_of(path)}


def _age(row: Row) -> int:
    """Return the step; where the files do not record it, the number in its name."""
    return next(one for one in (row.get("step"), number_in(row["path"]), UNNUMBERED) if one is not None)
