"""fleet's hybrid parallelism: a paddle.save file per rank, under the names that PaddleNLP's trainer gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.basics.progress import slow_loop
from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, ModelFacts
from ckptlab.core.shards import REPLICATED, Shard
from ckptlab.core.table import Role
from ckptlab.core.topology import MAX_RANKS, Grid, Topology
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.formats.common.cuts import Cutter
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors
from ckptlab.formats.paddle import run
from ckptlab.formats.paddle.claims import FLEET_FILE
from ckptlab.formats.paddle.optimizer import PaddleOptimizer, RankState, sharding_config
from ckptlab.formats.paddle.weights import LocalWeight, buffers_in, load_weights, look_equal, place_weights, ties_in
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.files import File

SAVED_DEGREES = {"tp": "tensor_parallel_degree", "pp": "pipeline_parallel_degree"}  # in config.json
SHARED = "shared_layers."
Stage = list[Tensors]  # each tensor rank's weights


def read(builder: IndexBuilder) -> CheckpointIndex:
    metadata = run.side_files(builder)
    grid, model = _grid(builder, metadata.get("config")), run.model_of(builder, metadata)
    stages = _load_stages(builder, grid)
    firsts: Tensors = {}
    for stage in reversed(stages.values()):
        firsts |= stage[0]
    builder.table.order(name for stage in stages.values() for name in stage[0])
    ties = {alias: owner for stage in stages.values() for alias, owner in ties_in(stage[0]).items()}
    shards = _shards(builder, stages, ties, model)
    _assume_degrees(builder, grid, metadata.get("config"))

    optimizers, shared = [], set[str]()
    has_optimizer = any(name.startswith("optimizer.") and name.endswith(".pdopt") for name in builder.folder.files)
    for pp_rank, tp_rank in slow_loop([(pp, tp) for pp in stages for tp in range(grid.tp)], "Reading optimizers"):
        roles = _roles(builder, stages[pp_rank][0], firsts, tp_rank)
        shared |= {name for name, tensor in stages[pp_rank][0].items() if tensor is not firsts[name]}
        weights = stages[pp_rank][tp_rank]
        held = [LocalWeight(name, tensor, shards[name][tp_rank], roles[name]) for name, tensor in weights.items()]
        held = place_weights(builder, held, ties, grid.rank(tp_rank, pp_rank))
        if has_optimizer:
            optimizers.append(
                PaddleOptimizer(builder, held, _load_optimizers(builder, grid, tp_rank, pp_rank), metadata)
            )
            optimizers[-1].place()

    found = {optimizer.stage for optimizer in optimizers} if grid.dp > 1 else set()
    zero_stage = found.pop() if len(found) == 1 else None
    facts = {"buffers": buffers_in(firsts), "pipeline_shared": frozenset(shared)}
    return builder.finish(
        "paddle-fleet",
        # Plain data-parallel replicas write nothing, so without sharding their number is unknown.
        topology=Topology(grid.tp, grid.pp, grid.dp if grid.dp > 1 else None, zero_stage=zero_stage),
        coordinates=grid.coordinates(),  # fleet's default order
        step=run.step_of(metadata),
        metadata=metadata,
        model=model,
        training=run.training_of(builder, firsts.values(), config=sharding_config(grid.dp, optimizers), **facts),
    )


def _grid(builder: IndexBuilder, config: Any) -> Grid:
    degrees = {"tp": 1, "pp": 1, "shard": 1}
    for match, file in builder.folder.matching(FLEET_FILE):
        for tag, number in re.findall("([a-z]+)([0-9]+)", match[1] or match[2]):
            if tag not in degrees or (match[1] and tag == "shard"):
                what = "weights that are shared out (save_sharded_model)" if tag == "shard" else f"ranks tagged {tag!r}"
                raise UnsupportedError(f"{file} is of {what}, which are not read. Save a distributed checkpoint.", file)
            saved = first_whole([config], [SAVED_DEGREES[tag]]) if tag in SAVED_DEGREES else None
            degrees[tag] = max(degrees[tag], int(number) + 1, saved or 0, 2)  # a degree of 1 has no tag
    if degrees["shard"] > 1:
        degrees["shard"] = run.sharding_degree(builder, degrees["shard"])
    grid = Grid(*degrees.values())
    if grid.world > MAX_RANKS:
        raise DamagedError(f"{builder} has files that imply {grid.world:,} ranks. Remove those of other saves.")
    return grid


def _assume_degrees(builder: IndexBuilder, grid: Grid, config: Any) -> None:
    """Without the files of the last tensor rank or stage, the model would just look smaller."""
    for tag, key in SAVED_DEGREES.items():
        if (degree := getattr(grid, tag)) > 1 and not first_whole([config], [key], 2):
            builder.assume(
                f"Nothing records {tag}, so the files of {tag}={degree} that are there are taken to be all. "
                f"{key!r} in a config.json beside them checks that."
            )


def _find(builder: IndexBuilder, template: str, grid: Grid, *place: int) -> File | None:
    """The file of the rank at (tp, pp) or (tp, pp, shard); a fault if it is missing."""
    axes = zip(("tp", "pp", "shard"), (grid.tp, grid.pp, grid.dp), place, strict=False)
    tags = "_".join(f"{tag}{number:02d}" for tag, degree, number in axes if degree > 1)
    name = template.format(f".{tags}" if tags else "")
    if name not in builder.folder.files:
        builder.missing(name, grid.rank(*place))
    return builder.folder.files.get(name)


def _load_stages(builder: IndexBuilder, grid: Grid) -> dict[int, Stage]:
    """The stages that are whole. Where one tensor rank is lost, the others' shards have no known place."""
    stages = {}
    for pp_rank in slow_loop(range(grid.pp), "Reading weights"):
        files = [_find(builder, "model_state{}.pdparams", grid, tp_rank, pp_rank) for tp_rank in range(grid.tp)]
        loaded = [file and load_weights(builder, file, grid.rank(at, pp_rank)) for at, file in enumerate(files)]
        stage = [weights for weights in loaded if isinstance(weights, dict)]
        if len(stage) < grid.tp:
            continue
        if odd := next(((at, names) for at, one in enumerate(stage) if (names := one.keys() ^ stage[0].keys())), None):
            message = f"{files[odd[0]]} and {files[0]} differ in {some(sorted(odd[1]))}. Are they of one save?"
            builder.fault("foreign-file", message, files[odd[0]], grid.rank(odd[0], pp_rank))
        else:
            stages[pp_rank] = stage
    return stages


def _load_optimizers(builder: IndexBuilder, grid: Grid, tp_rank: int, pp_rank: int) -> list[RankState]:
    saved = []
    for shard, rank in enumerate(grid.data_ranks(tp_rank, pp_rank)):
        file = _find(builder, "optimizer{}.pdopt", grid, tp_rank, pp_rank, shard)
        saved.append(RankState(rank, file and builder.load(file, "optimizer", rank, paddle_save.load), f"rank{rank}"))
    return saved


def _shards(
    builder: IndexBuilder, stages: Mapping[int, Stage], ties: Mapping[str, str], model: ModelFacts
) -> dict[str, list[Shard]]:
    values: dict[str, list[Any]] = {}
    for stage in stages.values():
        for name in (name for name in stage[0] if name not in ties):
            values.setdefault(name, [weights[name] for weights in stage])
    shapes = {name: [tensor.shape for tensor in tensors] for name, tensors in values.items()}
    shards = Cutter(builder, shapes, values, model).shards()
    builder.cuts |= {alias: builder.cuts[owner] for alias, owner in ties.items() if owner in builder.cuts}
    return shards | {alias: shards[owner] for alias, owner in ties.items()}


def _roles(builder: IndexBuilder, weights: Tensors, firsts: Tensors, tp_rank: int) -> dict[str, int]:
    """`weights` are a stage's on its first tensor rank, and `firsts` those of the first stage that has each name."""
    roles: dict[str, int] = {}
    for name, tensor in weights.items():
        if tensor is firsts[name]:
            repeated = tp_rank and builder.cuts.get(name, REPLICATED).axis is None
            roles[name] = Role.REPLICA if repeated else Role.PRIMARY
        elif look_equal(tensor, firsts[name]):
            roles[name] = Role.REPLICA
        elif name.startswith(SHARED):  # only the weight that the layer names is kept in step
            roles[name] = Role.COPY
        else:
            raise UnsupportedError(
                f"{tensor.record.file} and {firsts[name].record.file} hold different tensors as {name!r}. Stages "
                "that number their layers from 0 are not read: save the PipelineLayer's own state_dict()."
            )
    return roles
