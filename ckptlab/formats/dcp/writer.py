"""Writing any checkpoint as DCP, in the chunks that FSDP2 would save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import Shard, with_axis
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, TensorInfo
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.dcp.conversion import conversion_findings, converted
from ckptlab.formats.dcp.files import NewAlias, NewBlob, NewChunk, dcp_files
from ckptlab.formats.dcp.framework_state import DcpOutput, DcpState, Item
from ckptlab.formats.output import NewTensor, Writer, copy_of
from ckptlab.sharding.plan import ShardingPlan, Share
from ckptlab.view.expressions import sharded
from ckptlab.view.view import View


def contents(index: CheckpointIndex, plan: ShardingPlan) -> DcpOutput:
    source = index.framework_state
    return source.contents(index, plan.grid.world) if isinstance(source, DcpState) else converted(index)


def problems(view: View, plan: ShardingPlan) -> list[Finding]:
    source = view.index.framework_state
    return source.findings if isinstance(source, DcpState) else conversion_findings(view.index)


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    return laid_out(view, plan, contents(view.index, plan))


def laid_out(view: View, plan: ShardingPlan, output: DcpOutput) -> Iterator[OutputFile]:
    yield from (copy_of(name, file) for name, file in output.side_files.items())
    for folder, items in output.folders.items():
        paths = {item.key: item.path for item in items if item.path}
        yield from dcp_files(_stored(view, plan, items), plan.grid.world, paths or None, folder=folder)


def _stored(view: View, plan: ShardingPlan, items: Sequence[Item]) -> Iterator[NewChunk | NewBlob | NewAlias]:
    first_keys: dict[int, str] = {}
    for key, _, content in items:
        if isinstance(content, NewTensor):
            yield NewChunk(key, content.shape, (0,) * len(content.shape), content)
        elif isinstance(content, list):
            yield NewBlob(key, content)
        elif first_keys.setdefault(content, key) != key:
            yield NewAlias(key, first_keys[content])
        else:
            info = view.index.table.tensors[content]
            whole = view.tensor(info.name, info.state)
            for box, rank in (chunk for shared in _boxes(plan, info) for chunk in _rows(*shared)):
                yield NewChunk(key, box.whole, box.blocks[0].offset, NewTensor.of(sharded(whole, box)), rank)


def shares(view: View, plan: ShardingPlan) -> Iterator[Share]:
    return shares_of(view, plan, contents(view.index, plan))


def shares_of(view: View, plan: ShardingPlan, output: DcpOutput) -> Iterator[Share]:
    items = (item for folder in output.folders.values() for item in folder)
    for position in dict.fromkeys(content for _, _, content in items if isinstance(content, int)):
        info = view.index.table.tensors[position]
        is_weight = info.state == MASTER and not isinstance(view.index.framework_state, DcpState)  # as `converted`
        saved = replace(info, state=WEIGHT) if is_weight else info
        yield from (Share(saved, info.state, *shared) for shared in _boxes(plan, info))


def _boxes(plan: ShardingPlan, info: TensorInfo) -> Iterator[tuple[Shard, range | tuple[int, ...]]]:
    """Yield boxes that cover a tensor once, each with the ranks that share its rows."""
    if info.state == UNNAMED:
        yield Shard.entire(info.shape), range(plan.grid.world)
        return
    whole, shards = Shard.entire(plan.shapes[info.name]), plan.shards[info.name]
    holders = plan.data_ranks(info.name)[: 1 if info.name in plan.buffers else None]
    stage = plan.stages[info.name]
    ranks = [
        plan.grid.data_ranks(tp_rank, stage)[holders.start : holders.stop : holders.step]
        for tp_rank in range(len(shards))
    ]
    if shards[0].numel == whole.numel:
        yield whole, ranks[0]
    elif all(len(one.blocks) == 1 and one.numel for one in shards) and sum(one.numel for one in shards) == whole.numel:
        yield from zip(shards, ranks, strict=True)
    else:  # a fused weight's shard is several boxes, which no DTensor is
        yield whole, tuple(rank for own in ranks for rank in own)


def _rows(box: Shard, ranks: Sequence[int]) -> Iterator[tuple[Shard, int]]:
    """Cut a box as torch.chunk does. Chunks are keyed by offset, so only one is empty, at the tensor's end."""
    if not (box.shape and box.numel):
        yield box, ranks[0]
        return
    corner, rows = box.blocks[0].offset, box.shape[0]
    width = -(-rows // len(ranks))
    starts = [*range(0, rows, width), *[rows] * (corner[0] + rows == box.whole[0])]
    for start, rank in zip(starts, ranks, strict=False):
        size = with_axis(box.shape, 0, min(width, rows - start))
        yield Shard.box(box.whole, with_axis(corner, 0, corner[0] + start), size), rank


WRITER = Writer(problems, files, shares=shares)
