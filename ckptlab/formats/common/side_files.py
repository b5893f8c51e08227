"""The files that a trainer leaves beside a checkpoint: reading them, and carrying them to a reshaped one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptlab.formats.common.reading import Reading
from ckptlab.formats.output import OutputFile, copy_of
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.placement import Scheme
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.folders import Folder

TRAINER_PICKLE = re.compile(r"(training_args)\.bin|(scheduler)\.pt")
RANK_RNG_STATE = re.compile(r"rng_state_([0-9]+)\.pth")
OF_ONE_LAYOUT = re.compile(r"latest(_universal)?|.*_states\.pt|.*_trainer_state\.pth")


def read_side_files(reading: Reading) -> dict[str, Any]:
    """By stem: the usual JSON files, and the pickles of Hugging Face's Trainer, whichever framework it ran on."""
    values = reading.side_files()
    for match, file in reading.run.matching(TRAINER_PICKLE):
        values[match[1] or match[2]] = plain(reading.load(file, "metadata"))
    return values


def carried_side_files(snapshot: Snapshot, scheme: Scheme, folder: Folder) -> Iterator[OutputFile]:
    """Those in `folder` that hold no piece, name no step, and belong to no rank that is gone."""
    holding = {record.file for record in snapshot.records}
    for name, file in folder.files.items():
        rng = RANK_RNG_STATE.fullmatch(name)
        if not (file in holding or OF_ONE_LAYOUT.fullmatch(name) or (rng and int(rng[1]) >= scheme.grid.world)):
            yield copy_of(name, file)
