"""What the reader keeps of a DeepSpeed job for the writers, and how that job would lie on other degrees."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckptlab.formats.common.side_files import carried_side_files
from ckptlab.formats.deepspeed import fp32_modules, staging
from ckptlab.formats.deepspeed.job import Job, sub_group_size, zero_section
from ckptlab.formats.deepspeed.staging import Groups
from ckptlab.formats.deepspeed.weights import Weights
from ckptlab.formats.output import OutputFile
from ckptlab.formats.snapshot import Origin, Snapshot
from ckptlab.layout.experts import EXPERT_NAME
from ckptlab.layout.placement import Scheme
from ckptlab.layout.zero import sub_groups
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.folders import Folder

ALIGNMENT_BYTES = 16
FP32_SPELLINGS = ("fp32", "float32", "float", "torch.float32")


class DeepSpeedTag(NamedTuple):
    """A tag that is being written."""

    name: str
    weight_files: Sequence[OutputFile] = ()  # its model states, if they hold the weights


@dataclass
class DeepSpeedOrigin(Origin):
    job: Job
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

    def explains_sub_groups(self) -> bool:
        """Say whether the saved dtypes and `sub_group_size` give the flat buffers that stage 3 saved."""
        part, limit = self.job.parts[0], sub_group_size(self.job.config)
        buffers = dict(enumerate(part.param_shapes))
        for group in self.stage3_groups:
            saved = [buffers.get(index, {}) for index in group.get("params", ())]
            numels = {name: math.prod(shape) for shapes in saved for name, shape in shapes.items()}
            fp32 = {name for name in numels if self.weights.name(0, name) in self.weights.fp32}
            if list(sub_groups(numels, fp32, self.job.grid.dp, limit)) != list(map(list, saved)):
                return False
        return True

    def kept_in_fp32(self, snapshot: Snapshot) -> frozenset[str]:
        """Return the names that the source shows stage 3 to have kept in fp32. The lower stages keep none."""
        from_stage3 = self.job.partitions_weights or snapshot.format == "deepspeed-universal"
        return self.weights.fp32 if from_stage3 else frozenset()

    def side_files(self, snapshot: Snapshot, scheme: Scheme, tag: DeepSpeedTag) -> Iterator[OutputFile]:
        return carried_side_files(snapshot, scheme, self.run)

    def adapt(self, snapshot: Snapshot, scheme: Scheme) -> Scheme:
        if fp32 := self.kept_in_fp32(snapshot):
            restored = [fp32_modules.restored_order(snapshot, group, fp32) or group for group in scheme.groups]
            scheme = replace(scheme, groups=restored)
        if scheme.partition == "groups" and not self.for_bf16_optimizer(snapshot, scheme):
            zero = zero_section(self.job.config)
            alignment = ALIGNMENT_BYTES // scheme.weight_dtype[1] if zero.get("parameter_alignment") else 1
            scheme = replace(scheme, alignment=alignment, round_robin=bool(zero.get("round_robin_gradients")))
        if scheme.grid.ep > 1 or self.job.grid.ep > 1:
            groups = [_by_expert(group) for group in scheme.groups]
            return replace(scheme, groups=groups, expert_ranks_repeat="optimizer")
        if not self.weights.layers:
            return scheme
        if self.predicts_stages(scheme) and (possible := staging.possible_stages(snapshot, scheme)):
            scheme = replace(scheme, stages=possible[0])
        return replace(scheme, stage_groups=self.groups_by_stage(snapshot, scheme))

    def predicts_stages(self, scheme: Scheme) -> bool:
        changed = (scheme.grid.tp, scheme.grid.pp) != (self.job.grid.tp, self.job.grid.pp)
        return bool(self.weights.layers) and changed and scheme.grid.pp > 1 and not scheme.stages_given

    def groups_by_stage(self, snapshot: Snapshot, scheme: Scheme) -> Sequence[Sequence[Sequence[str]]] | None:
        """None if they cannot be known."""
        if not any(map(any, self.stage_groups)):
            return None
        if scheme.grid.pp == self.job.grid.pp and snapshot.stages.items() >= scheme.stages.items():
            return self.stage_groups
        if hinted := snapshot.hints.optimizer_groups:
            groups = [[snapshot.table.owner(name) for name in group] for group in hinted]
            if len(groups) == len(scheme.groups) and set().union(*groups) == set().union(*scheme.groups):
                return [groups] * scheme.grid.pp
        tied = {ours for ours, saved in self.optimizer_names.items() if saved != ours}
        return staging.regrouped(snapshot, scheme, self.stage_groups, scheme.shared | tied)

    def for_bf16_optimizer(self, snapshot: Snapshot, scheme: Scheme) -> bool:
        """Say whether the target is written for BF16_Optimizer, which ignores round-robin order and alignment."""
        config, zero = self.job.config, zero_section(self.job.config)
        if scheme.zero_stage == snapshot.topology.zero_stage:
            return snapshot.training.always_partitioned
        accumulation = str(fields(config.get("data_types")).get("grad_accum_dtype"))
        offloads = zero.get("cpu_offload") or fields(zero.get("offload_optimizer")).get("device") == "cpu"
        chosen = scheme.weight_dtype[0] == "bfloat16" and accumulation in FP32_SPELLINGS and not offloads
        reorders = zero.get("round_robin_gradients") or zero.get("parameter_alignment")
        # Where nothing reorders the buffers, ZeRO-1 loads BF16_Optimizer's files too.
        return scheme.zero_stage == 1 and (chosen or (snapshot.training.always_partitioned and not reorders))


def _by_expert(group: Sequence[str]) -> list[str]:
    """In the model's order: layer by layer, and in each one expert after another."""
    matches = {name: EXPERT_NAME.fullmatch(name) for name in group}
    layers = list(dict.fromkeys(match[1] if match else name for name, match in matches.items()))
    position = {layer: at for at, layer in enumerate(layers)}
    return sorted(group, key=lambda n: (position[m[1]], int(m[2])) if (m := matches[n]) else (position[n], 0))
