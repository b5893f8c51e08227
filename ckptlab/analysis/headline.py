"""What people ask first of a checkpoint. Each answer is None unless the files give it."""

from __future__ import annotations

from collections import Counter

from ckptlab.analysis.runs.logged import log_of, saved_entry
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.core.topology import Grid
from ckptlab.models.config import saved_config
from ckptlab.models.quantised import decoding_names

LONGEST_NAME = 80  # characters
LEAST_SHARE = 0.01  # of the elements. Below it lie counters, and the buffers that the files do not mark.


def architecture(index: CheckpointIndex) -> str | None:
    """Return the class or the model type that a saved config names. Tensor names fit too many models to tell."""
    config = saved_config(index)
    classes = config.get("architectures")
    names = [*(classes if isinstance(classes, list) else ()), config.get("model_type")]
    return next((name[:LONGEST_NAME] for name in names if isinstance(name, str) and name), None)


def dtypes(index: CheckpointIndex) -> list[str]:
    """Return the dtypes of the weights, the commonest first. Buffers, scales and rare ones are left out."""
    elements, is_whole, scales = Counter[str](), True, decoding_names(index)
    for name, states in index.table.by_name.items():
        if name in index.training.buffers or name in index.table.ties or name in scales:
            continue
        if WEIGHT in states:
            info = index.table.tensors[states[WEIGHT]]
            elements[info.dtype] += info.numel
        elif MASTER in states:  # ZeRO-3 saves masters alone, and the dtype that they are cast to
            elements[index.training.dtype or ""] += index.table.tensors[states[MASTER]].numel
            is_whole &= index.training.dtype is not None
    least = elements.total() * LEAST_SHARE
    return [dtype for dtype, count in elements.most_common() if count > least] if is_whole else []


def loss(index: CheckpointIndex) -> tuple[float | None, int | None]:
    """Return the last training loss that was saved, and the step at which it was logged."""
    log = log_of(index)
    return saved_entry(index, log).loss, max(log, default=index.step)


def trainable(index: CheckpointIndex) -> int | None:
    """Count the parameters for which the optimizer keeps state, if its groups do not say otherwise."""
    table = index.table
    if index.is_rescued:
        return None
    if UNNAMED in table.states:  # whose the state is may be unknown while its size is not
        sizes = [group.parameters for group in index.training.groups]
        moments = sum(info.numel for info in table.tensors if info.state == UNNAMED and info.name.endswith(".exp_avg"))
        is_whole = None not in sizes and sum(filter(None, sizes)) == moments and Grid.of(index.topology).world == 1
        return moments if is_whole and moments else None
    trained = {name for name, states in table.by_name.items() if states.keys() - {WEIGHT, MASTER}} - table.ties.keys()
    grouped = {table.ties.get(name, name) for group in index.training.groups for name in group.names}
    if not trained or grouped - trained:  # a name with no state is frozen, or has had no gradient yet
        return None
    own = (table.pick(name, None) for name in trained)
    numbers = [number for number in own if number is not None]
    return sum(table.tensors[number].numel for number in numbers) if len(numbers) == len(trained) else None
