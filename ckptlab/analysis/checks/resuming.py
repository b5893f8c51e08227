"""Whether training can go on from a step. Whole weights are not enough: a save may be killed after them."""

from __future__ import annotations

import functools
import operator
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, FileEntry
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.errors import unless_unreadable
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File

OPTIMIZER = "optimizer state"
OPTIMIZER_FILE = re.compile(r"optimizer.*\.(pt|pth|bin|distcp|pdopt|safetensors)")
TRAINER_STEP = re.compile(r".*/(tmp-)?checkpoint-[0-9]+(/global_step[^/]*)?")
TRAINER_FILE = re.compile(r"trainer_state\.json|training_args\.bin|rng_state.*")
# What saves write, unlike the notes and results that people leave in a step. The model's files are not read to resume.
STATE_FILE = re.compile(r".*(optim|sched|rng|random_state|scaler|trainer_state|data_?loader|sampler|extra_state).*")
MODEL_FILE = re.compile(r"tokenizer.*|(\w+_)?config\.json|chat_template.*|training_args\.bin|model.*\.safetensors")


class Resume(NamedTuple):
    possible: bool | None
    reason: str  # a sentence that says what the answer rests on


class Contents(NamedTuple):
    """What a step holds, for comparison with the others of its run."""

    has_optimizer: bool
    layout: object  # steps of one layout have the same files
    files: Counter[str]  # by name, with `*` for each number

    @classmethod
    def of(cls, index: CheckpointIndex) -> Contents:
        names = (entry.file.name for entry in _entries(index))
        saved = (name for name in names if STATE_FILE.fullmatch(name) or MODEL_FILE.fullmatch(name))
        files = Counter(re.sub("[0-9]+", "*", name) for name in saved)
        return cls(_has_optimizer(index), (index.format, index.topology), files)


def resume_findings(index: CheckpointIndex) -> Iterator[Finding]:
    if lacking := list(_lacks_for_trainer(index)):
        message = (
            f"{index.path} lacks {' and '.join(lacking)}, so the Trainer would fail to resume, or start part of the "
            "run anew. Its save may not have ended. Use an earlier step to resume."
        )
        yield Finding("warning", "cannot-resume", message)


def can_resume(index: CheckpointIndex | None, findings: Sequence[Finding]) -> Resume:
    """Judge a step by its own files and by what a check found in them. `index` is None if they could not be read."""
    if any(finding.code == "reader-failed" for finding in findings):
        return Resume(None, "Whether it can resume is not known.")
    if index is None or any(finding.severity == "error" for finding in findings):
        return Resume(False, "It cannot resume: it has errors.")
    if lacking := list(_lacks_for_trainer(index)):
        return Resume(False, f"It cannot resume: it lacks {' and '.join(lacking)}.")
    if not has_weights(index):
        return Resume(False, "It cannot resume: it has no weights.")
    if not _has_optimizer(index):
        return Resume(False, "It cannot resume: it has weights, and no optimizer state.")
    damaged = (posixpath.basename(one.file or "") for one in findings if one.code == "damaged-side-file")
    if needed := list(filter(STATE_FILE.fullmatch, damaged)):
        return Resume(False, f"It cannot resume: it has damage in {some(needed)}.")
    return Resume(True, "It can resume: it has weights and optimizer state, and lacks nothing that its files call for.")


def has_weights(index: CheckpointIndex) -> bool:
    """Say whether there is a model, and not a trainer's state alone."""
    return not {WEIGHT, MASTER}.isdisjoint(index.table.states)


def lacks_beside(step: Contents, earlier: Sequence[Contents]) -> tuple[list[str], bool]:
    """Return what the earlier steps of a run have and `step` lacks, and whether a resume reads any of that."""
    if not step.has_optimizer and any(one.has_optimizer for one in earlier):
        return [OPTIMIZER], True
    alike = [one.files for one in earlier if one.layout == step.layout]
    lacking = list(functools.reduce(operator.and_, alike) - step.files) if alike else []
    return lacking, any(map(STATE_FILE.fullmatch, lacking))


def _entries(index: CheckpointIndex) -> Sequence[FileEntry]:
    """Return the step's files. Those beside a DeepSpeed tag count, and those beside a lone file do not."""
    return [entry for entry in index.files if str(entry.file) == index.path] or index.files


def _has_optimizer(index: CheckpointIndex) -> bool:
    in_files = any(entry.role == "optimizer" or OPTIMIZER_FILE.fullmatch(entry.label) for entry in _entries(index))
    return bool(in_files or index.training.groups or set(index.table.states) - {WEIGHT, UNNAMED})


def _lacks_for_trainer(index: CheckpointIndex) -> Iterator[str]:
    """Yield what is missing from a step of Hugging Face's Trainer. A final model is no step."""
    names, has_optimizer = {entry.file.name: entry.file for entry in _entries(index)}, _has_optimizer(index)
    stems = {name.partition(".")[0] for name in names}
    # Accelerate alone names its FSDP folders the same, and saves `random_states` with them.
    under_fsdp = any(entry.label.startswith("pytorch_model_fsdp") for entry in index.files)
    by_trainer = any(map(TRAINER_FILE.fullmatch, names)) or (under_fsdp and "random_states_0" not in stems)
    is_step = (by_trainer and TRAINER_STEP.fullmatch(index.path)) or (
        "log_history" in fields(index.metadata.get("trainer_state")) and (has_optimizer or "scheduler" in stems)
    )
    if not is_step or fields(index.metadata.get("training_args")).get("save_only_model"):
        return
    if not has_optimizer:
        yield OPTIMIZER
    if "scheduler" not in stems and not index.metadata.get("lr_scheduler"):  # DeepSpeed saves a scheduler of its own
        yield "scheduler.pt"
    if "trainer_state.json" not in names:
        yield "trainer_state.json"
    if index.format == "deepspeed" and not _is_named_by(index, names.get("latest")):
        yield "a `latest` that names it"


def _is_named_by(index: CheckpointIndex, pointer: File | None) -> bool:
    with unless_unreadable():
        return bool(
            pointer and posixpath.basename(pointer.text().strip().rstrip("/")) == posixpath.basename(index.path)
        )
    return False
