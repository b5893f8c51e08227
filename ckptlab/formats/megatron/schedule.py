"""Another framework's learning-rate schedule and batch, in the words of Megatron's scheduler."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.storage.containers.unpickling import fields

STYLES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
RANK_RNG = re.compile(r"rng_state(_[0-9]+)?\.pth")  # the Trainer saves one for each rank


class Schedule(NamedTuple):
    peak: float
    style: str = "constant"
    warmup: int = 0  # in steps
    end: int | None = None
    findings: Sequence[Finding] = ()

    def rate(self, step: int) -> float:
        """Return the learning rate that Megatron gives the update after `step` of them."""
        if step < self.warmup:
            return self.peak * step / self.warmup
        if self.style == "constant" or self.end is None:
            return self.peak
        done = min((step - self.warmup) / (self.end - self.warmup), 1)
        return self.peak * (1 - done if self.style == "linear" else (1 + math.cos(math.pi * done)) / 2)

    def args(self) -> dict[str, Any]:
        args = {"lr": self.peak, "min_lr": 0.0, "lr_decay_style": self.style, "lr_warmup_iters": self.warmup}
        return args | {"train_iters": self.end, "override_opt_param_scheduler": True}

    def state(self, step: int, batch: int) -> dict[str, Any]:
        """Return the state of Megatron's scheduler, which counts samples."""
        lengths = {"num_steps": step, "lr_warmup_steps": self.warmup, "lr_decay_steps": self.end or step + 1}
        rates = {"max_lr": self.peak, "min_lr": 0.0, "lr_decay_style": self.style}
        return rates | {key: steps * batch for key, steps in lengths.items()}


def schedule_of(index: CheckpointIndex, group: Mapping[str, Any], step: int, batch: int | None) -> Schedule:
    """Return the Trainer's schedule if Megatron has it and it gives the saved rate. Otherwise hold that rate."""
    lr, schedule = group["lr"], _trainers_schedule(index, group) if batch else None
    if schedule and math.isclose(schedule.rate(step), lr, rel_tol=1e-6, abs_tol=1e-15):
        return schedule
    message = (
        f"The source's learning-rate schedule is not saved, or is not one of Megatron's, so the flags hold the rate at "
        f"{lr:g}, as it was at step {step:,}. To let it fall from there, change --lr-decay-style."
    )
    end = first_whole([fields(index.metadata.get("trainer_state"))], ["max_steps"], 1)
    return Schedule(lr, end=end, findings=[Finding("warning", "schedule", message)])


def _trainers_schedule(index: CheckpointIndex, group: Mapping[str, Any]) -> Schedule | None:
    args, peak = fields(index.metadata.get("training_args")), group.get("initial_lr")
    end = first_whole([fields(index.metadata.get("trainer_state"))], ["max_steps"], 1)
    kind, warmup = str(args.get("lr_scheduler_type")), args.get("warmup_steps") or args.get("warmup_ratio") or 0
    if not (end and kind in STYLES and isinstance(peak, float) and isinstance(warmup, int | float)):
        return None
    if args.get("lr_scheduler_kwargs") or (index.metadata.get("lr_scheduler") and "scheduler" not in index.metadata):
        return None
    steps = 0 if kind == "constant" else math.ceil(warmup * end if warmup < 1 else warmup)
    return Schedule(peak, STYLES[kind], steps, end) if steps < end else None


def global_batch(index: CheckpointIndex) -> int | None:
    """Return the sequences in a step, as DeepSpeed or the Trainer saved them."""
    samples, steps = (first_whole([index.metadata], [key], 1) for key in ("global_samples", "global_steps"))
    if samples and steps and not samples % steps:
        return samples // steps
    micro = first_whole([fields(index.metadata.get("trainer_state"))], ["train_batch_size"], 1)
    steps = first_whole([fields(index.metadata.get("training_args"))], ["gradient_accumulation_steps"], 1)
    ranks = index.topology.dp or sum(bool(RANK_RNG.fullmatch(entry.label)) for entry in index.files)
    return micro * steps * ranks if micro and steps and ranks else None
