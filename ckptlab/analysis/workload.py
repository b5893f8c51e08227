"""The settings of a training step: those given, over those of a what-if config, over those that the run saved."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.analysis.zero_config import load_config, zero_settings
from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import WEIGHT
from ckptlab.errors import CkptlabError
from ckptlab.storage.dtypes import SHORT_NAMES, main_dtype

ZERO, ACCUMULATION, BATCH = "zero_optimization", "gradient_accumulation_steps", "train_batch_size"
FIRST_WITH_BUCKET_ALL_REDUCE = (0, 12, 4)
COUNTS = {
    "micro_batch": ("train_micro_batch_size_per_gpu", "micro_batch_size", "per_device_train_batch_size"),
    "seq_len": ("seq_length", "seq_len"),
    "accumulation": (ACCUMULATION,),
    "interleave": ("virtual_pipeline_model_parallel_size",),
    "top_k": ("moe_router_topk", "num_experts_per_tok", "topk"),
    "gpus_per_node": (),
}
SWITCHES = {
    "sequence_parallel": ("sequence_parallel",),
    "recompute": ("checkpoint_activations", "gradient_checkpointing", "recompute_method"),
}


@dataclass(frozen=True)
class Workload:
    """A figure is None if it is neither saved nor given."""

    dtype: str  # that the model computes in
    config: Mapping[str, Any]  # the framework's
    zero: Mapping[str, Any]
    zero_changes: tuple[str, ...] = ()  # the ZeRO settings that the what-if config names
    casts: bool = False  # the what-if config names a dtype
    stage: int | None = None  # that the what-if config names, which makes the run DeepSpeed's
    micro_batch: int | None = None
    seq_len: int | None = None
    accumulation: int | None = None
    interleave: int | None = None
    top_k: int | None = None
    capacity_factor: float | None = None
    gpus_per_node: int | None = None
    sequence_parallel: bool = False
    recompute: bool = False
    notes: tuple[str, ...] = ()

    def assuming(self, **figures: int) -> Workload:
        """Return the workload with these in place of the figures that are unknown, and a note that says so."""
        used: dict[str, Any] = {name: value for name, value in figures.items() if getattr(self, name) is None}
        listed = " and ".join(f"{name}={value}" for name, value in used.items())
        note = f"This assumes {listed}, which the files do not say. Give {' and '.join(used)}."
        return replace(self, **used, notes=(*self.notes, note)) if used else self

    def section(self, name: str) -> Mapping[str, Any]:
        return _section(self.config, name)


def workload_of(index: CheckpointIndex, config: Any = None, **given: Any) -> Workload:
    """Combine the settings. Those given must have been checked against their declarations."""
    changes = {} if config is None else load_config(config)
    merged = _overlaid(index.training.config, changes)
    sources = [merged, *(one for one in index.metadata.values() if isinstance(one, Mapping))]
    saved: dict[str, Any] = {name: first_whole(sources, keys, 1) for name, keys in COUNTS.items()}
    saved |= {name: any(one.get(key) for one in sources for key in keys) for name, keys in SWITCHES.items()}
    factors = (one.get("moe_expert_capacity_factor") for one in sources)
    saved["capacity_factor"] = next(
        (one for one in factors if isinstance(one, int | float) and 0 < one < math.inf), None
    )
    saved |= _batch_sizes(index, sources, saved["micro_batch"], saved["accumulation"])
    saved |= {name: one for name, one in given.items() if one is not None}
    zero, notes = _zero(index, merged, changes)
    names_stage = isinstance(changes.get(ZERO), bool) or "stage" in _section(changes, ZERO)
    dtype = _dtype_of(changes, saved_dtype := _saved_dtype(index))
    return Workload(
        dtype=dtype,
        config=merged,
        zero=zero,
        zero_changes=tuple(_section(changes, ZERO)),
        casts=dtype != saved_dtype,
        stage=zero["stage"] if names_stage else None,
        notes=notes,
        **saved,
    )


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name)
    return section if isinstance(section, Mapping) else {}


def _overlaid(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `changes` over a saved DeepSpeed config.

    A ZeRO section that names its stage is complete. Any other changes only the settings that it has.
    """
    merged = {key: value for key, value in saved.items() if key != ACCUMULATION or BATCH not in changes} | {**changes}
    if isinstance(new := changes.get(ZERO), Mapping) and "stage" not in new:
        changed = {str(key).removeprefix("stage3_") for key in new}
        old = _section(saved, ZERO)
        merged[ZERO] = {key: old[key] for key in old if str(key).removeprefix("stage3_") not in changed} | {**new}
    return merged


def _batch_sizes(index: CheckpointIndex, sources: list[Any], micro: int | None, steps: int | None) -> dict[str, Any]:
    """Fill in the micro-batch or the accumulation.

    Either of the two follows from the other and the global batch. DeepSpeed takes one step by default.
    """
    batch, dp = first_whole(sources, (BATCH, "global_batch_size"), 1), index.topology.dp
    if batch and dp and micro and not steps:
        steps = max(batch // (micro * dp), 1)
    if index.training.framework == "deepspeed" and index.training.config:
        steps = steps or 1
    if batch and dp and steps and not micro:
        micro = max(batch // (steps * dp), 1)
    return {"micro_batch": micro, "accumulation": steps}


def _zero(
    index: CheckpointIndex, config: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    notes: tuple[str, ...] = ()
    try:
        zero = dict(zero_settings(config if changes else {ZERO: config.get(ZERO, {})}))
    except CkptlabError as error:
        if ZERO in changes:
            raise
        zero, notes = dict(zero_settings({})), (f"ZeRO's defaults stand in for the saved settings. {error}",)
    release = tuple(map(int, re.findall("[0-9]+", str(index.training.version))[:3]))
    if release and release < FIRST_WITH_BUCKET_ALL_REDUCE:
        key = "use_multi_rank_bucket_allreduce"
        zero[key] = zero[key] and key in _section(changes, ZERO)
    return zero, notes


def _saved_dtype(index: CheckpointIndex) -> str:
    table = index.table
    weights = (table.tensors[states[WEIGHT]] for states in table.by_name.values() if WEIGHT in states)
    return index.training.dtype or main_dtype((info.dtype, info.numel) for info in weights) or "float32"


def _dtype_of(changes: Mapping[str, Any], saved: str) -> str:
    enabled = {SHORT_NAMES[key]: _section(changes, key).get("enabled") for key in ("bf16", "fp16")}
    kept = "float32" if enabled.get(saved) is False else saved
    return next((dtype for dtype, flag in enabled.items() if flag is True), kept)
