"""Another framework's Adam in Megatron's words: its groups, its count of steps and its schedule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.options import is_list
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.settings import adam_step
from ckptlab.formats.megatron import groups
from ckptlab.formats.megatron.schedule import schedule_of
from ckptlab.storage.containers.unpickling import fields
from ckptlab.view.described import groups_of
from ckptlab.view.view import View

NEEDED = ("lr", "betas", "eps", "weight_decay")
# What Megatron's Adam does, in the words of torch's and DeepSpeed's.
ADAMW = {"bias_correction": True, "decoupled_weight_decay": True, "amsgrad": False, "maximize": False}


class Run(NamedTuple):
    step: int | None
    groups: Sequence[Group]
    args: Mapping[str, Any]
    top: Mapping[str, Any]  # for the checkpoint's top-level dict
    findings: Sequence[Finding]


NONE = Run(None, (), {}, {}, ())


def converted(view: View, trained: Sequence[str], options: Mapping[str, Any]) -> Run:
    """Return the run under Megatron's two groups, with and without weight decay. `options` are the import's."""
    index, source = view.index, [group for group in groups_of(view) if group.names]
    decaying = {name for name in trained if groups.decays(name, view.tensor(name).shape)}
    main = max(source, key=lambda group: len(decaying.intersection(group.names)), default=Group((), {}))
    count = index.step if (saved := adam_step(main)) is None else int(saved)
    if lacking := [key for key in NEEDED if not _is_usable(key, main.settings.get(key))] + ["step"] * (count is None):
        cause = f"does not save the optimizer's {', '.join(lacking)}, so the run cannot go on as it was"
        raise UnsupportedError(f"{view.path} {cause}. Merge it with format='hf', and import those weights.", view.path)
    step = index.step or count or 0
    schedule, findings = schedule_of(index, main.settings, step, options.get("schedule") or {})
    batch = schedule.global_batch_size
    lr, (beta1, beta2), eps, decay = (main.settings[key] for key in NEEDED)
    shared = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "bias_correction": True, "default_config": True}
    shared |= {"lr_mult": 1.0, groups.OF_EXPERTS: False, "is_decoupled_lr": False}
    shared |= {"max_lr": schedule.lr, "min_lr": schedule.min_lr}
    # Transformer Engine's Adam counts in an int for each group. Without it, torch's counts in a float tensor.
    scalars = {"step": float(count or 0) if options.get("layer_spec") == "local" else count}
    new = [
        Group(
            tuple(name for name in trained if (name in decaying) == decays),
            shared | {"wd_mult": float(decays), "weight_decay": decay if decays else 0.0},
            scalars=scalars,
        )
        for decays in (True, False)
    ]
    args = {"weight_decay": decay, "adam_beta1": beta1, "adam_beta2": beta2, "adam_eps": eps}
    args |= {"clip_grad": _clipping(index), "consumed_train_samples": step * (batch or 0)}
    args |= schedule._asdict() | {"override_opt_param_scheduler": True}
    top = {"opt_param_scheduler": schedule.state(step)}
    findings += [*_changes(index, source, new), *_guesses(step, batch, saved)]
    return Run(step, new, args, top, findings)


def _is_usable(key: str, value: Any) -> bool:
    numbers = value if key == "betas" else [value]
    return is_list(numbers, lambda one: isinstance(one, int | float)) and len(numbers) == 1 + (key == "betas")


def _clipping(index: CheckpointIndex) -> float | None:
    """Return the norm to which gradients were clipped, which is 0 for no clipping, or None if it is not saved."""
    saved = fields(index.metadata.get("training_args")).get("max_grad_norm")
    if index.training.framework == "deepspeed" and index.training.config:
        saved = index.training.config.get("gradient_clipping", saved)
    return float(saved) if isinstance(saved, int | float) else None


def _changes(index: CheckpointIndex, source: Sequence[Group], new: Sequence[Group]) -> Iterator[Finding]:
    """Say which parameters get other settings than they had, as Megatron groups them by its own rule."""
    of_deepspeed = fields(fields(index.training.config.get("optimizer")).get("params"))
    for old in source:
        theirs = {"decoupled_weight_decay": of_deepspeed.get("adam_w_mode", True)}
        theirs |= {key: tuple(one) if isinstance(one, list) else one for key, one in old.settings.items()}
        if not theirs.get("weight_decay"):
            del theirs["decoupled_weight_decay"]
        for group in new:
            ours = {**ADAMW, **group.settings}
            differing = [key for key in (*NEEDED, *ADAMW) if theirs.get(key, ours[key]) != ours[key]]
            if differing and (moved := sorted(set(old.names).intersection(group.names))):
                before, after = (", ".join(f"{key}={one[key]!r:.40}" for key in differing) for one in (theirs, ours))
                message = f"Under Megatron's optimizer, {plural(len(moved), 'parameter')} ({some(moved, 2)}) will have"
                yield Finding("warning", "groups", f"{message} {after}, where the source had {before}.", moved[0])


def _guesses(step: int, batch: int | None, saved_count: Any) -> Iterator[Finding]:
    if saved_count is None:
        message = f"The source does not save Adam's count of updates, so the run's step, {step:,}, is written."
        yield Finding("warning", "default-step", message)
    if batch is None:
        message = "The source does not save its global batch, so Megatron will count its samples from 0."
        yield Finding("warning", "global-batch", f"{message} Give it, as in schedule={{'global_batch_size': 512}}.")
