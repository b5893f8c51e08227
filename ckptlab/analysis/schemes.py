"""How a checkpoint's model would lie on a given topology: its cuts, its stages and its groups."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ckptlab.analysis.frames import stage_of_tensors
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.families import family_of
from ckptlab.layout.layers import EMBEDDING
from ckptlab.layout.model import conventional_cut, is_vocabulary
from ckptlab.layout.placement import Scheme
from ckptlab.layout.regions import Shape
from ckptlab.layout.shards import Cut, even_widths
from ckptlab.layout.table import UNNAMED, WEIGHT
from ckptlab.layout.topology import Grid, Topology
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize


def scheme_for(snapshot: Snapshot, topology: Topology) -> Scheme:
    grid, training, shapes = Grid.of(topology), snapshot.training, whole_shapes(snapshot)
    cuts = _cuts(snapshot, shapes) if grid.tp > 1 else {}
    stage, dtype = topology.zero_stage, training.dtype or "float32"
    unchanged = stage == snapshot.topology.zero_stage
    tied = {owner for owner in snapshot.table.ties.values() if snapshot.layers.of[owner] == EMBEDDING}
    shared = training.pipeline_shared if (snapshot.topology.pp or 1) > 1 else frozenset(tied)
    return Scheme(
        grid=grid,
        zero_stage=stage,
        partitions_optimizer=bool(stage) or (unchanged and training.always_partitioned),
        shapes=shapes | _padded_vocabularies(snapshot, shapes, grid.tp),
        cuts=cuts,
        stages=_stages(snapshot, shapes, grid.pp),
        shared=shared,
        groups=_groups(snapshot, shapes),
        buffers=training.buffers,
        weight_dtype=(dtype, itemsize(dtype)),
    )


def whole_shapes(snapshot: Snapshot) -> dict[str, Shape]:
    """Of the model's own tensors, without aliases."""
    return {info.name: info.shape for info in snapshot.table.tensors if info.state != UNNAMED}


def _cuts(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> dict[str, Cut]:
    family = snapshot.model.family or family_of(shapes)
    cuts = {name: snapshot.cuts.get(name) or conventional_cut(name, shapes, family, snapshot.model) for name in shapes}
    return {name: cut for name, cut in cuts.items() if cut is not None}


def _padded_vocabularies(snapshot: Snapshot, shapes: Mapping[str, Shape], tp: int) -> dict[str, Shape]:
    """Megatron pads the vocabulary to a multiple that depends on tp."""
    model, family = snapshot.model, snapshot.model.family or family_of(shapes)
    if not (model.vocab_size and model.vocab_multiple) or tp == (snapshot.topology.tp or 1):
        return {}
    unit = model.vocab_multiple * tp
    rows = -(-model.vocab_size // unit) * unit
    names = [name for name, shape in shapes.items() if is_vocabulary(name, family) and shape >= (model.vocab_size,)]
    return {name: (rows, *shapes[name][1:]) for name in names}


def blocks_of(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> list[str]:
    """The layers that a pipeline deals out. A numbered layer with no matrix, such as a final norm, is not one."""
    heavy = {snapshot.layers.of[name] for name, shape in shapes.items() if len(shape) > 1}
    return [label for label in snapshot.layers.blocks if label in heavy]


def _stages(snapshot: Snapshot, shapes: Mapping[str, Shape], pp: int) -> dict[str, int]:
    """As saved, if pp stays. Otherwise blocks are dealt evenly, and any other layer goes with the one before it."""
    blocks = blocks_of(snapshot, shapes)
    dealt = dict(zip(blocks, np.repeat(range(pp), even_widths(len(blocks), pp)).tolist(), strict=True))
    stage = 0
    for label in snapshot.layers.labels:
        stage = dealt.setdefault(label, stage)
        if blocks and label == blocks[-1]:
            stage = pp - 1
    stages = {name: dealt[snapshot.layers.of[name]] for name in shapes}
    if pp > 1 and pp == snapshot.topology.pp:
        saved = zip(
            snapshot.table.tensors, stage_of_tensors(snapshot.table, snapshot.coordinates).tolist(), strict=True
        )
        stages |= {info.name: stage for info, stage in saved if stage >= 0 and info.name in stages}
    return stages


def _groups(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The optimizer's groups. If nothing names them, one group of what has optimizer state, or of every parameter."""
    table = snapshot.table
    groups = [[name for name in group.names if name in shapes] for group in snapshot.training.groups]
    if any(groups):
        return groups
    floats = {info.name for info in table.tensors if info.dtype in TRAINING_FLOATS} - snapshot.training.buffers
    trained = [name for name in shapes if table.by_name[name].keys() != {WEIGHT}]
    return [trained or [name for name in shapes if name in floats]]
