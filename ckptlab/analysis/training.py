"""A model in training on a layout: which framework's habits apply, and what each kind of rank computes with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ckptlab.analysis.model_sizes import Alike, ModelSizes
from ckptlab.analysis.workload import Workload
from ckptlab.analysis.zero_config.settings import SETTINGS
from ckptlab.core.regions import Ints, Shape
from ckptlab.errors import CkptlabError
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.dtypes import SHORT_NAMES, itemsize

Style = Literal["deepspeed", "megatron", "paddle", "fsdp", "ddp"]
DEEPSPEED_MIN_CAPACITY = 4  # tokens for each expert


class MissingFigureError(CkptlabError):
    """A figure is neither saved nor given."""


class LocalTensor(NamedTuple):
    """One rank's shard of a tensor, before data ranks share it. It stands for those of other layers that are alike."""

    name: str
    layers: Sequence[str]  # that have one or more
    repeats: int  # how many there are
    shape: Shape
    numel: int
    size: int  # bytes per element
    group: int | None  # of the optimizer; None if it is not trained
    copies: int  # the data ranks that hold it: all, unless it is an expert's
    is_buffer: bool
    positions: Sequence[int]  # of their names in `ModelSizes.names`

    @property
    def elements(self) -> int:
        """The elements of this shard and of all that it stands for."""
        return self.numel * self.repeats


class RankGroup(NamedTuple):
    """Ranks of one stage that hold equal shapes."""

    stage: int
    ranks: Ints  # in the grid's order
    held: Sequence[LocalTensor]  # in model order

    @property
    def parameters(self) -> list[LocalTensor]:
        return [one for one in self.held if not one.is_buffer]

    @property
    def trained(self) -> list[LocalTensor]:
        return [one for one in self.held if one.group is not None]


@dataclass(frozen=True)
class TrainingSetup:
    model: ModelSizes
    plan: ShardingPlan
    workload: Workload
    at_capacity: bool = False  # every expert gets all the tokens that it can take, not an even share

    @cached_property
    def style(self) -> Style:
        framework, stage = self.model.index.training.framework, self.plan.zero_stage
        if stage is None:
            return "fsdp"
        if self.workload.stage is not None or framework == "deepspeed":
            return "deepspeed"
        if framework == "paddle" and stage < 3:
            return "paddle"
        if framework == "megatron" and stage < 2:
            return "megatron"
        return "deepspeed" if stage else "ddp"

    @property
    def stage(self) -> int:
        """The ZeRO stage. FSDP counts as 3, since it shards the same things."""
        return 3 if self.plan.zero_stage is None else self.plan.zero_stage

    @property
    def size(self) -> int:
        """The bytes of an element of a weight or an activation."""
        return itemsize(self.workload.dtype)

    @cached_property
    def bf16_optimizer(self) -> bool:
        """DeepSpeed's BF16_Optimizer, which keeps whole gradients in fp32 and partitions even at stage 0."""
        saved = self.model.index.training
        kept = saved.framework == "deepspeed" and saved.always_partitioned and self.plan.partition == "groups"
        asked = self.workload.dtype == "bfloat16" and self.stage == 1 and self._accumulates_in == "float32"
        return self.style == "deepspeed" and self.stage < 2 and (kept or asked)

    @property
    def _accumulates_in(self) -> str | None:
        return SHORT_NAMES.get(str(self.workload.section("data_types").get("grad_accum_dtype")))

    @cached_property
    def gradient_size(self) -> int:
        """The bytes of an element of a gradient, as it is held."""
        if self.style == "megatron":
            in_fp32 = self.workload.config.get("accumulate_allreduce_grads_in_fp32", self.workload.dtype == "bfloat16")
            return 4 if in_fp32 else self.size
        named = self._accumulates_in if self.style == "deepspeed" else None
        return 4 if self.bf16_optimizer else itemsize(named or self.workload.dtype)

    def shards(self, copies: int) -> int:
        """Among how many of `copies` data ranks a tensor is sharded. HSDP and MiCS repeat a smaller group."""
        config, size = self.workload.config, 0
        if self.style == "fsdp" and (config.get("dp_replicate") or 1) > 1:
            size = config["dp_shard"]
        elif self.style == "deepspeed" and self.stage == 3:
            size = self.workload.zero["mics_shard_size"]
        return size if size > 0 and not copies % size else copies

    def secondary_shards(self, copies: int) -> int | None:
        """Among how many ranks hpZ shards a second copy of the weights."""
        size = self.workload.zero["zero_hpz_partition_size"] if self.style == "deepspeed" and self.stage == 3 else 1
        return size if size > 1 and not copies % size else None

    def persistent(self, part: RankGroup) -> set[str]:
        """The small parameters that ZeRO 3 leaves whole."""
        zero, names, total = self.workload.zero, set[str](), 0
        for one in part.parameters if self.style == "deepspeed" and self.stage == 3 else ():
            if one.numel <= min(zero["param_persistence_threshold"], zero["model_persistence_threshold"] - total):
                names.add(one.name)
                total += one.elements
        return names

    def caveats(self) -> Iterator[str]:
        """Say where the figures are another framework's, and which ZeRO settings change nothing here."""
        framework, zero, dp = self.model.index.training.framework, self.workload.zero, self.plan.grid.dp
        given = [one for one in SETTINGS if set(one.spellings) & set(self.workload.zero_changes)]
        if self.style != "deepspeed":
            if names := " or ".join(one.name for one in given):
                yield f"This run is not DeepSpeed's, so it does not use {names}. Choose ZeRO stage 3 to try it."
            return
        if framework not in (None, "deepspeed"):
            yield f"These are DeepSpeed's figures at ZeRO stage {self.stage}, not those of the source's framework."
        if names := " or ".join(one.name for one in given if self.stage not in one.stages and zero.get(one.name)):
            yield f"ZeRO stage {self.stage} does not use {names}."
        for name in ("zero_hpz_partition_size", "mics_shard_size") if self.stage == 3 else ():
            if zero[name] > 1 and dp % zero[name]:
                yield f"{name}={zero[name]} does not divide the {dp:,} data ranks, so it is left out."
        node = self.workload.gpus_per_node and max(self.workload.gpus_per_node // self.plan.grid.tp, 1)
        if self.stage == 3 and zero["zero_quantized_gradients"] and node and (dp <= node or dp % node):
            yield "Gradients are quantized only across several whole nodes, so these are not."

    def need(self, *names: str) -> list[int]:
        if missing := [name for name in names if getattr(self.workload, name) is None]:
            asked = ", ".join(f"{name}=..." for name in missing)
            raise MissingFigureError(f"The files do not say {' or '.join(missing)}. Give {asked}", None, *missing)
        return [getattr(self.workload, name) for name in names]

    def tokens_and_steps(self) -> tuple[int, int]:
        """The tokens of a micro-batch, and the micro-batches of a step."""
        micro_batch, seq_len, steps = self.need("micro_batch", "seq_len", "accumulation")
        return micro_batch * seq_len, steps

    def routed(self, experts: int) -> int:
        """Return the visits of a rank's tokens to a layer of that many experts, in one micro-batch."""
        micro_batch, seq_len, top_k = self.need("micro_batch", "seq_len", "top_k")
        tokens = micro_batch * seq_len // (self.plan.grid.tp if self.workload.sequence_parallel else 1)
        factor = self.workload.capacity_factor
        capacity = tokens if factor is None else min(math.ceil(tokens * top_k / experts * factor), tokens)
        full = experts * max(capacity, DEEPSPEED_MIN_CAPACITY if self.style == "deepspeed" else 0)
        return full if self.at_capacity else min(tokens * top_k, full)

    @cached_property
    def parts(self) -> list[RankGroup]:
        plan, grid, staged = self.plan, self.plan.grid, self.model.staged(self.plan)
        distinct = {id(kind.shards): kind.shards for kinds in staged for kind in kinds}.values()
        alike: dict[tuple[Shape, ...], list[int]] = {}
        for tp_rank in range(grid.tp):
            alike.setdefault(tuple(shards[tp_rank].shape for shards in distinct), []).append(tp_rank)

        def held(kind: Alike, tp_rank: int) -> LocalTensor:
            name, shape = kind.name, kind.shards[tp_rank].shape
            repeats = len(kind.positions) * -(-kind.experts // grid.ep)  # of the first expert rank
            sizes, copies = (shape, math.prod(shape), self.model.sizes[name]), len(plan.data_ranks(name))
            return LocalTensor(
                name, kind.layers, repeats, *sizes, kind.group, copies, name in plan.buffers, kind.positions
            )

        return [
            RankGroup(
                stage, np.add.outer(grid.data_ranks(0, stage), ranks).ravel(), [held(one, ranks[0]) for one in kinds]
            )
            for stage, kinds in enumerate(staged)
            for ranks in alike.values()
        ]

    @cached_property
    def rank_numbers(self) -> Ints:
        """The job's own number for each rank of the grid."""
        grid, saved = self.plan.grid, self.model.index.coordinates[:, :3]
        places = (saved[:, 1] * grid.dp + saved[:, 2]) * grid.tp + saved[:, 0]
        topology = self.model.index.topology
        same = (topology.tp, topology.pp, topology.dp) == (grid.tp, grid.pp, grid.dp)
        return np.argsort(places) if same and sorted(places) == list(range(grid.world)) else np.arange(grid.world)


def layers_with(held: Iterable[LocalTensor]) -> set[str]:
    return {layer for one in held for layer in one.layers}


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
