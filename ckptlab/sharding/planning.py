"""Making the sharding plan of a checkpoint's model for a topology: its cuts, its stages and its groups."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, Shard, ShardSpec, even_widths
from ckptlab.core.table import UNNAMED, WEIGHT
from ckptlab.core.topology import Grid, Topology
from ckptlab.errors import CkptlabError
from ckptlab.models.experts import experts_of
from ckptlab.models.layers import EMBEDDING, layers_of
from ckptlab.models.quantised import decoding_names, quantised_weights
from ckptlab.models.splits import convention_of, conventional_blocks, conventional_cut, is_vocabulary
from ckptlab.sharding.plan import FrameworkState, Partition, ShardingPlan
from ckptlab.sharding.quantised import with_scales
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize


def plan_for(index: CheckpointIndex, topology: Topology, stage_bounds: Sequence[int] | None = None) -> ShardingPlan:
    """Make a plan by the general rules and the habits of the source's framework."""
    return Planner(index).plan(topology, stage_bounds)


class Planner:
    """Makes plans of one model. What they have in common is worked out once, and shared."""

    def __init__(self, index: CheckpointIndex, cuts: Mapping[str, ShardSpec] | None = None) -> None:
        self.index, self._shapes = index, (shapes := whole_shapes(index))
        self._cuts = with_scales(index, model_cuts(index, shapes), shapes) if cuts is None else cuts
        self._groups, self._experts = _groups(index, shapes), experts_of(shapes)
        self._cut = functools.cache(functools.partial(_cut, index, shapes))
        self._stages = functools.cache(functools.partial(_stages, index, shapes))

    def plan(self, topology: Topology, stage_bounds: Sequence[int] | None = None) -> ShardingPlan:
        index, training, grid = self.index, self.index.training, Grid.of(topology)
        (shapes, saved_shards), dtype = self._cut(grid.tp), training.dtype or "float32"
        tied = {owner for owner in index.table.ties.values() if layers_of(index.table).of[owner] == EMBEDDING}
        plan = ShardingPlan(
            grid=grid,
            zero_stage=topology.zero_stage,
            partition=_partition(index, topology.zero_stage),
            shapes=shapes,
            cuts=self._cuts,
            stages=(
                self._stages(grid.pp, None)
                if stage_bounds is None
                else _stages(index, self._shapes, grid.pp, stage_bounds)
            ),
            shared=training.pipeline_shared or frozenset(tied),
            groups=self._groups,
            buffers=training.buffers,
            weight_dtype=(dtype, itemsize(dtype)),
            experts=self._experts if grid.ep > 1 else {},
            stages_given=stage_bounds is not None,
            saved_shards=saved_shards,
        )
        saved = index.framework_state
        return saved.adapt(index, plan) if isinstance(saved, FrameworkState) else plan


def _cut(
    index: CheckpointIndex, shapes: dict[str, Shape], tp: int
) -> tuple[dict[str, Shape], dict[str, Sequence[Shard]]]:
    """Return the whole shapes on `tp` tensor ranks, and the source's shards that are kept there."""
    padded = {} if tp == (index.topology.tp or 1) else padded_vocabularies(index, shapes, tp)
    return shapes | padded, {
        name: shards
        for name, shards in index.shards.items()
        if len(shards) == tp and name in shapes and name not in padded and shards[0].whole == shapes[name]
    }


def whole_shapes(index: CheckpointIndex) -> dict[str, Shape]:
    """Return the shape of each of the model's own tensors, without aliases."""
    return {info.name: info.shape for info in index.table.tensors if info.state != UNNAMED}


def _partition(index: CheckpointIndex, stage: int | None) -> Partition:
    if stage is None:
        return "rows" if index.training.framework == "fsdp" else "tensors"
    kept = stage == index.topology.zero_stage and index.training.always_partitioned
    return "tensors" if stage == 3 else "groups" if stage or kept else "none"


def model_cuts(index: CheckpointIndex, shapes: Mapping[str, Shape]) -> dict[str, ShardSpec]:
    """Return how each tensor is cut, where anything says. A quantised weight counts as the plain one."""
    parts, weights = decoding_names(index), quantised_weights(index)
    if weights:
        shapes = {name: shape for name, shape in shapes.items() if name not in parts and name not in weights}
        shapes |= {weight.name: weight.shape for weight in weights.values()}
    convention, hints, model = convention_of(shapes, index.model), index.hints, index.model

    def cut_of(name: str) -> ShardSpec | None:
        if name in index.cuts or hints.split_axis is None:
            return index.cuts.get(name) or conventional_cut(name, shapes, convention, model)
        axis = hints.axis_of(name)
        if axis is not None and axis >= len(shapes[name]):
            cause = f"{index.path}: {name!r} has no axis {axis}"
            raise CkptlabError(f"{cause}. Mend the hint 'split_axis'.", index.path, "split_axis")
        return REPLICATED if axis is None else ShardSpec(axis, conventional_blocks(name, shapes, convention, model))

    return {name: cut for name in shapes if (cut := cut_of(name))}


def vocabularies(index: CheckpointIndex, shapes: Mapping[str, Shape]) -> list[str]:
    """Return the names whose first axis is the vocabulary, with its padding if it has any."""
    size, convention = index.model.vocab_size, convention_of(shapes, index.model)
    return [name for name, shape in shapes.items() if size and shape >= (size,) and is_vocabulary(name, convention)]


def padded_vocabularies(index: CheckpointIndex, shapes: Mapping[str, Shape], tp: int) -> dict[str, Shape]:
    """Return the shapes that change because Megatron pads the vocabulary to a multiple that depends on tp."""
    size, multiple = index.model.vocab_size, index.model.vocab_multiple
    if not (size and multiple):
        return {}
    rows = -(-size // (multiple * tp)) * multiple * tp
    return {name: (rows, *shapes[name][1:]) for name in vocabularies(index, shapes)}


def blocks_of(index: CheckpointIndex, shapes: Mapping[str, Shape]) -> list[str]:
    """Return the layers that a pipeline deals out. A numbered layer with no matrix, as a final norm, is not one."""
    layers = layers_of(index.table)
    heavy = {layers.of[name] for name, shape in shapes.items() if len(shape) > 1}
    return [label for label in layers.blocks if label in heavy]


def _stages(
    index: CheckpointIndex, shapes: Mapping[str, Shape], pp: int, bounds: Sequence[int] | None
) -> dict[str, int]:
    """Give each name a stage: by the bounds, as saved if pp stays, or evenly. Small layers follow the one before."""
    layers = layers_of(index.table)
    if bounds is None:
        blocks = blocks_of(index, shapes)
        dealt = dict(zip(blocks, np.repeat(range(pp), even_widths(len(blocks), pp)).tolist(), strict=True))
    else:
        blocks, dealt = layers.blocks, _within_bounds(index, pp, bounds)
    stage = 0
    for label in layers.labels:
        stage = dealt.setdefault(label, stage)
        if blocks and label == blocks[-1]:
            stage = pp - 1
    stages = {name: dealt[layers.of[name]] for name in shapes}
    if pp > 1 and pp == index.topology.pp and bounds is None:
        stages |= {name: stage for name, stage in index.stages.items() if name in stages}
    return stages


def _within_bounds(index: CheckpointIndex, pp: int, bounds: Sequence[int]) -> dict[str, int]:
    """Return each block's stage. Bounds count blocks by number, or by position if there are several stacks."""
    blocks = layers_of(index.table).blocks
    numbers = [int(label) for label in blocks] if all(map(str.isdecimal, blocks)) else list(range(len(blocks)))
    needed = numbers[0] if numbers else 0, max(numbers, default=-1) + 1
    is_rising = len(bounds) == pp + 1 and all(a < b for a, b in itertools.pairwise(bounds))
    if not (is_rising and bounds[0] <= needed[0] and bounds[-1] >= needed[1]):
        cause = f"Cannot reshape {index.path} with stage_bounds={bounds!r}. Give {pp + 1} rising layer numbers"
        advice = f"where each stage starts, from 0, and then the end, {needed[1]} or more."
        raise CkptlabError(f"{cause} for pp={pp}: {advice}", index.path, "stage_bounds")
    return {label: bisect.bisect_right(bounds, number) - 1 for label, number in zip(blocks, numbers, strict=True)}


def _groups(index: CheckpointIndex, shapes: Mapping[str, Shape]) -> list[list[str]]:
    """Return the optimizer's groups. If nothing names them, one group has all that is trained."""
    table = index.table
    owners = ([table.ties.get(name, name) for name in group.names] for group in index.training.groups)
    groups = [[name for name in dict.fromkeys(group) if name in shapes] for group in owners]
    if any(groups):
        return groups
    floats = {info.name for info in table.tensors if info.dtype in TRAINING_FLOATS} - index.training.buffers
    trained = [name for name in shapes if table.by_name[name].keys() != {WEIGHT}]
    return [trained or [name for name in shapes if name in floats]]
