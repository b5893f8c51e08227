"""Filling a config's "auto" values, as transformers' Trainer and ModelScope's DeepspeedHook do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlab.analysis.zero_config.kinds import is_auto
from ckptlab.analysis.zero_config.settings import SECTION
from ckptlab.basics.findings import Finding
from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import is_whole
from ckptlab.errors import CkptlabError
from ckptlab.formats.common.settings import SPELLINGS

Settings = Mapping[str, Any]
ARGUMENTS: dict[str, tuple[Any, str, Any]] = {  # the Trainer's default; ModelScope's key under `train`, and its default
    "per_device_train_batch_size": (8, "dataloader.batch_size_per_gpu", 4),
    "gradient_accumulation_steps": (1, "optimizer.options.cumulative_iters", 1),
    "max_grad_norm": (1.0, "clip_grad", 1.0),
    "learning_rate": (5e-5, "optimizer.lr", 2e-5),
    "adam_beta1": (0.9, "optimizer.adam_beta1", 0.9),
    "adam_beta2": (0.999, "optimizer.adam_beta2", 0.999),
    "adam_epsilon": (1e-8, "optimizer.adam_epsilon", 1e-8),
    "weight_decay": (0.0, "optimizer.weight_decay", 0.0),
    "warmup_steps": (0, "optimizer.options.warmup.warmup_steps", 0),
    "warmup_ratio": (0.0, "optimizer.options.warmup.warmup_ratio", 0.0),
    "fp16": (False, "use_fp16", False),
    "bf16": (False, "bf16", False),
}
COPIED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}


class Offer(NamedTuple):
    key: str
    value: Any  # None if the settings do not give it
    origin: str
    binding: bool = True  # an explicit value must agree


@dataclass
class Filling:
    origins: dict[str, str] = field(default_factory=dict)  # by the dotted key that they filled
    findings: list[Finding] = field(default_factory=list)


def at(settings: Any, key: str, default: Any = None) -> Any:
    """The value under a dotted key."""
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, Mapping) else None
    return default if settings is None else settings


def fill(config: dict[str, Any], model: Settings | None, trainer: Settings | None) -> Filling:
    """Fills `config` in place. A `trainer` with a `train` section is ModelScope's configuration.json."""
    filling, modelscope = Filling(), isinstance(at(trainer, "train"), Mapping)
    offers = [*_sizes(config, model or {}, modelscope), *(() if trainer is None else _training(trainer, modelscope))]
    for key, value, origin, binding in offers:
        parent, _, last = key.rpartition(".")
        given = at(config, key)
        if given is None or value is None:
            continue
        if is_auto(given):
            (at(config, parent) if parent else config)[last] = value
            filling.origins[key] = f"auto, from {origin}"
        elif binding and (list(given) if isinstance(given, tuple) else given) != value:
            message = f'{key} is {given!r}, and {origin} gives {value!r}, so the trainer would stop. Write "auto".'
            filling.findings.append(Finding("error", "conflict", message, key))
    stage = _hook(trainer, "DeepspeedHook").get("zero_stage")
    if stage is not None and isinstance(config.get(SECTION), dict):  # the hook does this after filling
        config[SECTION]["stage"] = stage
        filling.origins[f"{SECTION}.stage"] = "the hook's zero_stage"
    needs = {offer.key: offer.origin for offer in offers}
    filling.findings += [_unfilled(key, needs.get(key), trainer) for key in _autos(config)]
    return filling


def _autos(section: Settings, prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if is_auto(value):
            yield f"{prefix}{key}"
        elif isinstance(value, Mapping) and key != "zenflow":  # where "auto" is a real value
            yield from _autos(value, f"{prefix}{key}.")


def _unfilled(key: str, need: str | None, trainer: Settings | None) -> Finding:
    inside = key.startswith(f"{SECTION}.")
    if need:
        advice = f"It follows from {need}: give that in {'model' if inside else 'trainer'}=."
    elif inside:
        advice = "No trainer fills it here, so DeepSpeed takes the default."
    else:
        advice = "Give trainer= to fill it." if trainer is None else "The trainer does not fill it. Write a value."
    message = f'{key} is still "auto". {advice}'
    # With a need, the table shows a default that the run would not have.
    return Finding("warning" if inside and need else "info", "unfilled", message, key.removeprefix(f"{SECTION}."))


def _sizes(config: Settings, model: Settings, modelscope: bool) -> Iterator[Offer]:
    models = [model, at(model, "text_config", {})]
    lists = [listed for one in models if isinstance(listed := at(one, "hidden_sizes"), list | tuple)]
    widths = [size for sizes in lists for size in sizes if is_whole(size, 1)]
    hidden = first_whole(models, SPELLINGS["hidden"], 1) or max(widths, default=0)
    sizes: dict[str, float] = {"reduce_bucket_size": hidden * hidden}
    if at(config, f"{SECTION}.stage") == 3:
        ahead = 0.9 * hidden * hidden
        sizes["stage3_prefetch_bucket_size"] = ahead if modelscope else int(ahead)
        sizes["stage3_param_persistence_threshold"] = 10 * hidden
    for key, size in sizes.items():
        yield Offer(f"{SECTION}.{key}", size if hidden else None, "hidden_size", binding=False)


def _hook(trainer: Settings | None, kind: str) -> Settings:
    hooks = at(trainer, "train.hooks")
    return next((hook for hook in hooks if at(hook, "type") == kind), {}) if isinstance(hooks, list) else {}


def _number(trainer: Settings, key: str, default: Any = None) -> Any:
    value = at(trainer, key, default)
    with contextlib.suppress(TypeError):
        if value is None or math.isfinite(value):
            return value
    raise CkptlabError(f"The trainer's {key} is {value!r}. Give a number, or true or false for a switch.")


def _training(trainer: Settings, modelscope: bool) -> Iterator[Offer]:
    keys = {name: f"train.{theirs}" if modelscope else name for name, (_, theirs, _) in ARGUMENTS.items()}
    args = {name: _number(trainer, keys[name], row[2 if modelscope else 0]) for name, row in ARGUMENTS.items()}
    yield from (Offer(key, args[name], keys[name]) for key, name in COPIED.items())
    yield Offer("optimizer.params.betas", [args["adam_beta1"], args["adam_beta2"]], "adam_beta1 and adam_beta2")
    yield Offer("scheduler.params.warmup_min_lr", 0, "the trainer's rule", binding=False)

    world = _number(trainer, "world_size") or _number(trainer, "megatron.world_size")
    batch = world and world * args["per_device_train_batch_size"] * args["gradient_accumulation_steps"]
    yield Offer("train_batch_size", batch, "world_size x batch x accumulation")

    fp16, bf16 = (bool(args[name] or at(trainer, f"{name}_full_eval")) for name in ("fp16", "bf16"))
    apex = modelscope and fp16 and at(trainer, "train.fp16_backend") == "apex"
    yield Offer("fp16.enabled", fp16 and not apex, keys["fp16"])
    yield Offer("bf16.enabled", bf16, keys["bf16"])
    if modelscope:
        level = _hook(trainer, "ApexAMPOptimizerHook").get("opt_level") or at(trainer, "train.fp16_opt_level") or "O1"
        yield Offer("amp.enabled", apex, "train.fp16_backend")
        yield Offer("amp.opt_level", level, "train.fp16_opt_level")
    yield from _schedule(trainer, args, modelscope)


def _schedule(trainer: Settings, args: Settings, modelscope: bool) -> Iterator[Offer]:
    if modelscope:
        epochs, iterations = _number(trainer, "train.max_epochs"), _number(trainer, "train.train_iters_per_epoch")
        total = epochs and iterations and epochs * (iterations // max(args["gradient_accumulation_steps"], 1))
        origin = "train.max_epochs and train.train_iters_per_epoch"
    else:
        total, origin = max(_number(trainer, "max_steps", 0), 0), "max_steps"
    yield Offer("scheduler.params.total_num_steps", total or None, origin)
    steps = args["warmup_steps"]
    ratio = steps or args["warmup_ratio"]  # the Trainer takes a fraction of a step as a ratio
    if steps < 1 and ratio and not total:
        yield Offer("scheduler.params.warmup_num_steps", None, origin)
        return
    steps = int(steps) if steps >= 1 else math.ceil((total or 0) * ratio)
    yield Offer("scheduler.params.warmup_num_steps", steps if modelscope else max(steps, 1), "the warm-up settings")
