"""The job that saved a checkpoint: its settings, its degrees, and where its ranks stand."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex, Group, ModelFacts, Training
from ckptlab.core.regions import Ints, Shape
from ckptlab.core.topology import MAX_RANKS, Grid, Topology, unknown_coordinates
from ckptlab.errors import NO_PATH, DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.settings import model_facts
from ckptlab.models.megatron_layers import is_gated
from ckptlab.sharding.plan import FrameworkState
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import main_dtype

CHUNK_KEY = re.compile("model[0-9]*")  # numbered under virtual stages
BULKY = ("state", "param_state", "fp32_from_fp16_params", "optimizer", "param_groups")  # of an optimizer's dict


def saved_state(top: Any) -> dict[str, Any]:
    """A checkpoint's top-level dict as plain data, without the model and the optimizer's tensors and groups."""
    state = {str(k): v for k, v in fields(top).items() if not CHUNK_KEY.fullmatch(str(k)) and k != "optimizer"}
    if optimizers := chained(fields(top).get("optimizer")):
        state["optimizer"] = [{key: value for key, value in one.items() if key not in BULKY} for one in optimizers]
    return plain(state)


def chained(saved: Any) -> list[Mapping[Any, Any]]:
    """The dict of each optimizer of a chain: experts have one of their own."""
    if isinstance(saved, list):
        if len(saved) != 1:
            return [fields(one) for one in saved]
        saved = saved[0]  # NeMo lists its one chain
    numbered = [fields(one) for key, one in fields(saved).items() if isinstance(key, int)]
    return numbered or [fields(saved)] * bool(fields(saved))


def recorded_degrees(args: Mapping[str, Any]) -> Topology:
    """Return the degrees in `args`. `dp` counts context-parallel ranks, which share weights and optimizer alike."""

    def degree(*keys: str) -> int | None:
        return first_whole([args], keys, 1)

    tp, dp = degree("tensor_model_parallel_size", "model_parallel_size"), degree("data_parallel_size")
    pp, ep = (degree(f"{axis}_model_parallel_size") or (tp and 1) for axis in ("pipeline", "expert"))
    stage = int(bool(args.get("use_distributed_optimizer"))) if tp else None
    return Topology(tp, pp, dp and dp * (degree("context_parallel_size") or 1), ep, stage)


@dataclass
class MegatronJob:
    metadata: dict[str, Any]
    topology: Topology
    grid: Grid
    placed: bool = True  # whether the ranks that wrote can be found on the grid
    shapes: dict[str, Shape] = field(default_factory=dict)  # whole, in model order, without aliases
    dtypes: dict[str, str] = field(default_factory=dict)  # of the weights, by name
    shared: set[str] = field(default_factory=set)  # held by more than one stage

    def __post_init__(self) -> None:
        if self.grid.world > MAX_RANKS:
            raise DamagedError(f"its settings give {self.grid.world:,} ranks. Restore it from a copy.", NO_PATH)

    @property
    def args(self) -> Mapping[str, Any]:
        return fields(self.metadata.get("args"))

    @property
    def expert_tp(self) -> int:
        return first_whole([self.args], ["expert_tensor_parallel_size"], 1) or self.grid.tp

    @cached_property
    def coordinates(self) -> Ints:
        """Where each rank stands. Experts have their own grid in a stage: tensor ranks fastest, then expert ranks."""
        grid, ranks = self.grid, np.arange(self.grid.world)
        if not self.placed:
            return unknown_coordinates(grid.world)
        if self.args.get("use_tp_pp_dp_mapping"):
            dp_rank, stage, tp_rank = np.unravel_index(ranks, (grid.dp, grid.pp, grid.tp))
        else:
            stage, dp_rank, tp_rank = np.unravel_index(ranks, (grid.pp, grid.dp, grid.tp))
        return np.stack([tp_rank, stage, dp_rank, (dp_rank * grid.tp + tp_rank) // self.expert_tp % grid.ep], axis=1)

    def first_rank(self, tp_rank: int, stage: int, ep_rank: int) -> int:
        return int(np.argmax((self.coordinates[:, [0, 1, 3]] == (tp_rank, stage, ep_rank)).all(axis=1)))

    def facts(self, builder: IndexBuilder, shapes: Mapping[str, Shape]) -> ModelFacts:
        facts, gates = model_facts(builder.hints, self.args), {is_gated(name, shapes) for name in shapes} - {None}
        return replace(facts, qkv_layout="per_head", gated=gates.pop() if len(gates) == 1 else facts.gated)

    def finish(
        self, builder: IndexBuilder, format: str, groups: Sequence[Group], source: FrameworkState
    ) -> CheckpointIndex:
        in_name = re.fullmatch("iter_([0-9]{1,18})", builder.folder.name)
        step = first_whole([self.metadata], ["iteration", "global_step"])
        return builder.finish(
            format,
            topology=self.topology,
            coordinates=self.coordinates,
            step=int(in_name[1]) if step is None and in_name else step,
            metadata=self.metadata,
            model=self.facts(builder, self.shapes),
            training=Training(
                framework="megatron",
                config=self.args,
                dtype=main_dtype((self.dtypes[name], math.prod(shape)) for name, shape in self.shapes.items()),
                groups=[
                    g._replace(scalars={"step": g.settings["step"]}) if "step" in g.settings else g for g in groups
                ],
                buffers=frozenset(name for name in self.shapes if name.endswith((".expert_bias", ".inv_freq"))),
                pipeline_shared=frozenset(self.shared),
                always_partitioned=bool(self.topology.zero_stage),
            ),
            framework_state=source,
        )
