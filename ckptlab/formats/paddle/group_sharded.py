"""save_group_sharded_model, called with a folder per rank: each has all the weights and its part of the optimizer."""

from __future__ import annotations

from ckptlab.basics.progress import slow_loop
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import Role
from ckptlab.core.topology import Grid, Topology
from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors
from ckptlab.formats.paddle import run
from ckptlab.formats.paddle.claims import OPTIMIZER, WEIGHTS, rank_folders
from ckptlab.formats.paddle.optimizer import PaddleOptimizer, RankState, sharding_config
from ckptlab.formats.paddle.weights import (
    LocalWeight,
    buffers_in,
    entire,
    load_weights,
    look_equal,
    place_weights,
    ties_in,
)
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

PROBED_WEIGHTS = 8


def read(builder: IndexBuilder) -> CheckpointIndex:
    folders, metadata = rank_folders(builder.folder), run.side_files(builder)
    degree = run.sharding_degree(builder, max(folders) + 1)
    has_optimizer = any(OPTIMIZER in folder.files for folder in folders.values())
    first: Tensors = {}
    held, saved = list[LocalWeight](), list[RankState]()
    for rank in slow_loop(range(degree), "Reading headers"):
        file = _find(builder, folders, rank, WEIGHTS)
        if file and (weights := load_weights(builder, file, rank)):
            if first:
                _place_copies(builder, file, weights, first, rank)
            else:
                first = weights
                held = place_weights(builder, entire(weights), ties_in(weights), rank)
        file = _find(builder, folders, rank, OPTIMIZER) if has_optimizer else None
        saved.append(RankState(rank, file and builder.load(file, "optimizer", rank, paddle_save.load), f"rank{rank}"))
    if not first:
        raise DamagedError(f"{builder} has no weights in any rank's {WEIGHTS}. Use an earlier save.")
    optimizer = PaddleOptimizer(builder, held, saved, metadata)
    optimizer.place()
    stage = (3 if optimizer.stage == 3 else 2) if has_optimizer else None  # the function refuses stage 1
    config = sharding_config(degree, [optimizer])
    return builder.finish(
        "paddle-fleet",
        topology=Topology(dp=degree, zero_stage=stage),
        coordinates=Grid(dp=degree).coordinates(),
        step=run.step_of(metadata),
        metadata=metadata,
        model=run.model_of(builder, metadata),
        training=run.training_of(builder, first.values(), config=config, buffers=buffers_in(first)),
    )


def _find(builder: IndexBuilder, folders: dict[int, Folder], rank: int, name: str) -> File | None:
    folder = folders.get(rank)
    if folder is None or name not in folder.files:
        builder.missing(f"{folder.name if folder else f'rank_{rank}'}/{name}", rank)
        return None
    return folder.files[name]


def _place_copies(builder: IndexBuilder, file: File, weights: Tensors, first: Tensors, rank: int) -> None:
    buffers = buffers_in(first)
    largest = sorted(first.keys() - buffers, key=lambda name: (-first[name].numel, name))[:PROBED_WEIGHTS]
    if weights.keys() != first.keys() or not all(look_equal(weights[name], first[name]) for name in largest):
        message = (
            f"{file} holds other weights than the first rank's. It is of another save, or of a tensor- or "
            "pipeline-parallel job, which is not read from rank folders. Open each folder alone."
        )
        builder.fault("foreign-file", message, file, rank)
        return
    copies = [held._replace(role=Role.COPY if held.name in buffers else Role.REPLICA) for held in entire(weights)]
    place_weights(builder, copies, {}, rank)
