"""The files that a trainer leaves beside a checkpoint: reading them, and carrying them to a reshaped one."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.serving_files import CHAT_TEMPLATES, HOLDS_A_SECRET, serving_files
from ckptlab.formats.output import copy_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

TRAINER_PICKLE = re.compile(r"(training_args)\.bin|(scheduler)\.pt")
RANK_RNG_STATE = re.compile(r"rng_state_([0-9]+)\.pth")
OF_ONE_LAYOUT = re.compile(r"latest(_universal)?|.*_states\.pt|.*_trainer_state\.pth")
TRAINER_STATE = "trainer_state.json"
# In a Trainer's step, what one way of training saves and another does not: weights, optimizer state, and their tools.
OF_ONE_BACKEND = re.compile(
    r"(?!training_args\.bin).*\.(safetensors|bin|distcp|metadata)(\..*)?|optimizer.*|zero_to_.*"
)


def read_side_files(builder: IndexBuilder) -> dict[str, Any]:
    """Read the usual JSON files and the pickles of Hugging Face's Trainer, and return their contents by stem."""
    values = builder.side_files()
    for match, file in builder.run.matching(TRAINER_PICKLE):
        values[match[1] or match[2]] = plain(builder.load(file, "metadata"))
    if templates := builder.run.folders.get(CHAT_TEMPLATES):
        for file in templates.files.values():
            builder.note(file, "other")
    return values


def carried_side_files(index: CheckpointIndex, plan: ShardingPlan, folder: Folder) -> Iterator[OutputFile]:
    """Copy the files of `folder` that hold no piece, name no step, and belong to no rank that is gone."""
    return _carried(index, plan, folder.files)


def is_trainer_step(index: CheckpointIndex) -> bool:
    """Say whether Hugging Face's Trainer left its state beside this checkpoint."""
    return any(entry.label == TRAINER_STATE for entry in index.files)


def trainer_files(index: CheckpointIndex, plan: ShardingPlan) -> Iterator[OutputFile]:
    """Copy what a Trainer's step holds whichever way it trains: its state, scheduler, config and tokenizer."""
    files = {
        label: file
        for file, label, *_ in index.files
        if posixpath.dirname(label) in ("", CHAT_TEMPLATES) and not OF_ONE_BACKEND.fullmatch(label)
    }
    return _carried(index, plan, files if is_trainer_step(index) else {})


def _carried(index: CheckpointIndex, plan: ShardingPlan, files: Mapping[str, File]) -> Iterator[OutputFile]:
    holding = {record.file for record in index.records}
    secrets = {name for name, reason in serving_files([index]).left.items() if reason == HOLDS_A_SECRET}
    for name, file in files.items():
        if name in secrets:
            continue
        rng = RANK_RNG_STATE.fullmatch(name)
        if not (file in holding or OF_ONE_LAYOUT.fullmatch(name) or (rng and int(rng[1]) >= plan.grid.world)):
            yield copy_of(name, file)
