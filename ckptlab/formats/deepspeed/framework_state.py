"""What the reader keeps of a DeepSpeed job for the writers, and how that job would lie on other degrees."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.side_files import carried_side_files
from ckptlab.formats.deepspeed import fp32_modules, neox, staging
from ckptlab.formats.deepspeed.job import DeepSpeedJob, sub_group_size, zero_section
from ckptlab.formats.deepspeed.staging import Groups
from ckptlab.formats.deepspeed.weights import Weights
from ckptlab.models.experts import EXPERT_NAME
from ckptlab.sharding.plan import FrameworkState, ShardingPlan
from ckptlab.sharding.zero import sub_groups
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.folders import Folder

ALIGNMENT_BYTES = 16
FP32_SPELLINGS = ("fp32", "float32", "float", "torch.float32")


class DeepSpeedTag(NamedTuple):
    """A tag that is being written."""

    name: str
    weight_files: Sequence[OutputFile] = ()  # its model states, if they hold the weights


@dataclass
class DeepSpeedState(FrameworkState):
    job: DeepSpeedJob
    weights: Weights
    folder: Folder
    run: Folder
    optimizer: Mapping[str, Any]  # one rank's, for the loss scale and the like
    stage_groups: Sequence[Groups] = field(default_factory=list)
    is_pipeline: bool = False

    @cached_property
    def optimizer_names(self) -> dict[str, str]:
        """Our names as the engine spells them, which may differ from the state dict's."""
        saved = ((part.stage, name) for part in self.job.parts for name in part.parameter_names)
        return {self.weights.name(stage, name): name for stage, name in saved}

    @property
    def stage3_groups(self) -> Sequence[Mapping[str, Any]]:
        """The optimizer's groups as stage 3 saved them: each lists its flat buffers. Empty at other stages."""
        saved = fields(self.optimizer.get("optimizer_state_dict")) if self.job.partitions_weights else {}
        return saved.get("param_groups") or ()

    @property
    def needs_every_expert(self) -> bool:
        """A pipeline's stages, the groups of DeepSpeed's own experts and aligned buffers follow from all sizes."""
        is_aligned = zero_section(self.job.config).get("parameter_alignment")
        return bool(self.weights.layers or self.job.metadata.get("num_experts") or is_aligned or self.weights.fp32)

    @cached_property
    def explains_sub_groups(self) -> bool:
        """Whether the saved dtypes and `sub_group_size` give the flat buffers that stage 3 saved."""
        part, limit = self.job.parts[0], sub_group_size(self.job.config)
        buffers = dict(enumerate(part.param_shapes))
        for group in self.stage3_groups:
            saved = [buffers.get(index, {}) for index in group.get("params", ())]
            numels = {name: math.prod(shape) for shapes in saved for name, shape in shapes.items()}
            fp32 = {name for name in numels if self.weights.name(0, name) in self.weights.fp32}
            if list(sub_groups(numels, fp32, self.job.grid.dp, limit)) != list(map(list, saved)):
                return False
        return True

    def kept_in_fp32(self, index: CheckpointIndex) -> frozenset[str]:
        """Return the names that the source shows stage 3 to have kept in fp32. The lower stages keep none."""
        from_stage3 = self.job.partitions_weights or index.format == "deepspeed-universal"
        return self.weights.fp32 if from_stage3 else frozenset()

    def side_files(self, index: CheckpointIndex, plan: ShardingPlan, tag: DeepSpeedTag) -> Iterator[OutputFile]:
        yield from carried_side_files(index, plan, self.run)
        yield from neox.carried_settings(self.folder, tag.name, plan.grid)

    def adapt(self, index: CheckpointIndex, plan: ShardingPlan) -> ShardingPlan:
        if fp32 := self.kept_in_fp32(index):
            restored = [fp32_modules.restored_order(index, group, fp32) or group for group in plan.groups]
            plan = replace(plan, groups=restored)
        if plan.partition == "groups" and not self.for_bf16_optimizer(index, plan):
            zero = zero_section(self.job.config)
            alignment = ALIGNMENT_BYTES // plan.weight_dtype[1] if zero.get("parameter_alignment") else 1
            plan = replace(plan, alignment=alignment, round_robin=bool(zero.get("round_robin_gradients")))
        if plan.grid.ep > 1 or self.job.grid.ep > 1:
            groups = [_by_expert(tuple(group)) for group in plan.groups]
            return replace(plan, groups=groups, expert_ranks_repeat="optimizer")
        if not self.weights.layers:
            return plan
        if self.predicts_stages(plan) and (possible := staging.possible_stages(index, plan)):
            plan = replace(plan, stages=possible[0])
        return replace(plan, stage_groups=self.groups_by_stage(index, plan))

    def predicts_stages(self, plan: ShardingPlan) -> bool:
        changed = (plan.grid.tp, plan.grid.pp) != (self.job.grid.tp, self.job.grid.pp)
        return bool(self.weights.layers) and changed and plan.grid.pp > 1 and not plan.stages_given

    def groups_by_stage(self, index: CheckpointIndex, plan: ShardingPlan) -> Sequence[Sequence[Sequence[str]]] | None:
        """Return the optimizer groups of each of the plan's stages, or None if they cannot be known."""
        if not any(map(any, self.stage_groups)):
            return None
        if plan.grid.pp == self.job.grid.pp and index.stages.items() >= plan.stages.items():
            return self.stage_groups
        if hinted := index.hints.optimizer_groups:
            groups = [[index.table.owner(name) for name in group] for group in hinted]
            if len(groups) == len(plan.groups) and set().union(*groups) == set().union(*plan.groups):
                return [groups] * plan.grid.pp
        tied = {ours for ours, saved in self.optimizer_names.items() if saved != ours}
        return staging.regrouped(index, plan, self.stage_groups, plan.shared | tied)

    def for_bf16_optimizer(self, index: CheckpointIndex, plan: ShardingPlan) -> bool:
        """Say whether the target is written for BF16_Optimizer, which ignores round-robin order and alignment."""
        config, zero = self.job.config, zero_section(self.job.config)
        if plan.zero_stage == index.topology.zero_stage:
            return index.training.always_partitioned
        accumulation = str(fields(config.get("data_types")).get("grad_accum_dtype"))
        offloads = zero.get("cpu_offload") or fields(zero.get("offload_optimizer")).get("device") == "cpu"
        chosen = plan.weight_dtype[0] == "bfloat16" and accumulation in FP32_SPELLINGS and not offloads
        reorders = zero.get("round_robin_gradients") or zero.get("parameter_alignment")
        # Where nothing reorders the buffers, ZeRO-1 loads BF16_Optimizer's files too.
        return plan.zero_stage == 1 and (chosen or (index.training.always_partitioned and not reorders))


@lru_cache(16)  # the advisor asks for each layout
def _by_expert(group: tuple[str, ...]) -> list[str]:
    """Sort a group as the model has it: layer by layer, and in each one expert after another."""
    matches = {name: EXPERT_NAME.fullmatch(name) for name in group}
    layers = list(dict.fromkeys(match[1] if match else name for name, match in matches.items()))
    position = {layer: at for at, layer in enumerate(layers)}
    return sorted(group, key=lambda n: (position[m[1]], int(m[2])) if (m := matches[n]) else (position[n], 0))
