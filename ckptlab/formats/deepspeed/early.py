"""ZeRO's files up to DeepSpeed 0.5, which name the parameters in the optimizer files or nowhere."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.core.table import MASTER
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import note_unnamed
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank
from ckptlab.formats.deepspeed.partitions import FLAT_MASTERS, STAGE3_MASTERS, FlatGroup, flat_groups, flat_names
from ckptlab.formats.deepspeed.weights import Weights
from ckptlab.storage.probes import rounds_to

EARLY = re.compile(r"0\.[0-5]\..*|None")  # the first releases saved no version


def name_buffers(job: DeepSpeedJob) -> list[ModelParallelRank]:
    """Move the names to where later releases keep them. Return the parts whose names are absent or need proof."""
    doubtful = []
    for part in job.parts:
        if not (part.engine and any(part.optimizers)) or "param_shapes" in part.engine or flat_names(part):
            continue
        own = (one for one in job.optimizer_files.values() if _is_of(part, one))
        listed = next(own, {}).get("param_shapes")
        if isinstance(listed, list):
            part.engine = {**part.engine, "param_shapes": listed}
        elif listed or EARLY.fullmatch(str(job.metadata.get("ds_version"))):
            part.engine = {**part.engine, "param_shapes": _by_buffer(job, part, listed or {})}
            doubtful.append(part)
    return doubtful


def _is_of(part: ModelParallelRank, saved: Mapping[str, Any]) -> bool:
    return any(state and state is saved.get("optimizer_state_dict") for state in part.optimizers)


def _by_buffer(job: DeepSpeedJob, part: ModelParallelRank, shapes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Deal one list of parameters out to the flat buffers, by their lengths. Return none if they do not fit."""
    masters = [one.get(STAGE3_MASTERS) or one.get(FLAT_MASTERS) or () for one in part.optimizers]
    if len(set(map(len, masters))) > 1:
        return []
    groups, left, unit = [], list(shapes.items())[::-1], job.grid.dp if job.partitions_weights else 1
    for partitions in zip(*masters, strict=True):
        group, room = dict[str, Any](), sum(partition.numel for partition in partitions)
        while left and (size := -(-math.prod(left[-1][1]) // unit) * unit) <= room:
            group |= dict([left.pop()])
            room -= size
        groups.append(group)
    return groups if all(groups) and not left else []


def drop_unproved(
    builder: IndexBuilder, job: DeepSpeedJob, doubtful: Sequence[ModelParallelRank], weights: Weights
) -> None:
    """List the optimizer's state as unnamed, unless every master rounds to its weight. The order varied by release."""
    if builder.faults or all(_is_proved(builder, job, part, weights) for part in doubtful):
        return
    if job.partitions_weights:
        version = job.metadata.get("ds_version", "0.4 or earlier")
        cause = f"{builder} was saved at stage 3 by DeepSpeed {version}, which does not say where each weight lies"
        raise UnsupportedError(f"{cause}. Load it in that release, and save the model whole.", builder)
    note_unnamed(builder, [shard.dtype for shards in weights.shards.values() for shard in shards if shard])
    for part in job.parts:
        for data_rank, saved in enumerate(part.optimizers):
            builder.place_unnamed(f"optimizer.rank{job.rank(part, data_rank)}", saved, job.rank(part, data_rank))
        part.engine, part.optimizers = {**part.engine, "param_shapes": None}, []


def _is_proved(builder: IndexBuilder, job: DeepSpeedJob, part: ModelParallelRank, weights: Weights) -> bool:
    def rounds(group: FlatGroup, name: str) -> bool:
        weight = weights.shards.get(weights.name(part.stage, name), [None] * job.grid.tp)[part.tp_rank]
        master = group.first_fragment(name)
        return not (master and weight) or rounds_to(master, weight)

    return bool(part.param_shapes) and all(
        group.misfit(MASTER) is None and all(rounds(group, name) for name in group.shapes)
        for group in flat_groups(builder, job, part, part.param_shapes)
    )
