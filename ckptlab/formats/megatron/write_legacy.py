"""Writing Megatron's legacy format: a file for each model-parallel rank, with optimizer state by position."""

from __future__ import annotations

import itertools
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.segments import LazySegments, OutputFile, Segment, size_of
from ckptlab.formats.common.state_dicts import EXTRA_STATE
from ckptlab.formats.megatron import names, new_optimizer, validation
from ckptlab.formats.megatron.buckets import ALIGNMENT
from ckptlab.formats.megatron.groups import is_of_experts
from ckptlab.formats.megatron.new_optimizer import NewGroup
from ckptlab.formats.megatron.stages import virtual_stages
from ckptlab.formats.megatron.target import MegatronTarget
from ckptlab.formats.output import NewTensor, Writer, torch_save
from ckptlab.models.experts import expert_number
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.unpickling import stand_in_class
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import Expression, zeros
from ckptlab.view.view import View

GROUPED_STATE = re.compile(EXTRA_STATE + "[0-9]+$")  # torch_dist has one for each expert, a rank one for all
Chunk = Mapping[str, str]  # one virtual stage of a rank: the model's names, by the rank's own
Chain = Sequence[Sequence[NewGroup]]


class Rank(NamedTuple):
    target: MegatronTarget
    tp_rank: int
    stage: int
    ep_rank: int
    chunks: Sequence[Chunk]

    def values(self, name: str, state: str) -> Expression:
        return self.target.values(name, state, self.target.plan.shards[name][self.tp_rank])

    def tensor(self, name: str, state: str) -> NewTensor:
        return NewTensor.of(self.values(name, state))


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    target, grid = MegatronTarget(view, plan, is_torch_dist=False), plan.grid
    chain = new_optimizer.chain(target) if target.trained else []
    for stage, ep_rank in itertools.product(range(grid.pp), range(grid.ep)):
        chunks = _chunks(target, stage, ep_rank)
        for tp_rank in range(grid.tp):
            rank = Rank(target, tp_rank, stage, ep_rank, chunks)
            folder = f"{target.folder}/{names.rank_folder(grid, tp_rank, stage, ep_rank)}"
            yield OutputFile(f"{folder}/{names.MODEL_FILE}", torch_save(_top(rank, chain)))
            if chain and target.distributed:
                gathered = _chained([_gathered(rank, groups) for groups in chain])
                yield OutputFile(f"{folder}/{names.FLAT_FILE}", torch_save(gathered))
    yield from target.side_files()


def _chunks(target: MegatronTarget, stage: int, ep_rank: int) -> list[Chunk]:
    plan, virtual = target.plan, virtual_stages(target.plan)
    held: list[list[str]] = [[] for _ in range(max(virtual.values()) + 1)]
    for name in plan.shapes:
        if plan.stages[name] == stage and plan.holds(stage, name, ep_rank):
            held[virtual[name]].append(name)
    chunks = [_renumbered(target, one, is_last=stage == plan.grid.pp - 1 and one is held[-1]) for one in held]
    if names.EMBEDDING in plan.shared and 0 < stage == plan.grid.pp - 1:
        chunks[-1][names.OUTPUT] = names.EMBEDDING
    return list(chunks)


def _renumbered(target: MegatronTarget, weights: Sequence[str], is_last: bool) -> dict[str, str]:
    """The weights and the extra states of their modules, with layers and experts counted from 0."""
    layers = set(filter(None, map(names.layer_of, weights)))
    experts = {number for name in weights if (number := expert_number(name)) is not None}

    def belongs(name: str) -> bool:
        if layer := names.layer_of(name):
            return layer in layers and expert_number(name) in (None, *experts)
        return names.EMBEDDING in weights if name.startswith("embedding.") else is_last

    firsts = {stack: -number for stack, number in sorted(layers, reverse=True)}
    held = [*weights, *filter(belongs, target.source.extra_states)]
    own = (names.renumbered(name, firsts, -min(experts, default=0)) for name in held)
    return {GROUPED_STATE.sub(EXTRA_STATE, key): name for key, name in zip(own, held, strict=True)}


def _top(rank: Rank, chain: Chain) -> dict[str, Any]:
    target, grid = rank.target, rank.target.plan.grid
    top = target.common(grid.rank(rank.tp_rank, rank.stage, rank.ep_rank))
    models = [OrderedDict((own, _entry(rank, name)) for own, name in chunk.items()) for chunk in rank.chunks]
    if rank.stage == grid.pp - 1 and target.source.slots and _has_output(target):
        models[-1].setdefault(names.OUTPUT_STATE, None)  # torch_dist leaves it out
    top |= {"model": models[0]} if len(models) == 1 else {f"model{at}": model for at, model in enumerate(models)}
    if chain:
        top["optimizer"] = _chained([_optimizer(rank, groups) for groups in chain])
    if generators := target.generators.get((rank.stage, rank.tp_rank, rank.ep_rank)):
        top["rng_state"] = generators()
    return top


def _has_output(target: MegatronTarget) -> bool:
    return names.OUTPUT in target.states or names.OUTPUT in target.index.table.ties


def _entry(rank: Rank, name: str) -> Any:
    return rank.tensor(name, WEIGHT) if name in rank.target.states else rank.target.source.extra_states[name]()


def _chained(each: list[Any]) -> Any:
    return each[0] if len(each) == 1 else each


def _optimizer(rank: Rank, groups: Sequence[NewGroup]) -> dict[str, Any]:
    target = rank.target
    if target.distributed:
        return new_optimizer.wrapped(target, {"param_groups": [new_optimizer.param_group(target, g) for g in groups]})
    state: dict[int, dict[str, NewTensor]] = {}
    settings, masters = [], []
    for group, members in _in_order(rank, groups):
        positions = list(range(len(state), len(state) + len(members)))
        state |= {position: _moments(rank, name) for position, name in zip(positions, members, strict=True)}
        settings.append(new_optimizer.param_group(target, group) | {"params": positions})
        masters.append([rank.tensor(name, MASTER) for name in members if MASTER in target.states[name]])
    saved = new_optimizer.wrapped(target, {"state": state, "param_groups": settings})
    return saved | {"fp32_from_fp16_params": masters} if "optimizer" in saved else saved


def _moments(rank: Rank, name: str) -> dict[str, NewTensor]:
    step = new_optimizer.parameter_step(rank.target)
    moments = {state: rank.tensor(name, state) for state in rank.target.trained[name] if state != MASTER}
    return ({"step": step} if step else {}) | moments


def _in_order(rank: Rank, groups: Sequence[NewGroup]) -> list[tuple[NewGroup, list[str]]]:
    """Each group with this rank's members of it, as this rank's optimizer has them."""
    held = [name for chunk in rank.chunks for name in chunk.values() if name in rank.target.trained]
    position = {name: at for at, name in enumerate(held)}
    if hinted := [name for group in new_optimizer.hinted_groups(rank.target) for name in group]:
        hint = {name: at for at, name in enumerate(hinted) if rank.target.plan.stages.get(name) == rank.stage}
        held.sort(key=lambda name: hint.get(name, len(hinted)))
    filled = [(group, [name for name in held if name in group.names]) for group in groups]
    if "default_config" in groups[0].settings:  # the release that added it sorts the groups alike on all ranks
        return filled
    return sorted(filled, key=lambda pair: min(map(position.__getitem__, pair[1]), default=len(held)))


def _gathered(rank: Rank, groups: Sequence[NewGroup]) -> dict[Any, Any] | None:
    """One distributed optimizer's state, which the first of its data ranks saves: a buffer for each chunk."""
    target, experts = rank.target, is_of_experts(groups[0].settings)
    if rank.ep_rank and not experts:
        return None
    held = ([name for name in reversed(list(chunk.values())) if name in target.trained] for chunk in rank.chunks)
    buffers = ([name for name in chunk if (name in target.plan.experts) == experts] for chunk in held)
    return {"buckets_coalesced": True} | dict(enumerate(_buffer(rank, one) for one in buffers if one))


def _buffer(rank: Rank, held: Sequence[str]) -> dict[Any, Any]:
    target, gaps = rank.target, list(_gaps(rank, held))
    states: dict[str, Any] = {}
    for state in target.trained[held[0]]:
        dtype, segments = target.states[held[0]][state][1], list[Segment]()
        for name, gap in zip(held, gaps, strict=True):
            segments += [zeros((gap,), dtype), rank.values(name, state)]
        numel = size_of(segments) // itemsize(dtype)
        states["param" if state == MASTER else state] = NewTensor(
            dtype, (numel,), LazySegments(size_of(segments), segments.copy)
        )
    weights = target.dtype(held[0])
    gradients = "float32" if target.args.get("accumulate_allreduce_grads_in_fp32", True) else weights
    return {(stand_in_class("torch", weights), stand_in_class("torch", gradients)): states | {"numel_unpadded": numel}}


def _gaps(rank: Rank, held: Sequence[str]) -> Iterator[int]:
    """Yield the padding before each parameter. A shared weight ends its bucket, whose padding is not saved."""
    plan, gap = rank.target.plan, 0
    for name in held:
        yield gap
        ends_bucket = name in plan.shared and plan.grid.pp > 1
        gap = 0 if ends_bucket else -plan.shards[name][rank.tp_rank].numel % ALIGNMENT


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    return validation.problems(MegatronTarget(view, plan, is_torch_dist=False))


WRITER = Writer(problems, files)
