"""Writing Megatron's torch_dist format, with optimizer state under the weights' keys: it loads at any degrees."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from ckptlab.basics.findings import Finding
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.segments import OutputFile, Segment
from ckptlab.formats.dcp.files import NewBlob, NewChunk, dcp_files
from ckptlab.formats.megatron import importing, launch, names, new_optimizer, validation
from ckptlab.formats.megatron.framework_state import Slot
from ckptlab.formats.megatron.slots import slots_of
from ckptlab.formats.megatron.target import MegatronTarget
from ckptlab.formats.output import NewTensor, Writer, torch_save
from ckptlab.sharding.plan import ShardingPlan, Share, target_states
from ckptlab.view.view import View

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
RESHARDABLE = "fully_reshardable"  # the distributed optimizer's way of saving that depends on no degree


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    target = MegatronTarget(view, plan, is_torch_dist=True)
    items: list[NewChunk | NewBlob] = []
    for name, slots in slots_of(target).items():
        for slot in slots:
            if name in target.states:
                items += _chunks(target, name, slot)
            else:
                items.append(_object(slot, target.source.extra_states[name]()))
    items += _generators(target)
    yield from dcp_files(items, attributes={"mcore_data": {}}, folder=f"{target.folder}/")
    yield OutputFile(f"{target.folder}/{names.COMMON_FILE}", torch_save(_common(target)))
    yield OutputFile(f"{target.folder}/{names.BACKEND_FILE}", [json.dumps(BACKENDS).encode()])
    yield from target.side_files()


def shares(view: View, plan: ShardingPlan) -> Iterator[Share]:
    for name, whole in plan.shapes.items():
        for info, origin in target_states(view.index.table, plan, name, True):
            yield from (Share(info, origin, Shard.box(whole, *box), (rank,)) for box, rank in _boxes(plan, name))


def _boxes(plan: ShardingPlan, name: str) -> list[tuple[tuple[Shape, Shape], int]]:
    """Return the offset and size of each block of each tensor rank, with the first rank that holds it."""
    holders, place = reversed(list(enumerate(plan.shards[name]))), (plan.stages[name], plan.data_ranks(name)[0])
    boxes = {
        (one.offset, one.size): plan.grid.rank(tp_rank, *place) for tp_rank, held in holders for one in held.blocks
    }
    return sorted(boxes.items())


def _chunks(target: MegatronTarget, name: str, slot: Slot) -> Iterator[NewChunk]:
    whole = target.plan.shapes[name]
    for state in target.states[name]:
        for (offset, size), rank in _boxes(target.plan, name):
            values = target.values(name, state, Shard.box(whole, offset, size))
            tensor = NewTensor(values.dtype, (1,) * len(slot.at) + size, values)
            yield NewChunk(_prefix(target, state) + slot.key, slot.counts + whole, slot.at + offset, tensor, rank)


def _prefix(target: MegatronTarget, state: str) -> str:
    master = "param" if target.distributed else "fp32_param"
    return "" if state == WEIGHT else f"optimizer.state.{master if state == MASTER else state}."


@cache
def _empty_object() -> list[Segment]:
    return torch_save([None])


def _object(slot: Slot, value: Any) -> NewBlob:
    def dotted(numbers: Shape) -> str:
        return ".".join(map(str, numbers))

    content = _empty_object() if value is None else torch_save([value])
    return NewBlob(f"{slot.key}/shard_{dotted(slot.at or (0,))}_{dotted(slot.counts or (1,))}", content)


def _generators(target: MegatronTarget) -> Iterator[NewBlob]:
    grid, axes = target.plan.grid, 3 if target.source.generators_by_data_rank else 2
    for place, load in target.generators.items():
        yield _object(Slot("rng_state", place[:axes], (grid.pp, grid.tp, grid.dp)[:axes]), load())


def _common(target: MegatronTarget) -> dict[str, Any]:
    content: dict[str, Any] = dict(target.source.top.get("content_metadata") or {})
    content = {key: value for key, value in content.items() if not key.startswith("distrib_optim")}
    content |= {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    content |= {"distrib_optim_sharding_type": RESHARDABLE} if target.distributed else {}
    common = target.common() | {"content_metadata": content}
    if target.trained:
        chain = [_optimizer(target, groups) for groups in new_optimizer.chain(target)]
        common["optimizer"] = chain[0] if len(chain) == 1 else dict(enumerate(chain))
        if target.source.recipe.context:
            common["optimizer"] = [common["optimizer"]]
    return common


def _optimizer(target: MegatronTarget, groups: list[new_optimizer.NewGroup]) -> Mapping[str, Any]:
    inner: dict[str, Any] = {"param_groups": [new_optimizer.param_group(target, group) for group in groups]}
    if step := new_optimizer.parameter_step(target):
        inner["state"] = {"common_step": step}
    return new_optimizer.wrapped(target, inner) | (
        {"param_state_sharding_type": RESHARDABLE} if target.distributed else {}
    )


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    return validation.problems(MegatronTarget(view, plan, is_torch_dist=True))


def launch_flags(view: View, plan: ShardingPlan, folder: str) -> list[str]:
    return launch.launch_flags(MegatronTarget(view, plan, is_torch_dist=True), folder)


WRITER = Writer(problems, files, shares=shares, importer=importing.IMPORTER, launch_flags=launch_flags)
