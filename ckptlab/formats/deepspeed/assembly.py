"""Turning a job's shards and partitions into pieces."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptlab.core.index import Group
from ckptlab.core.shards import Shard
from ckptlab.core.table import ADAM_MOMENTS, MASTER, NO_RANK, WEIGHT, Role
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import find_order, named_states, scalars_of
from ckptlab.formats.deepspeed import experts
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank
from ckptlab.formats.deepspeed.partitions import FLAT_MASTERS, FlatGroup, optimizer_order, states_of
from ckptlab.formats.deepspeed.unpartitioned import plain_optimizer
from ckptlab.formats.deepspeed.weights import Weights, module_of
from ckptlab.models.experts import experts_of
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.sharding.zero import per_parameter_partitions
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.tensors import StoredTensor


class Assembly:
    def __init__(
        self, builder: IndexBuilder, job: DeepSpeedJob, weights: Weights, shards: Mapping[str, Sequence[Shard]]
    ) -> None:
        self.builder, self.job, self.weights, self.shards = builder, job, weights, shards
        self.shared: set[str] = set()  # the names that more than one stage holds
        self.buffers = frozenset(weights.name(part.stage, name) for part in job.parts for name in part.buffer_names)
        self._convention = functools.cache(lambda: convention_of(shards))
        self._groups: dict[int, Group] = {}
        self._members: dict[tuple[int, int], dict[str, None]] = {}  # by stage and group

    @property
    def groups(self) -> list[Group]:
        """Every stage's groups, joined by number."""
        return [group for _, group in sorted(self._groups.items())]

    @property
    def stage_groups(self) -> list[list[list[str]]]:
        numbers = sorted(self._groups)
        return [[list(self._members.get((stage, n), ())) for n in numbers] for stage in range(self.job.grid.pp)]

    def _join_group(self, stage: int, number: int, group: Group) -> None:
        self._members.setdefault((stage, number), {}).update(dict.fromkeys(group.names))
        known = self._groups.get(number, group._replace(names=(), parameters=None))
        parameters = None if group.parameters is None else group.parameters + (known.parameters or 0)
        self._groups[number] = Group(
            tuple(dict.fromkeys(known.names + group.names)), known.settings, parameters, known.scalars
        )

    def _role(self, name: str, tp_rank: int, stage: int | None) -> Role:
        if self.weights.stages.get(name, stage) not in (stage, None):
            self.shared.add(name)
            return Role.REPLICA if is_vocabulary(name, self._convention()) else Role.COPY
        cut = self.builder.cuts.get(name)
        repeated = Role.COPY if name in self.builder.summed else Role.REPLICA
        return repeated if tp_rank and cut and cut.axis is None else Role.PRIMARY

    def place_weights(self) -> None:
        writers = experts.writers(self.job, self.weights.shards) if self.job.grid.ep > 1 else {}
        for name, tensors in self.weights.shards.items():
            stage = self.weights.stages[name]
            for tp_rank, tensor in enumerate(tensors):
                rank = NO_RANK if stage is None else self.job.grid.rank(tp_rank, stage, writers.get(name, 0))
                role = self._role(name, tp_rank, stage)
                if tensor:
                    role = Role.COPY if role and name in self.buffers else role
                    self.builder.place(name, WEIGHT, tensor, self.shards[name][tp_rank], rank=rank, role=role)
                elif role == Role.PRIMARY and not self.builder.faults:
                    message = f"{self.builder}: tensor rank {tp_rank} has no {name!r}. Are its files of this save?"
                    self.builder.fault("foreign-file", message, rank=rank, name=name)

    def place_stage3_engines(self, part: ModelParallelRank) -> None:
        """Place what each data rank's model states hold: its own buffers, and its fragment of each frozen weight."""
        engines = [part.engine, *(part.other_engines.get(rank, {}) for rank in range(1, self.job.grid.dp))]
        ranks = self.job.grid.data_ranks(part.tp_rank, part.stage)
        for rank, engine in zip(ranks[1:], engines[1:], strict=True):
            for saved_name, tensor in module_of(self.builder, engine).items():
                name = self.weights.name(part.stage, saved_name)
                if name in self.weights.shards and tensor.shape == self.shards[name][part.tp_rank].shape:
                    self.builder.place(name, WEIGHT, tensor, self.shards[name][part.tp_rank], rank=rank, role=Role.COPY)
        for saved_name, shape in part.frozen_shapes.items():
            name = self.weights.name(part.stage, saved_name)
            if name in self.weights.shards:
                continue
            fragments = [fields(engine.get("frozen_param_fragments")).get(saved_name) for engine in engines]
            partitions = per_parameter_partitions([math.prod(shape)], len(ranks))
            for engine, fragment, rank in zip(engines, fragments, ranks, strict=True):
                if engine and not (isinstance(fragment, StoredTensor) and fragment.numel == partitions.length):
                    message = f"{self.builder}: rank {rank}'s fragment of the frozen {name!r} has the wrong size."
                    self.builder.fault("foreign-file", f"{message} Is it quantised, or of another save?", rank=rank)
                    return
            buffers, role = self.builder.partitioned(fragments, ranks), self._role(name, part.tp_rank, part.stage)
            self.builder.place_flat(name, WEIGHT, self.shards[name][part.tp_rank], partitions.spreads[0], buffers, role)

    def place_flat_group(self, part: ModelParallelRank, group: FlatGroup) -> None:
        names = optimizer_order(self.job, [self.weights.name(part.stage, n) for n in group.shapes], len(group.ranks))
        scalars = scalars_of(next(filter(None, group.states), {}))
        self._join_group(part.stage, group.number, Group(names, group.settings, scalars=scalars))
        self._place_partitions(part, group, Role.PRIMARY)
        repeated = fields(part.engine.get("optimizer"))
        if FLAT_MASTERS in repeated:  # bf16 at stage 0 saves the first partition twice
            states = [states_of(repeated, group.index), *[{}] * (len(group.states) - 1)]
            self._place_partitions(part, replace(group, states=states), Role.REPLICA)

    def _place_partitions(self, part: ModelParallelRank, group: FlatGroup, least_role: Role) -> None:
        for state in dict.fromkeys(state for states in group.states for state in states if state != "step"):
            if (misfit := group.misfit(state)) is not None:
                self._place_misfit(group, state, misfit)
                continue
            tensors = [states.get(state) for states in group.states]
            buffers = self.builder.partitioned(tensors, group.ranks) if any(tensors) else None
            for saved_name, spread in zip(group.shapes, group.partitions.spreads, strict=True):
                name = self.weights.name(part.stage, saved_name)
                role = max(least_role, self._role(name, part.tp_rank, part.stage))
                if buffers:
                    self.builder.place_flat(name, state, self.shards[name][part.tp_rank], spread, buffers, role)

    def _place_misfit(self, group: FlatGroup, state: str, misfit: int) -> None:
        if state not in (MASTER, *ADAM_MOMENTS):  # some optimizers keep state that is not one value per element
            for rank, states in zip(group.ranks, group.states, strict=True):
                self.builder.place_unnamed(f"optimizer.rank{rank}.{group.index}.{state}", states.get(state), rank)
            return
        rank, found = group.ranks[misfit], group.states[misfit]
        file = next((v.record.file for v in found.values() if isinstance(v, StoredTensor)), self.builder)
        self.builder.fault(
            "foreign-file",
            f"{file} holds {found.get(state)} as the {state} of flat group {group.index}, where the model needs "
            f"{group.partitions.length:,} elements. It may belong to another save; restore the right file.",
            file,
            rank,
        )

    def place_plain_optimizers(self, part: ModelParallelRank) -> None:
        """Place optimizer state that ZeRO did not partition.

        Every expert rank repeats the state of all that is no expert, and the model states repeat the first rank's.
        """
        for expert_rank, saved in part.expert_optimizers.items():
            self._place_plain_optimizer(part, expert_rank, saved, Role.PRIMARY)
        role = Role.REPLICA if part.expert_optimizers else Role.PRIMARY
        self._place_plain_optimizer(part, 0, part.engine.get("optimizer"), role)

    def _place_plain_optimizer(self, part: ModelParallelRank, expert_rank: int, saved: Any, least_role: Role) -> None:
        job, weights, optimizer = self.job, self.weights, plain_optimizer(saved)
        rank = job.rank(part, experts.data_ranks(job, job.grid.ep, expert_rank)[0])
        key = "optimizer" if len(job.parts) * job.grid.ep == 1 else f"optimizer.rank{rank}"
        own = [name for name, stage in weights.stages.items() if stage == part.stage and name not in self.buffers]
        tied = [name for (stage, _), name in weights.renamed.items() if stage == part.stage]
        shared = [name for name in tied if weights.stages.get(name) != part.stage]  # tied modules come first
        held = weights.of_rank(part.tp_rank, [*shared, *own])
        names = experts.of_expert_rank(job, held, expert_rank)
        tensors = {local: held[name] for local, name in names.items()}
        later = experts_of(tensors) if part.expert_optimizers else ()
        order = find_order(self.builder, optimizer, tensors, stale=shared, later=later) if optimizer else None
        if optimizer and not (part.tp_rank or least_role):
            for number, group in enumerate(optimizer.groups(order)):
                self._join_group(part.stage, number, group._replace(names=tuple(names[name] for name in group.names)))
        if optimizer is None or order is None:
            self.builder.place_unnamed(key, None if least_role else saved, rank)
            return
        for local, state, value in named_states(optimizer, order, tensors):
            name, repeated = names[local], bool(expert_rank) and local not in later
            shard = self.shards[name][part.tp_rank]
            if isinstance(value, StoredTensor) and value.shape == shard.shape:
                role = max(least_role, Role(repeated), self._role(name, part.tp_rank, part.stage))
                self.builder.place(name, state, value, shard, rank=rank, role=role)
            elif not least_role:
                self.builder.place_unnamed(f"{key}.{name}.{state}", value, rank)
