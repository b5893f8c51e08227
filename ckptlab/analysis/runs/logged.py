"""The loss, learning rate and gradient norm that a trainer saved with a step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.storage.containers.unpickling import fields

LOSS_KEYS = ("loss", "train_loss", "training_loss", "train/loss", "lm_loss", "lm loss")
RATE_KEYS = ("learning_rate", "lr", "_last_lr", "last_lr")
NORM_KEYS = ("grad_norm", "gradient_norm", "global_grad_norm", "train/grad_norm")
# Where the figures of the step itself are kept. Arguments and configs are not among them: they have the peak rate.
HOLDERS = ("client_state", "metrics", "train_state", "scheduler", "lr_scheduler", "lr_schedulers", "LR_Scheduler")


class Entry(NamedTuple):
    """What was logged at one step. A figure that was not saved is None; NaN is a saved NaN."""

    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None


def log_of(index: CheckpointIndex) -> dict[int, Entry]:
    """Return the training log that a step holds, by step. Only Hugging Face's Trainer and PaddleNLP's keep one."""
    history, log = fields(index.metadata.get("trainer_state")).get("log_history"), {}
    for line in map(fields, history if isinstance(history, list) else ()):
        step, entry = line.get("step", line.get("global_step")), _entry([line], ("loss",))
        if isinstance(step, int) and entry.loss is not None:
            # By default the Trainer logs a NaN loss as 0.
            is_hidden = entry.loss == 0 and entry.grad_norm is not None and math.isnan(entry.grad_norm)
            log[step] = entry._replace(loss=math.nan) if is_hidden else entry
    return log


def saved_entry(index: CheckpointIndex, log: Mapping[int, Entry]) -> Entry:
    """Return the last line of a step's log. Without one, look where other trainers and users' own loops save these."""
    if log:
        return log[max(log)]
    values = index.metadata
    places = [values, *(fields(_first(values.get(key))) for key in HOLDERS), *_monitored(values)]
    entry, rates = _entry(places, LOSS_KEYS), (number(group.settings.get("lr")) for group in index.training.groups)
    return entry._replace(learning_rate=max((one for one in rates if one is not None), default=entry.learning_rate))


def number(value: Any) -> float | None:
    """Return a saved figure as a float. Some trainers write them as text, and schedulers keep one for each group."""
    try:
        return None if isinstance(value, bool) else float(_first(value))
    except (TypeError, ValueError, OverflowError):
        return None


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _monitored(values: Mapping[str, Any]) -> Iterable[Mapping[str, Any]]:
    """Yield the metric that each of Lightning's ModelCheckpoint callbacks watches."""
    callbacks = map(fields, fields(values.get("callbacks")).values())
    return ({str(state.get("monitor")): state.get("current_score")} for state in callbacks)


def _entry(places: list[Mapping[str, Any]], loss_keys: tuple[str, ...]) -> Entry:
    def find(keys: tuple[str, ...]) -> float | None:
        found = (number(place[key]) for place in places for key in keys if key in place)
        return next((one for one in found if one is not None), None)

    return Entry(find(loss_keys), find(RATE_KEYS), find(NORM_KEYS))
