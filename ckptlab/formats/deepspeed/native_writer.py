"""Writing a native DeepSpeed tag, for one set of degrees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import WEIGHT
from ckptlab.engine.segments import OutputFile, Segment
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState, DeepSpeedTag
from ckptlab.formats.deepspeed.native_problems import problems
from ckptlab.formats.deepspeed.optimizer_writer import OptimizerWriter, flat_tensor
from ckptlab.formats.deepspeed.target import DeepSpeedTarget, refilled
from ckptlab.formats.output import NewTensor, Writer, torch_save
from ckptlab.models.experts import EXPERT_NAME, expert_number
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.zero import by_precision, per_parameter_partitions
from ckptlab.storage.containers.unpickling import Size
from ckptlab.view.view import View

Contents = Iterator[tuple[str, Any]]  # file names, and the objects saved in them


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    target, weight_files = DeepSpeedTarget(view, plan), []
    for tp_rank, stage in plan.parts():
        for name, segments in _PartWriter(target, tp_rank, stage).files():
            file = OutputFile(f"{target.tag}/{name}", segments)
            weight_files += [file] * name.startswith("mp_rank_")
            yield file
    yield from target.side_files(DeepSpeedTag(target.tag, weight_files))
    yield OutputFile("latest", [target.tag.encode()])


def misplaced(view: View, plan: ShardingPlan, written: CheckpointIndex) -> str | None:
    """Say what DeepSpeed, which fills its flat buffers by position, would load into the wrong place."""
    target, source = DeepSpeedTarget(view, plan), written.framework_state
    if plan.partition == "none" or not target.has_optimizer or not isinstance(source, DeepSpeedState):
        return None
    if not source.explains_sub_groups:
        return "its sub groups are not those that DeepSpeed builds from its dtypes and sub_group_size"
    fp32 = target.fp32 if plan.zero_stage == 3 else ()
    for stage, found in enumerate(source.stage_groups):
        planned = plan.groups if plan.stage_groups is None else plan.stage_groups[stage]
        for dp_rank in range(plan.grid.ep):
            ours, theirs = (
                [held for group in groups if (held := [name for name in group if plan.holds(stage, name, dp_rank)])]
                for groups in (planned, found)
            )
            if [[name for run in by_precision(group, fp32) for name in run] for group in ours] != theirs:
                return f"the flat buffers of stage {stage} do not have their parameters in the optimizer's order"
    return None


class _PartWriter:
    """The files of one tensor rank of one stage."""

    def __init__(self, target: DeepSpeedTarget, tp_rank: int, stage: int) -> None:
        self._target, self._plan, self._tp_rank, self._stage = target, target.plan, tp_rank, stage
        self._model_rank = stage * target.grid.tp + tp_rank
        self._optimizer = OptimizerWriter(target, tp_rank, stage)
        self._engine = target.engine(tp_rank, stage)
        self._layers = target.source.weights.layers if target.source else {}
        self._has_experts = bool(self._engine.get("num_experts"))
        self._held = [name for name in self._plan.shapes if self._plan.holds(stage, name)]
        self._frozen = [name for name in target.frozen if self._plan.holds(stage, name)]
        self._weight: Callable[[str], NewTensor] = functools.cache(self._new_weight)  # so that ties share a storage

    def files(self) -> Iterator[tuple[str, list[Segment]]]:
        """Yield each file's name and bytes. An object that is saved in several files in a row is pickled once."""
        last, segments = None, list[Segment]()
        for name, value in self._contents():
            last, segments = value, segments if value is last else torch_save(value)
            yield name, segments

    def _contents(self) -> Contents:
        target, plan = self._target, self._plan
        yield from self._layer_files()
        yield from self._expert_files()
        first = self._model_states(0)  # other ranks' differ only by their fragments of frozen weights
        for dp_rank in range(target.grid.dp if plan.zero_stage == 3 else 1):
            name = names.model_states(self._model_rank, dp_rank if plan.zero_stage == 3 else None)
            yield name, self._model_states(dp_rank) if dp_rank and self._frozen else first
        if target.has_optimizer and plan.partition != "none":
            prefix = "bf16_" if plan.weight_dtype[0] == "bfloat16" else ""
            stamp = {key: self._engine[key] for key in ("ds_config", "ds_version")}
            for dp_rank in range(target.grid.dp):
                state = {"optimizer_state_dict": self._optimizer.partitioned(dp_rank)} | stamp
                yield names.optimizer_states(prefix, self._model_rank, dp_rank), state
        elif target.has_optimizer and self._has_experts:
            for expert_rank in range(target.grid.ep):
                state = {"optimizer": self._optimizer.unpartitioned(expert_rank)}
                yield names.expert_optimizer(expert_rank, self._model_rank), state

    def _new_weight(self, name: str) -> NewTensor:
        if self._plan.zero_stage == 3 and name not in self._plan.buffers:
            return self._target.placeholder(name)
        return self._target.tensor(name, WEIGHT, self._tp_rank)

    def _weight_of(self, name: str) -> NewTensor | None:
        owner = self._target.index.table.owner(name)
        return self._weight(owner) if owner in self._plan.shapes else None

    def _layer_files(self) -> Contents:
        """Yield this stage's layer files. A layer that has no state is written by the first stage."""
        source, grid = self._target.source, self._target.grid
        numbered = grid.tp > 1 or bool(source and any(m["tensor"] for m, _ in source.folder.matching(names.LAYER)))
        stages = {name.partition(".")[0]: stage for name, stage in self._plan.stages.items()}
        for number, template in self._layers.items():
            if stages.get(str(number), 0) == self._stage:
                yield (
                    names.layer(number, self._tp_rank if numbered else None),
                    refilled(template, self._weight_of, str(number)),
                )

    def _expert_files(self) -> Contents:
        layers: dict[str, dict[int, dict[str, Any]]] = {}
        for name in self._held if self._has_experts else ():
            if match := EXPERT_NAME.fullmatch(name):
                layers.setdefault(match[1], {}).setdefault(int(match[2]), {})[name] = self._weight(name)
        for layer, experts in enumerate(layers.values()):
            yield from ((names.expert(layer, number, self._model_rank), state) for number, state in experts.items())

    def _module(self) -> Any:
        source, template = self._target.source, self._engine.get("module") or {}
        wanted = {
            name: weight
            for name in self._target.index.table.by_name
            if (weight := self._weight_of(name)) and not (self._has_experts and expert_number(name) is not None)
        }
        module = refilled(template, lambda name: wanted.pop(source.weights.name(0, name) if source else name, None))
        module.update(wanted)
        return module

    def _model_states(self, dp_rank: int) -> dict[str, Any]:
        target, plan = self._target, self._plan
        named = plan.partition != "none" or (not target.has_optimizer and bool(self._layers))
        inside = target.has_optimizer and plan.partition == "none" and not self._has_experts
        saves_frozen = (plan.zero_stage or 0) >= 2 and self._frozen
        ties = {} if self._layers else target.index.table.ties
        return self._engine | {
            "module": None if self._layers else self._module(),
            "buffer_names": [target.engine_name(name) for name in self._held if name in plan.buffers],
            "optimizer": self._optimizer.unpartitioned(0) if inside else None,
            "param_shapes": [self._shapes(buffer.names) for buffer in self._optimizer.buffers(0)] if named else None,
            "shared_params": {target.engine_name(alias): target.engine_name(owner) for alias, owner in ties.items()},
            "frozen_param_shapes": self._shapes(self._frozen) if saves_frozen else None,
            "frozen_param_fragments": self._fragments(dp_rank) if saves_frozen else None,
        }

    def _shapes(self, held: Iterable[str]) -> dict[str, Size]:
        shards = self._plan.shards
        return {self._target.engine_name(name, local=True): Size(shards[name][self._tp_rank].shape) for name in held}

    def _fragments(self, dp_rank: int) -> dict[str, NewTensor]:
        def fragment(name: str) -> NewTensor:
            if self._plan.zero_stage != 3:
                return self._weight(name)
            parts = per_parameter_partitions([self._plan.shards[name][self._tp_rank].numel], self._target.grid.dp)
            return flat_tensor(self._target, [name], parts, WEIGHT, self._tp_rank, dp_rank, parts.length)

        return {self._target.engine_name(name): fragment(name) for name in self._frozen}


WRITER = Writer(problems, files, misplaced)
