"""The files that a trainer leaves beside a checkpoint: reading them, and carrying them to a reshaped one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.output import copy_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.folders import Folder

TRAINER_PICKLE = re.compile(r"(training_args)\.bin|(scheduler)\.pt")
RANK_RNG_STATE = re.compile(r"rng_state_([0-9]+)\.pth")
OF_ONE_LAYOUT = re.compile(r"latest(_universal)?|.*_states\.pt|.*_trainer_state\.pth")


def read_side_files(builder: IndexBuilder) -> dict[str, Any]:
    """By stem: the usual JSON files, and the pickles of Hugging Face's Trainer, whichever framework it ran on."""
    values = builder.side_files()
    for match, file in builder.run.matching(TRAINER_PICKLE):
        values[match[1] or match[2]] = plain(builder.load(file, "metadata"))
    return values


def carried_side_files(index: CheckpointIndex, plan: ShardingPlan, folder: Folder) -> Iterator[OutputFile]:
    """Those in `folder` that hold no piece, name no step, and belong to no rank that is gone."""
    holding = {record.file for record in index.records}
    for name, file in folder.files.items():
        rng = RANK_RNG_STATE.fullmatch(name)
        if not (file in holding or OF_ONE_LAYOUT.fullmatch(name) or (rng and int(rng[1]) >= plan.grid.world)):
            yield copy_of(name, file)
