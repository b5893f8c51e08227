"""The job that a reshape is written for, and what both formats save for it beside the tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, REMAINDER, WEIGHT
from ckptlab.core.topology import Grid
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.framework_state import Loader, MegatronState
from ckptlab.formats.megatron.job import CHUNK_KEY
from ckptlab.formats.megatron.recipes import WEIGHTS
from ckptlab.formats.megatron.stages import stage_args
from ckptlab.formats.output import copy_of
from ckptlab.sharding.plan import ShardingPlan, target_states
from ckptlab.storage.containers.pickling import edited
from ckptlab.view.expressions import Expression, cast, sharded
from ckptlab.view.view import View

REMADE = ("optimizer", "rng_state", "content_metadata")
OF_OLD_RANKS = ("rerun_state_machine",)
TRAIN_STATE = "train_state.pt"  # counters


def experts_stay_whole(args: Mapping[str, Any]) -> bool:
    """Say whether the experts have biases, with which Megatron refuses to cut them across tensor ranks."""
    return bool(args.get("num_experts") and args.get("add_bias_linear"))


@dataclass(frozen=True)
class MegatronTarget:
    view: View
    plan: ShardingPlan
    is_torch_dist: bool  # or else in the legacy format

    @property
    def index(self) -> CheckpointIndex:
        return self.view.index

    @property
    def source(self) -> MegatronState:
        assert isinstance(self.index.framework_state, MegatronState)
        return self.index.framework_state

    @property
    def args(self) -> Mapping[str, Any]:
        """The source's arguments."""
        return self.index.training.config

    @property
    def distributed(self) -> bool:
        """Whether the target has the distributed optimizer."""
        return bool(self.plan.zero_stage)

    @cached_property
    def states(self) -> dict[str, dict[str, tuple[str, str]]]:
        """For each name and state, the source's state that it is made from, and the dtype to save it in."""
        table, plan = self.index.table, self.plan
        found = {name: target_states(table, plan, name, True) for name in plan.shapes}
        states = {name: {info.state: (state, info.dtype) for info, state in one} for name, one in found.items()}
        for held in (held for held in states.values() if REMAINDER in held):  # it is saved in the master's place
            held[MASTER] = held.pop(REMAINDER)
        return states

    @cached_property
    def trained(self) -> dict[str, list[str]]:
        """The optimizer's states, by name."""
        kept = {name: [state for state in states if state != WEIGHT] for name, states in self.states.items()}
        return {name: states for name, states in kept.items() if states}

    def dtype(self, name: str) -> str:
        return self.states[name][WEIGHT][1]

    def values(self, name: str, state: str, shard: Shard) -> Expression:
        held, dtype = self.states[name][state]
        return cast(sharded(self.view.tensor(name, held), shard), dtype)

    @cached_property
    def generators(self) -> Mapping[tuple[int, int, int], Loader]:
        """The states that the new ranks would load; none unless each finds its own."""
        old, new, source = Grid.of(self.index.topology), self.plan.grid, self.source
        by_data_rank = self.is_torch_dist and source.generators_by_data_rank
        any_dp = not (by_data_rank or new.ep > 1 or self.args.get("data_parallel_random_init"))
        data_ranks = new.dp if by_data_rank else new.ep
        places = list(itertools.product(range(new.pp), range(new.tp), range(data_ranks)))
        if (replace(new, dp=old.dp) if any_dp else new) != old or not source.generators.keys() >= set(places):
            return {}
        return {place: source.generators[place] for place in places}

    @property
    def folder(self) -> str:
        step = self.index.step
        if context := self.source.recipe.context:  # NeMo finds a step by its name
            return f"{context.parent.name}/{WEIGHTS}"
        return names.RELEASE if step is None or self._is_release else names.step_folder(str(step))

    @property
    def _is_release(self) -> bool:
        return not self.source.is_imported and self.index.path.rstrip("/").rpartition("/")[2] == names.RELEASE

    def common(self, rank: int = 0) -> dict[str, Any]:
        """The top-level dict, without the model, the optimizer and the generators."""
        top = self.source.top.items()
        kept = {key: value for key, value in top if key not in REMADE + OF_OLD_RANKS}
        common = {key: value for key, value in kept.items() if not CHUNK_KEY.fullmatch(str(key))}
        return edited(common, {"args": edited(common.get("args"), self.new_args | {"rank": rank})})

    @cached_property
    def new_args(self) -> dict[str, Any]:
        """The arguments that the plan decides. Those that the source's `args` lack are not saved."""
        grid, context = self.plan.grid, self.args.get("context_parallel_size") or 1
        context = 1 if grid.dp % context else context
        expert_tp = 1 if experts_stay_whole(self.args) and self.is_torch_dist else grid.tp
        changes = {
            "tensor_model_parallel_size": grid.tp,
            "tensor_parallel_num_weight_shards": grid.tp,
            "expert_tensor_parallel_size": expert_tp,
            "expert_tensor_parallel_num_weight_shards": expert_tp,
            "pipeline_model_parallel_size": grid.pp,
            "transformer_pipeline_model_parallel_size": grid.pp,
            "expert_model_parallel_size": grid.ep,
            "context_parallel_size": context,
            "data_parallel_size": grid.dp // context,
            "world_size": grid.world,
            "use_tp_pp_dp_mapping": False,
            "use_distributed_optimizer": self.distributed,
            "dist_ckpt_optim_fully_reshardable": self.is_torch_dist and self.distributed,
            "ckpt_format": "torch_dist" if self.is_torch_dist else "torch",
            "use_dist_ckpt": self.is_torch_dist,
            "no_save_optim": not self.trained,
            "no_save_rng": not self.generators,
        }
        if self.args.get("num_experts") and self.source.is_imported:  # it refuses to train experts at tp > 1 without
            changes["sequence_parallel"] = grid.tp > 1
        if names.EMBEDDING in self.plan.shapes:
            changes["padded_vocab_size"] = self.plan.shapes[names.EMBEDDING][0]
        return changes | dict(stage_args(self.index, self.plan) or {})

    def side_files(self) -> Iterator[OutputFile]:
        for file in (entry.file for entry in self.index.files if entry.file.name == TRAIN_STATE):
            yield copy_of(f"{self.folder}/{TRAIN_STATE}", file)
            yield copy_of(f"latest_{TRAIN_STATE}", file)  # the source's own may be of a later step
        yield from self.source.recipe.files(self.folder, self.new_args)
        if self.source.recipe.context:
            return
        tracked = self.folder if self.folder == names.RELEASE else str(self.index.step)
        yield OutputFile(names.TRACKER, [tracked.encode()])
