"""Another framework's learning-rate schedule and batch, in the words of Megatron's scheduler."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.options import COUNT, Option, checked, kind, one_of
from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import is_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError
from ckptlab.storage.containers.unpickling import fields

STYLES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
RANK_RNG = re.compile(r"rng_state(_[0-9]+)?\.pth")  # the Trainer saves one for each rank
RATE = kind("a number from 0", lambda value: type(value) in (int, float) and 0 <= value < math.inf)
KEYS = (
    Option("lr", RATE, "The highest rate."),
    Option("min_lr", RATE, "The rate at the end."),
    Option("lr_decay_style", one_of("constant", "linear", "cosine"), "How it falls."),
    Option("lr_warmup_iters", kind("a whole number from 0", lambda value: is_whole(value, 0)), "The steps of warm-up."),
    Option("train_iters", COUNT, "The steps of the whole run."),
    Option("global_batch_size", COUNT, "The sequences in a step."),
)


class Schedule(NamedTuple):
    """The fields are Megatron's arguments."""

    lr: float
    min_lr: float = 0.0
    lr_decay_style: str = "constant"
    lr_warmup_iters: int = 0
    train_iters: int | None = None
    global_batch_size: int | None = None

    def obstacle(self) -> str | None:
        """Say why Megatron could not find a step's place in this schedule, if it could not."""
        if self.global_batch_size is None and (self.lr_warmup_iters or self.lr_decay_style != "constant"):
            return "global_batch_size, since Megatron counts samples"
        if (self.train_iters or 0) <= self.lr_warmup_iters and (self.train_iters or self.lr_decay_style != "constant"):
            return "train_iters, beyond the warm-up"
        return "an lr of at least min_lr" if self.lr < self.min_lr else None

    def rate(self, step: int) -> float:
        """Return the learning rate that Megatron gives the update after `step` of them."""
        if step < self.lr_warmup_iters:
            return self.lr * step / self.lr_warmup_iters
        if self.lr_decay_style == "constant" or self.train_iters is None:
            return self.lr
        done = min((step - self.lr_warmup_iters) / (self.train_iters - self.lr_warmup_iters), 1)
        left = 1 - done if self.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + left * (self.lr - self.min_lr)

    def gives(self, rate: float, step: int) -> bool:
        return math.isclose(self.rate(step), rate, rel_tol=1e-6, abs_tol=1e-15)

    def state(self, step: int) -> dict[str, Any]:
        """Return the state of Megatron's scheduler, which counts samples."""
        lengths = {"num_steps": step, "lr_warmup_steps": self.lr_warmup_iters, "lr_decay_steps": self.train_iters}
        rates = {"max_lr": self.lr, "min_lr": self.min_lr, "lr_decay_style": self.lr_decay_style}
        return rates | {key: (steps or 0) * (self.global_batch_size or 0) for key, steps in lengths.items()}


def schedule_of(
    index: CheckpointIndex, group: Mapping[str, Any], step: int, given: Mapping[str, Any]
) -> tuple[Schedule, list[Finding]]:
    """Return the schedule that the files and the user give, if it explains the group's rate. Otherwise hold the rate.

    A user who says how the rate falls is obeyed in any case.
    """
    given = {key: value for key, value in checked(KEYS, given, index.path, "key").items() if value is not None}
    end = first_whole([fields(index.metadata.get("trainer_state"))], ["max_steps"], 1)
    lr, peak = group["lr"], group.get("initial_lr")
    known = {"train_iters": end, "global_batch_size": _global_batch(index), **_trainers_decay(index, end), **given}
    schedule = Schedule(peak if isinstance(peak, float) else lr)._replace(**known)
    if given.keys() - {"global_batch_size"}:
        if lacking := schedule.obstacle():
            raise CkptlabError(f"The schedule for {index.path} needs {lacking}.", index.path, "schedule")
        message = f"The given schedule has a rate of {schedule.rate(step):g} at step {step:,}; the source had {lr:g}."
        return schedule, [Finding("warning", "schedule", message)] * (not schedule.gives(lr, step))
    if "lr_decay_style" in known and not schedule.obstacle() and schedule.gives(lr, step):
        return schedule, []
    message = (
        f"The source's learning-rate schedule is not saved, or is not Megatron's, so the rate is held at {lr:g}. "
        "Say how it falls, as in schedule={'lr_decay_style': 'cosine', 'lr_warmup_iters': 100, 'train_iters': 9000}."
    )
    held = Schedule(lr, train_iters=end, global_batch_size=schedule.global_batch_size)
    return held, [Finding("warning", "schedule", message)]


def _trainers_decay(index: CheckpointIndex, end: int | None) -> dict[str, Any]:
    """Return the style and the warm-up of the Trainer's own scheduler, if it is one that Megatron has."""
    args = fields(index.metadata.get("training_args"))
    style, warmup = str(args.get("lr_scheduler_type")), args.get("warmup_steps") or args.get("warmup_ratio") or 0
    is_plain = style in STYLES and not args.get("lr_scheduler_kwargs") and "scheduler" in index.metadata
    if not (end and is_plain and isinstance(warmup, int | float) and 0 <= warmup < end):
        return {}
    steps = 0 if style == "constant" else math.ceil(warmup * end if warmup < 1 else warmup)
    return {"lr_decay_style": STYLES[style], "lr_warmup_iters": steps}


def _global_batch(index: CheckpointIndex) -> int | None:
    """Return the sequences in a step, as DeepSpeed or the Trainer saved them."""
    samples, steps = (first_whole([index.metadata], [key], 1) for key in ("global_samples", "global_steps"))
    if samples and steps and not samples % steps:
        return samples // steps
    micro = first_whole([fields(index.metadata.get("trainer_state"))], ["train_batch_size"], 1)
    steps = first_whole([fields(index.metadata.get("training_args"))], ["gradient_accumulation_steps"], 1)
    ranks = index.topology.dp or sum(bool(RANK_RNG.fullmatch(entry.label)) for entry in index.files)
    return micro * steps * ranks if micro and steps and ranks else None
