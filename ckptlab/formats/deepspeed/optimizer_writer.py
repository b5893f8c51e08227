"""One rank's optimizer state as DeepSpeed saves it. DeepSpeed loads it by position, so the order is everything."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.core.shards import FlatPartition
from ckptlab.core.table import MASTER
from ckptlab.engine.segments import LazySegments, Segment
from ckptlab.formats.common.positional import is_optimizer
from ckptlab.formats.deepspeed.job import sub_group_size
from ckptlab.formats.deepspeed.partitions import FLAT_MASTERS, STAGE3_MASTERS
from ckptlab.formats.deepspeed.target import DeepSpeedTarget
from ckptlab.formats.deepspeed.unpartitioned import FUSED_MASTERS, SHAPED_MASTERS
from ckptlab.formats.output import NewTensor
from ckptlab.sharding.zero import Partitions, flat_partitions, per_parameter_partitions, sub_groups
from ckptlab.storage.containers.pickling import call, instance
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import Expression, cast, flat, zeros


@dataclass(frozen=True)
class Buffer:
    """One flat buffer: a group, or at stage 3 a sub group."""

    group: int
    names: Sequence[str]  # in flat order
    gaps: list[int]
    holders: range  # the data ranks that share it
    partitions: Partitions


def flat_tensor(
    target: DeepSpeedTarget,
    names: Sequence[str],
    partitions: Partitions,
    state: str,
    tp_rank: int,
    part: int,
    length: int,
) -> NewTensor:
    """One partition of `names` joined. Padding is zeros, and so is state that a parameter has not gained yet."""
    tensors = target.values_of(tuple(names), state, tp_rank)
    dtype = next(values.dtype for values in tensors if values)
    segments = functools.partial(_partition, tensors, partitions.spreads, dtype, part, length)
    return NewTensor(dtype, (length,), LazySegments(length * itemsize(dtype), segments))


def _partition(
    tensors: Sequence[Expression | None], spreads: Sequence[FlatPartition], dtype: str, part: int, length: int
) -> Iterator[Segment]:
    filled = 0
    for values, spread in zip(tensors, spreads, strict=True):
        start, stop = spread.span_of(part)
        if stop > start and values:
            position = spread.position_in(part)
            yield zeros((position - filled,), dtype)
            yield cast(flat(values, start, stop), dtype)
            filled = position + stop - start
    yield zeros((length - filled,), dtype)


class OptimizerWriter:
    """Makes the optimizer state of the data ranks of one tensor rank of one stage."""

    def __init__(self, target: DeepSpeedTarget, tp_rank: int, stage: int) -> None:
        self._target, self._plan, self._tp_rank, self._stage = target, target.plan, tp_rank, stage
        source = target.source
        self._bf16_optimizer = bool(source and source.for_bf16_optimizer(target.index, target.plan))
        self._of_expert_rank = functools.cache(lambda expert_rank: list(self._buffers(expert_rank)))

    def buffers(self, dp_rank: int) -> list[Buffer]:
        return self._of_expert_rank(dp_rank % self._plan.grid.ep)

    def _buffers(self, dp_rank: int) -> Iterator[Buffer]:
        plan, target = self._plan, self._target
        for number, group in enumerate(plan.local_groups(self._tp_rank, self._stage, dp_rank)):
            if not group:
                continue
            holders = plan.data_ranks(next(iter(group)))
            if plan.zero_stage == 3:
                for names in sub_groups(group, target.fp32, len(holders), sub_group_size(target.config)):
                    yield Buffer(
                        number, names, [], holders, per_parameter_partitions([group[n] for n in names], len(holders))
                    )
                continue
            gaps = plan.gaps(group)
            yield Buffer(number, list(group), gaps, holders, flat_partitions(list(group.values()), len(holders), gaps))

    def _flat(self, buffer: Buffer, state: str, dp_rank: int, padding: int = 0) -> NewTensor:
        part, length = buffer.holders.index(dp_rank), buffer.partitions.length - padding
        return flat_tensor(self._target, buffer.names, buffer.partitions, state, self._tp_rank, part, length)

    def _states(self, buffer: Buffer, dp_rank: int, padding: int = 0) -> dict[str, Any]:
        moments = dict.fromkeys(state for name in buffer.names for state in self._target.moments(name))
        return self._target.scalars(buffer.group) | {s: self._flat(buffer, s, dp_rank, padding) for s in moments}

    def _torch_state_dict(self, groups: Sequence[int], states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return a torch optimizer's state dict. `groups` and `states` have an entry for each position."""
        return {
            "state": {position: state for position, state in enumerate(states) if state},
            "param_groups": [
                self._target.settings(group) | {"params": [at for at, one in enumerate(groups) if one == group]}
                for group in dict.fromkeys(groups)
            ],
        }

    def partitioned(self, dp_rank: int) -> dict[str, Any]:
        """The `optimizer_state_dict` of a ZeRO file."""
        buffers, target = self.buffers(dp_rank), self._target
        base = self._torch_state_dict([b.group for b in buffers], [self._states(b, dp_rank) for b in buffers])
        state = target.loss_scaling() | {
            "zero_stage": call("deepspeed.runtime.zero.config", "ZeroStageEnum", self._plan.zero_stage)
        }
        if self._plan.zero_stage == 3:
            for position, group in enumerate(target.source.stage3_groups if target.source else ()):
                if not group.get("params"):  # all of it is frozen: it has no buffer, and yet the loader counts it
                    base["param_groups"].insert(position, group)
            masters = [self._flat(buffer, MASTER, dp_rank) for buffer in buffers]
            return state | {"partition_count": target.grid.dp, "optimizer_state_dict": base, STAGE3_MASTERS: masters}
        paddings = [self._padding(buffer, dp_rank) for buffer in buffers]
        padded = list(zip(buffers, paddings, strict=True))
        if self._bf16_optimizer:  # it has no stage and no loss scale, and its masters keep their padding
            state, padded = {key: state[key] for key in state.keys() & {"clip_grad"}}, [(b, 0) for b in buffers]
        else:
            state["param_alignment_paddings"] = [buffer.gaps for buffer in buffers]
        elastic = not any(group.settings for group in target.index.training.groups)
        if elastic:
            state["base_optimizer_state_step"] = int(plain(target.scalars(0).get("step", target.step)))
        return state | {
            "base_optimizer_state": [self._states(b, dp_rank, padding) for b, padding in padded] if elastic else base,
            FLAT_MASTERS: [self._flat(buffer, MASTER, dp_rank, padding) for buffer, padding in padded],
            "group_paddings": paddings,
            "partition_count": [len(buffer.holders) for buffer in buffers],
            "ds_version": target.version,
            "param_slice_mappings": [dict(self._slices(buffer, dp_rank)) for buffer in buffers],
        }

    def _padding(self, buffer: Buffer, dp_rank: int) -> int:
        total = sum(self._plan.shards[name][self._tp_rank].numel for name in buffer.names) + sum(buffer.gaps)
        length = buffer.partitions.length
        return length - min(max(total - buffer.holders.index(dp_rank) * length, 0), length)

    def _slices(self, buffer: Buffer, dp_rank: int) -> Iterator[tuple[str, Any]]:
        part = buffer.holders.index(dp_rank)
        for name, spread in zip(buffer.names, buffer.partitions.spreads, strict=True):
            start, stop = spread.span_of(part)
            if stop > start:
                address = {"numel": stop - start, "start": spread.position_in(part)}
                fragment = instance("deepspeed.utils.tensor_fragment", "fragment_address", address)
                yield self._target.engine_name(name, local=True), fragment

    def unpartitioned(self, dp_rank: int) -> dict[str, Any]:
        """The `optimizer` of stage 0, in the source's own form."""
        target, tp_rank = self._target, self._tp_rank
        saved = target.source.optimizer if target.source else {}
        groups = {n: group for n, group in enumerate(self._plan.local_groups(tp_rank, self._stage, dp_rank)) if group}
        if FUSED_MASTERS in saved:
            joined = [_undivided(number, group) for number, group in groups.items()]
            inner = self._torch_state_dict(list(groups), [self._states(buffer, 0) for buffer in joined])
            return {**saved, "optimizer_state_dict": inner, FUSED_MASTERS: [self._flat(b, MASTER, 0) for b in joined]}
        positions = [(number, name) for number, group in groups.items() for name in group]
        states = [
            {state: target.tensor(name, state, tp_rank) for state in target.moments(name)} for _, name in positions
        ]
        states = [one and target.scalars(number) | one for (number, _), one in zip(positions, states, strict=True)]
        inner = self._torch_state_dict([number for number, _ in positions], states)
        if is_optimizer(saved) or SHAPED_MASTERS not in saved:
            return inner
        masters = [[target.tensor(name, MASTER, tp_rank) for name in group] for group in groups.values()]
        return {**saved, "optimizer_state_dict": inner, SHAPED_MASTERS: masters}


def _undivided(number: int, group: Mapping[str, int]) -> Buffer:
    """A group as FusedAdam's wrapper keeps it: one buffer, with no padding."""
    partitions = flat_partitions(list(group.values()), 1)._replace(length=sum(group.values()))
    return Buffer(number, list(group), [], range(1), partitions)
