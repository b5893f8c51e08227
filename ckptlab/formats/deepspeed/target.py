"""What both DeepSpeed writers need of the job that they describe: its tensors, their names, and the engine's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.side_files import trainer_files
from ckptlab.formats.common.state_dicts import EXTRA_STATE
from ckptlab.formats.deepspeed import fp32_modules
from ckptlab.formats.deepspeed.experts import GROUP_NAME
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState, DeepSpeedTag
from ckptlab.formats.deepspeed.job import zero_section
from ckptlab.formats.output import NewTensor
from ckptlab.models.experts import expert_number, with_expert_number
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.sharding.plan import ShardingPlan, target_states
from ckptlab.storage.containers.pickling import edited, instance
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import StandIn, fields, stand_in_class
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.tensors import StoredTensor
from ckptlab.view.expressions import Expression, cast, sharded
from ckptlab.view.view import View

DS_VERSION = "0.20.3"  # claimed for a source that DeepSpeed did not write: the release whose files these follow
SCALERS = "deepspeed.runtime.fp16.loss_scaler"


class DeepSpeedTarget:
    def __init__(self, view: View, plan: ShardingPlan) -> None:
        self.view, self.plan, self.grid = view, plan, plan.grid
        self.index = index = view.index
        self.source = index.framework_state if isinstance(index.framework_state, DeepSpeedState) else None
        self.config = self.source.job.config if self.source else {}
        self.version = (self.source and index.training.version) or DS_VERSION
        self.untrained = [name for name in plan.shapes if name not in plan.trained and name not in plan.buffers]
        self.has_optimizer = any(index.table.by_name[name].keys() != {WEIGHT} for name in plan.trained)
        # The data ranks share each list, so a job's plan holds it once.
        self.values_of = cache(lambda names, state, tp_rank: [self.values(name, state, tp_rank) for name in names])

    @cached_property
    def _states(self) -> dict[str, dict[str, tuple[str, str]]]:
        """For each name and state, the source's state that it is made from, and the dtype to save it in."""
        plan = self.plan
        found = ((name, target_states(self.index.table, plan, name, name in plan.trained)) for name in plan.shapes)
        return {name: {info.state: (state, info.dtype) for info, state in states} for name, states in found}

    @property
    def tag(self) -> str:
        own = self.source and self.source.folder is not self.source.run
        return self.source.folder.name.removesuffix("_universal") if self.source and own else f"global_step{self.step}"

    @property
    def step(self) -> int:
        return self.index.step or 0

    @cached_property
    def frozen(self) -> list[str]:
        """The frozen names. Only from stage 2 does DeepSpeed tell them from those that are merely in no group."""
        source, index = self.source, self.index
        if source is None:
            floats = {info.name for info in index.table.tensors if info.dtype in TRAINING_FLOATS}
            return [name for name in self.untrained if name in floats]
        if (index.topology.zero_stage or 0) < 2 or index.format == "deepspeed-universal":
            return self.untrained
        listed = {source.weights.name(part.stage, name) for part in source.job.parts for name in part.frozen_shapes}
        return [name for name in self.untrained if name in listed]

    @cached_property
    def known_fp32(self) -> frozenset[str] | None:
        """The names that stage 3 keeps in fp32; None if only the model's own code says."""
        source, plan = self.source, self.plan
        shown = source.kept_in_fp32(self.index) if source else frozenset()
        if shown & plan.trained or (source and source.job.partitions_weights):
            return shown
        return frozenset() if plan.weight_dtype[0] == "float32" or fp32_modules.ruled_out(self.config) else None

    @property
    def fp32(self) -> frozenset[str]:
        return self.known_fp32 or frozenset()

    def placeholder(self, name: str) -> NewTensor:
        """Return the empty tensor that stands for a partitioned parameter. It keeps the parameter's dtype."""
        return NewTensor("float32" if name in self.fp32 else self.plan.weight_dtype[0], (0,), b"")

    def values(self, name: str, state: str, tp_rank: int) -> Expression | None:
        if state not in self._states[name]:
            return None
        held, dtype = self._states[name][state]
        return cast(sharded(self.view.tensor(name, held), self.plan.shards[name][tp_rank]), dtype)

    def tensor(self, name: str, state: str, tp_rank: int) -> NewTensor:
        values = self.values(name, state, tp_rank)
        assert values is not None
        return NewTensor.of(values)

    def moments(self, name: str) -> list[str]:
        return [state for state in self.index.table.by_name[name] if state not in (WEIGHT, MASTER)]

    def engine_name(self, name: str, local: bool = False) -> str:
        """Return a name as `param_shapes` spells it. `local` numbers an expert within its rank."""
        names, number = self.source.optimizer_names if self.source else {}, expert_number(name)
        if number is None:
            owner = self.index.table.owner(name)
            return names.get(name) or names.get(owner, owner).removesuffix(owner) + name
        if local and (expert := self.plan.experts.get(name)):
            number %= expert.count // min(self.grid.ep, expert.count)
        return with_expert_number(names.get(with_expert_number(name, 0), name), number)

    def settings(self, group: int) -> dict[str, Any]:
        groups = self.index.training.groups
        settings = dict(groups[group].settings) if group < len(groups) else {}
        if isinstance(settings.get("betas"), list):
            settings["betas"] = tuple(settings["betas"])
        if settings.get("moe") and GROUP_NAME.fullmatch(str(settings.get("name"))):
            counts = [expert.count for name in self.plan.groups[group] if (expert := self.plan.experts.get(name))]
            settings["name"] = f"ep_size_{min([self.grid.ep, *counts])}"
        return settings

    def scalars(self, group: int) -> dict[str, Any]:
        """Return a group's scalar state. Adam's step keeps its saved type: a tensor for AdamW, an int for FusedAdam."""
        groups = self.index.training.groups
        saved = groups[group].scalars if group < len(groups) else {}
        if not self.source:
            numbers = {key: plain(value) for key, value in {"step": self.step, **saved}.items()}
            return {key: NewTensor.scalar(value) for key, value in numbers.items() if isinstance(value, int | float)}
        return {key: value.corner(()) if isinstance(value, StoredTensor) else value for key, value in saved.items()}

    def loss_scaling(self) -> dict[str, Any]:
        """Return the loss scaler as ZeRO saves it. A source without ZeRO has loose numbers, and BF16_Optimizer none."""
        saved = self.source.optimizer if self.source else {}
        dynamic = bool(saved.get("dynamic_loss_scale"))
        state = {"cur_scale": saved.get("cur_scale", 1.0), "dynamic": dynamic}
        if dynamic:
            fp16 = fields(self.config.get("fp16"))
            hysteresis = fp16.get("hysteresis", 2)
            state |= {key: saved.get(key) for key in ("cur_iter", "last_overflow_iter", "scale_factor", "scale_window")}
            state |= {
                "min_scale": fp16.get("min_loss_scale", 1),
                "delayed_shift": hysteresis,
                "cur_hysteresis": saved.get("cur_hysteresis", hysteresis),
                "consecutive_hysteresis": fp16.get("consecutive_hysteresis", False),
                "raise_error_at_min_scale": True,
                "dtype": stand_in_class("torch", "float16"),
            }
        scaler = saved.get("loss_scaler") or instance(SCALERS, "DynamicLossScaler" if dynamic else "LossScaler", state)
        clipping = {"clip_grad": saved["clip_grad"]} if "clip_grad" in saved else {}
        return {
            "loss_scaler": scaler,
            "dynamic_loss_scale": dynamic,
            "overflow": bool(saved.get("overflow")),
            **clipping,
        }

    def engine(self, tp_rank: int, stage: int) -> dict[str, Any]:
        """The nearest source rank's engine state with the new degrees. The caller replaces what holds tensors."""
        state: dict[str, Any] = {"global_steps": self.step, "skipped_steps": 0, "lr_scheduler": None}
        state |= {"sparse_tensor_module_names": set(), "ds_version": self.version}
        if self.source:
            old = self.source.job.grid
            parts = self.source.job.stages()[stage * old.pp // self.grid.pp]
            state |= parts[tp_rank % old.tp].engine or self.source.job.parts[0].engine
        degrees = self._degrees(tp_rank, stage)
        for key in ("args", "checkpoint_info", "universal_checkpoint_info"):
            if key in state:
                state[key] = edited(state[key], degrees)
        has_map = "affine_map" in fields(state.get("universal_checkpoint_info"))
        if has_map and self.grid.tp != (self.index.topology.tp or 1):
            del state["universal_checkpoint_info"]["affine_map"]
        return state | {
            "dp_world_size": self.grid.dp,
            "mp_world_size": self.grid.tp * self.grid.pp,
            "checkpoint_parallel_dimensions": {"pp_degree": self.grid.pp, "tp_degree": self.grid.tp},
            "ds_config": self._new_config(state.get("ds_config")),
        }

    def _degrees(self, tp_rank: int, stage: int) -> dict[str, int]:
        grid, convention = self.grid, convention_of(self.plan.shapes, self.index.model)
        degrees = {
            **dict.fromkeys(("tensor_model_parallel_size", "model_parallel_size"), grid.tp),
            **dict.fromkeys(("pipeline_model_parallel_size", "transformer_pipeline_model_parallel_size"), grid.pp),
            "data_parallel_size": grid.dp,
            "moe_expert_parallel_size": grid.ep,
            "world_size": grid.world,
            "rank": grid.rank(tp_rank, stage),
            "zero_stage": self.plan.zero_stage or 0,
        }
        if grid.tp != self.index.topology.tp:
            rows = (shape[0] for name, shape in self.plan.shapes.items() if shape and is_vocabulary(name, convention))
            if first := next(rows, None):
                degrees["padded_vocab_size"] = first
        return degrees

    def _new_config(self, saved: Any) -> dict[str, Any]:
        config = dict(saved) if isinstance(saved, Mapping) else {}
        config["zero_optimization"] = {**zero_section(config), "stage": self.plan.zero_stage or 0}
        if self.plan.zero_stage != 3 and self.fp32 and fp32_modules.SETTING in fields(config.get("data_types")):
            config["data_types"] = {**config["data_types"], fp32_modules.SETTING: "auto"}  # a list is for stage 3
        factors = [config.get(key) for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")]
        if "train_batch_size" in config and all(isinstance(factor, int) for factor in factors):
            config["train_batch_size"] = math.prod(factors) * self.grid.dp  # type: ignore[arg-type]
        return config

    def side_files(self, tag: DeepSpeedTag) -> Iterator[OutputFile]:
        return (
            self.source.side_files(self.index, self.plan, tag) if self.source else trainer_files(self.index, self.plan)
        )


def refilled(template: Any, tensor_of: Callable[[str], Any], path: str = "") -> Any:
    """A saved state dict with each tensor replaced by `tensor_of` its dotted name, or left out where that is None."""
    items = template.items if isinstance(template, StandIn) and template.items else template
    if not isinstance(items, Mapping):
        return tensor_of(path) if isinstance(template, StoredTensor) and not path.endswith(EXTRA_STATE) else template
    filled = type(items)()
    for key, value in items.items():
        new = refilled(value, tensor_of, f"{path}.{key}" if path else str(key))
        if new is not None or value is None:
            filled[key] = new  # type: ignore[index]
    if hasattr(items, "_metadata"):  # each module's version, by which torch upgrades old state dicts
        vars(filled).update(vars(items))
    return filled
