"""What one process wrote with paddle.save: a state dict with its optimizer's file, or one dict around both."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, split_weights
from ckptlab.formats.paddle import run
from ckptlab.formats.paddle.claims import OPTIMIZER_SUFFIX, saved_pairs
from ckptlab.formats.paddle.names import is_optimizer_key
from ckptlab.formats.paddle.optimizer import PaddleOptimizer, RankState
from ckptlab.formats.paddle.weights import buffers_in, entire, place_weights, ties_in
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File

ONE_OF_SEVERAL = re.compile(r".+-[0-9]{5}-of-[0-9]{5}\.pdparams")


def read(builder: IndexBuilder) -> CheckpointIndex:
    pairs = (pair for pair in saved_pairs(builder.folder) if builder.file in (None, *pair))
    file, optimizer_file = next(pairs, (builder.file, None))
    assert file is not None
    if ONE_OF_SEVERAL.fullmatch(file.name):
        raise UnsupportedError(f"{file} is one part of a model that PaddleNLP saved in several. Save it as one file.")
    metadata = run.side_files(builder)
    weights, optimizers = _contents(builder, file, metadata)
    if optimizer_file:
        optimizers.append(RankState(0, builder.load(optimizer_file, "optimizer", 0, paddle_save.load)))
    if not (weights or optimizers or builder.faults):
        raise CkptlabError(f"{file} holds no tensors. Open the file or folder that has the weights.", file)
    if optimizer_file and file.name.endswith(".pdmodel"):
        builder.assume(
            f"{optimizer_file} is one rank's part of a group-sharded optimizer. For all of it, open a folder that has "
            "each rank's save in rank_0, rank_1 and so on.",
            optimizer_only=True,
        )
    held = place_weights(builder, entire(weights), ties_in(weights))
    for saved in optimizers:  # two optimizers of one parameter cannot both be its state
        optimizer = PaddleOptimizer(builder, held, [saved], metadata)
        optimizer.place()
        held = optimizer.stateless()
    return builder.finish(
        "paddle",
        step=run.step_of(metadata),
        metadata=metadata,
        model=run.model_of(builder, metadata),
        training=run.training_of(builder, weights.values(), buffers=buffers_in(weights)),
    )


def _contents(builder: IndexBuilder, file: File, metadata: dict[str, Any]) -> tuple[Tensors, list[RankState]]:
    """The weights and the optimizers in `file`. The rest goes to `metadata`."""
    if file.name.endswith(OPTIMIZER_SUFFIX):
        return {}, [RankState(0, builder.load(file, "optimizer", 0, paddle_save.load))]
    saved = builder.load(file, "weights", 0, paddle_save.load)
    optimizers = []
    if isinstance(saved, Mapping):
        mixed = {key: value for key, value in saved.items() if is_optimizer_key(key)}
        inner = {key: v for key, v in saved.items() if key not in mixed and any(map(is_optimizer_key, fields(v)))}
        optimizers = [RankState(0, value, str(key)) for key, value in inner.items()] + [RankState(0, mixed)] * bool(
            mixed
        )
        saved = {key: value for key, value in saved.items() if key not in mixed and key not in inner}
    weights, rest = split_weights(builder, file, saved)
    metadata |= plain(rest)
    if optimizers:
        builder.note(file, "weights and optimizer" if weights else "optimizer", 0)
    return weights, optimizers
