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
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.checks.resuming import TRAINER_FILE, Contents, can_resume, has_weights, lacks_beside
from ckptlab.api.checking import examine
from ckptlab.basics.findings import SEVERITIES
from ckptlab.basics.progress import Progress
from ckptlab.basics.units import some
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
COLUMNS = ("path", "run", "format", *NUMBERS, "verdict", "newest_good", "reason", "can_resume")
STEP_NAME = re.compile(r"(?:.*(?:step|iter|epoch|checkpoint|ckpt)\D{0,6})?([0-9]{1,18})\D*", re.IGNORECASE)
BESIDE_WEIGHTS = re.compile(r"optimizer(_0|\.pt|\.bin)|additional_chat_templates")  # in a step of the Trainer
Row = dict[str, Any]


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
    """A row per checkpoint under `folder`, by run and step. The options are those of `ckptlab.check`."""
    import pandas as pd

    top, file = locate(folder, storage_options)
    parse_hints(hints, top)
    scanner = _Scanner(hints, deep, JobOptions("cpu", progress, cancel, executor))
    rows = [scanner.row(top, file)[0]] if file else list(scanner.rows(top))
    rows.sort(key=lambda row: (natural_key(row["run"]), _age(row), natural_key(row["path"])))
    for _, run in itertools.groupby(rows, key=lambda row: row["run"]):
        _compare(steps := list(run))
        _mark_newest_good(steps)
    kinds = dict.fromkeys(NUMBERS, "Int64") | {"newest_good": "bool", "can_resume": "boolean"}
    frame = pd.DataFrame(rows, columns=list(COLUMNS)).astype(kinds)
    frame.attrs["assumptions"] = {row["path"]: row.get("assumptions", []) for row in rows}
    return frame


def _compare(steps: list[Row]) -> None:
    """Note what each step lacks that the earlier ones of its numbered series have."""
    series: dict[str, list[Contents]] = {}
    for row in (row for row in steps if "contents" in row):
        earlier = series.setdefault(re.sub("[0-9]+", "", row["path"]), [])
        lacking, is_needed = lacks_beside(row["contents"], earlier)
        earlier.append(row["contents"])
        if lacking:
            row |= {"is_flawed": True, "can_resume": row["can_resume"] and not is_needed}
            row.setdefault("reason", f"{row['path']} lacks {some(lacking)}, which earlier steps have.")


def _mark_newest_good(steps: list[Row]) -> None:
    """Prefer a step that can resume, and then one with no file cut or lost. `steps` are the oldest first."""
    sound = [row for row in steps if row["verdict"] in ("good", "warning") and not row["is_ruled_out"]]
    newest = max(reversed(sound), key=lambda row: (row["can_resume"], not row["is_flawed"]), default=None)
    for row in steps:
        row["newest_good"] = row is newest


class _Scanner:
    def __init__(self, hints: Mapping[str, Any] | None, deep: bool, options: JobOptions) -> None:
        self._hints, self._deep, self._options = hints, deep, options

    def rows(self, top: Folder) -> Iterator[Row]:
        """Links are followed last, so that a folder is listed under its own name, and once."""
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
                rows, children = [_place(str(folder)) | {"verdict": "unknown", "reason": str(error)}], []
            yield from rows
            for child in children:
                (pending.append if child.is_local and os.path.islink(str(child)) else pending.appendleft)(child)

    def _visit(self, folder: Folder) -> tuple[list[Row], list[Folder]]:
        """The checkpoints here, and the subfolders that are no part of one."""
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
            return [_place(str(folder)) | facts], []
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
        row = _place(path) | {"bytes": file.size if file else _size(folder.walk())}
        try:
            index, found = examine(
                lambda: detect.read_at(folder, file, None if file else detect.ITSELF, self._hints),
                self._deep,
                self._options,
            )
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


def _place(path: str) -> Row:
    """A run is the folder above the parts of the path that name a step, such as `checkpoint-3/global_step3`."""
    *above, parent, name = ["", *path.split("/")]
    if STEP_NAME.fullmatch(parent) and not parent[0].isdigit():
        part = "" if STEP_NAME.fullmatch(name) or "." in name else f"/*/{name}"  # an actor and a critic are two runs
        return {"path": path, "run": "/".join(above[1:]) + part}
    step = detect.NAMES_A_STEP.fullmatch(above[-1]) if above else None
    if step and step[1] and not STEP_NAME.fullmatch(name):  # one model of a step, as in checkpoint-3/unet/model.pt
        return {"path": path, "run": "/".join([*above[1:-1], "*", parent, name])}
    return {"path": path, "run": "/".join([*above[1:], parent])}


def _age(row: Row) -> int:
    """The step; where the files do not record it, the number in its name."""
    if row.get("step") is not None:
        return row["step"]
    names = (STEP_NAME.fullmatch(name) for name in row["path"].split("/")[:-4:-1])
    return next((int(match[1]) for match in names if match), -1)
