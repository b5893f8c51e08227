"""Telling whether the model in a run's own folder is the run's result, or was left there before the run went on."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import WEIGHT
from ckptlab.errors import unless_unreadable
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize
from ckptlab.storage.probes import probe, rounded
from ckptlab.storage.tensors import StoredTensor

MOST_WEIGHTS, MOST_EARLIER_STEPS = 64, 4  # that are compared; each costs requests to a store


def age(
    model: CheckpointIndex | None, steps: Sequence[str], open_step: Callable[[str], CheckpointIndex | None]
) -> Literal["current", "earlier", "unknown"]:
    """Place `model` among the steps, which are named oldest first. What cannot be opened is None."""
    if model is None or (newest := open_step(steps[-1])) is None:
        return "unknown"
    best = _restored_at_end(newest)
    if _same_weights(model, newest) or (best in steps and _same_weights(model, open_step(best))):
        return "current"
    if any(_same_weights(model, open_step(name)) for name in reversed(steps[-1 - MOST_EARLIER_STEPS : -1])):
        return "earlier"
    if model.step is None or newest.step is None:
        return "unknown"
    return "earlier" if model.step < newest.step else "current"


def _restored_at_end(step: CheckpointIndex) -> str:
    """Return the name of the best step, if the Trainer was told to end with it."""
    args, state = (fields(step.metadata.get(stem)) for stem in ("training_args", "trainer_state"))
    return posixpath.basename(str(state.get("best_model_checkpoint"))) if args.get("load_best_model_at_end") else ""


def _same_weights(model: CheckpointIndex, step: CheckpointIndex | None) -> bool:
    """Compare how some weights begin. They are spread over the model, since part of it may be frozen."""
    if step is None:
        return False
    names, compared = [name for name in model.table.by_name if name in step.table.by_name], False
    with unless_unreadable():
        for at in np.linspace(0, len(names) - 1, min(len(names), MOST_WEIGHTS)).round().astype(int):
            if (ours := _first_row(model, names[at])) and (theirs := _first_row(step, names[at])):
                count, dtype = min(ours.numel, theirs.numel), min(ours.dtype, theirs.dtype, key=itemsize)
                a, b = (rounded(probe(one.corner((count,))), dtype) for one in (ours, theirs))
                if not np.array_equal(a, b, equal_nan=True):
                    return False
                compared = True
        return compared
    return False


def _first_row(index: CheckpointIndex, name: str) -> StoredTensor | None:
    """Return as much of a weight's first row as its first piece has."""
    table = index.table
    tensor = table.by_name[name].get(WEIGHT, table.pick(name, None))
    if tensor is None or not (info := table.tensors[tensor]).shape or info.dtype not in TRAINING_FLOATS:
        return None
    pieces, axis = table.pieces(table.primaries(tensor)), len(info.shape) - 1
    for at in np.flatnonzero((pieces.start == 0) & ~table.boxes.offset[pieces.box].any(1)).tolist():
        size, stride = (int(column[pieces.box[at], axis]) for column in (table.boxes.size, table.boxes.strides))
        record, count = index.records[pieces.record[at]], min(size, int(pieces.stop[at]))
        return StoredTensor(record, info.dtype, (count,), int(pieces.origin[at]), (stride,))
    return None
