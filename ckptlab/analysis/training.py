"""A model in training on a layout: which framework's habits apply, and what each kind of rank computes with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ckptlab.analysis.abridging import Abridged, abridged
from ckptlab.analysis.workload import Workload
from ckptlab.analysis.zero_config.settings import SETTINGS
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints, Shape
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.errors import CkptlabError
from ckptlab.models.experts import experts_of
from ckptlab.models.layers import EMBEDDING, HEAD, layers_of
from ckptlab.models.splits import convention_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import blocks_of, whole_shapes
from ckptlab.storage.dtypes import SHORT_NAMES, TRAINING_FLOATS, itemsize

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


class Alike(NamedTuple):
    """Names of one stage that cost the same."""

    name: str  # the first
    layers: list[str]
    positions: list[int]  # in `ModelSizes.names`
    experts: int  # for which each name stands; 1 if it stands for itself
    group: int | None
    shards: Sequence[Shard]


class Uses(NamedTuple):
    """Each use of a weight in a forward and then a backward pass. A tied weight has two in each."""

    position: Ints  # in `ModelSizes.names`, of the weight or its stand-in
    expert: Ints  # its number if it has a stand-in, and otherwise 0
    earlier: Ints  # the weight's use before this one, or -1


class ModelSizes:
    """What no layout changes, and what many layouts have in common. Plans must be made for its abridged `index`."""

    def __init__(self, whole: CheckpointIndex, workload: Workload) -> None:
        # ZeRO 3 may run out of room for persistent parameters, and then equal ones fare differently.
        self._is_ordered = workload.zero["model_persistence_threshold"] < whole.table.shapes.prod(1).sum()
        self.abridged = model = Abridged(whole, whole) if self._is_ordered else abridged(whole)
        index = model.index
        table, layers, shapes = index.table, layers_of(index.table), whole_shapes(index)
        position = {label: at for at, label in enumerate(layers.labels)}
        self.index, self.convention = index, convention_of(shapes, index.model)
        self.blocks, self.experts = frozenset(blocks_of(index, shapes)), experts_of(shapes)
        self.names = sorted(shapes, key=lambda name: position[layers.of[name]])
        self._layers = layers.of
        self.sizes = dict.fromkeys(shapes, itemsize(workload.dtype)) | {
            info.name: info.itemsize
            for info in table.tensors
            if info.state == WEIGHT and not (workload.casts and info.dtype in TRAINING_FLOATS)
        }
        matrices = [name for name in self.names if len(shapes[name]) == 2 and name not in index.training.buffers]

        def largest(layer: str) -> str | None:
            return max((n for n in matrices if layers.of[n] == layer), key=lambda n: math.prod(shapes[n]), default=None)

        self.embedding = largest(EMBEDDING)
        self.head = largest(HEAD) or self.embedding
        widths = Counter(width for name in matrices for width in shapes[name] * model.repeats(name))
        usual = shapes[self.embedding][1] if self.embedding else max(widths, key=widths.__getitem__, default=0)
        self.hidden = index.model.hidden or usual
        self._has_single_experts = any(name not in model.stand_ins for name in self.experts)
        self._staged: dict[object, list[list[Alike]]] = {}

    @cached_property
    def moment_sizes(self) -> dict[str, int]:
        """The bytes of optimizer state, masters aside, for each element of the names that have any."""
        sizes = Counter[str]()
        for info in self.index.table.tensors:
            if info.state not in (WEIGHT, MASTER, UNNAMED):
                sizes[info.name] += info.itemsize
        return dict(sizes)

    @cached_property
    def uses(self) -> Uses:
        table, stand_ins, numbers = self.abridged.whole.table, self.abridged.stand_ins, self.abridged.numbers
        layers = layers_of(table)
        order, position = ({one: at for at, one in enumerate(ordered)} for ordered in (layers.labels, self.names))
        used = [table.owner(name) for name in sorted(table.select(), key=lambda name: order[layers.of[name]])]
        forward = [
            pd.factorize(np.array(used, object))[0],
            [position[stand_ins.get(name, name)] for name in used],
            [numbers.get(name, 0) for name in used],
        ]
        weights, positions, experts = (np.array(np.append(one, one[::-1]), np.int64) for one in forward)
        by_weight, earlier = np.argsort(weights, kind="stable"), np.full(len(weights), -1)
        earlier[by_weight[1:]] = np.where(np.diff(weights[by_weight]), -1, by_weight[:-1])
        return Uses(positions, experts, earlier)

    @cached_property
    def kinds(self) -> list[int]:
        """A number for each of `names`. Those that share it cost the same, if a plan cuts and groups them alike."""
        table, numbers = self.index.table, dict[object, int]()
        ends = {self.embedding, self.head}

        def facts(name: str) -> object:
            if self._is_ordered or name in ends or self._layers[name] not in self.blocks:
                return name
            expert = self.experts.get(name)
            states = self.sizes[name], self.moment_sizes.get(name), MASTER in table.by_name[name]
            return *states, expert and expert.count, self.abridged.repeats(name), name in self.index.training.buffers

        return [numbers.setdefault(facts(name), len(numbers)) for name in self.names]

    def staged(self, plan: ShardingPlan) -> list[list[Alike]]:
        """Return what each stage holds. Expert ranks hold equal shares, so the first stands for all."""
        grid, groups = plan.grid, tuple(tuple(map(tuple, groups)) for groups in plan.stage_groups or ())
        key = grid.tp, grid.pp, self._has_single_experts and grid.ep, plan.alignment, groups, *plan.stages.values()
        if key not in self._staged:  # many layouts differ in none of these
            self._staged[key] = self._sorted_into_stages(plan)
        return self._staged[key]

    def _sorted_into_stages(self, plan: ShardingPlan) -> list[list[Alike]]:
        last = plan.grid.pp - 1
        groups = [*map(_group_numbers, plan.stage_groups or ())] or [_group_numbers(plan.groups)] * (last + 1)
        staged: list[dict[object, Alike]] = [{} for _ in groups]
        for position, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True)):
            if name in plan.experts and plan.experts[name].rank(plan.grid.ep):
                continue
            if not (experts := self.abridged.repeats(name)):
                continue
            is_apart = name in plan.shared or plan.alignment > 1
            saved = (shard.shape for shard in plan.saved_shards.get(name, ()))
            facts = name if is_apart else kind, plan.shapes[name], plan.cuts.get(name), *saved
            for stage in {plan.stages[name], last} if name in plan.shared else (plan.stages[name],):
                group = groups[stage].get(name)
                if (alike := staged[stage].get((group, facts))) is None:
                    alike = staged[stage][group, facts] = Alike(name, [], [], experts, group, plan.shards_of(name))
                alike.layers.append(self._layers[name])
                alike.positions.append(position)
        return [list(kinds.values()) for kinds in staged]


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


def _group_numbers(groups: Sequence[Sequence[str]]) -> dict[str, int]:
    return {name: number for number, group in enumerate(groups) for name in group}


def layers_with(held: Iterable[LocalTensor]) -> set[str]:
    return {layer for one in held for layer in one.layers}


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
