"""What each rank holds while it trains, replicas included."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ckptlab.analysis.frames import COORDINATES
from ckptlab.analysis.training import LocalTensor, RankGroup, TrainingSetup, layers_with
from ckptlab.core.table import MASTER

ADAM_BYTES, MASTER_BYTES, LOGIT_BYTES = 8, 4, 4  # per element
# The 16-bit numbers that a block keeps for each token and hidden unit, after Korthikanti et al. (2022), with
# attention scores recomputed: those that every tensor rank repeats, and those that they share.
REPEATED, SHARED = 5, 12
UNCOUNTED = "Communication buffers, gathered layers and the allocator's own overhead are not counted."


class RankMemory(NamedTuple):
    weight_bytes: int
    gradient_bytes: int
    master_bytes: int
    moment_bytes: int
    activation_bytes: int
    offloaded_bytes: int

    @property
    def on_gpu(self) -> int:
        return sum(self[:-1]) - self.offloaded_bytes


def memory(run: TrainingSetup) -> pd.DataFrame:
    grid, sizes = run.plan.grid, np.zeros((run.plan.grid.world, len(RankMemory._fields)), np.int64)
    for part in run.parts:
        sizes[part.ranks] = holding(run, part)
    frame = pd.DataFrame(np.column_stack([run.rank_numbers, grid.coordinates(), sizes]))
    frame.columns = pd.Index(["rank", *COORDINATES, *RankMemory._fields])
    frame.insert(len(frame.columns) - 1, "bytes", sizes[:, :-1].sum(1))
    frame = frame.drop(columns=[] if _has_tokens(run) else ["activation_bytes"]).sort_values("rank", ignore_index=True)
    frame.attrs["notes"] = [*run.workload.notes, *run.caveats(), *notes(run)]
    return frame


def notes(run: TrainingSetup) -> Iterator[str]:
    if not run.model.moment_sizes:
        yield "No optimizer state is tied to the parameters, so this assumes Adam in fp32."
    if not _has_tokens(run):
        yield "Activations are left out. Give micro_batch and seq_len for an estimate."
    yield UNCOUNTED


def _has_tokens(run: TrainingSetup) -> bool:
    return bool(run.workload.micro_batch and run.workload.seq_len)


def holding(run: TrainingSetup, part: RankGroup) -> RankMemory:
    shards = {copies: run.shards(copies) for copies in {one.copies for one in part.held}}

    def elements(one: LocalTensor, sharded: bool) -> int:
        return -(-one.numel // shards[one.copies]) * one.repeats if sharded else one.elements

    model, trained, stage = run.model, part.trained, run.stage
    owned = [(one, elements(one, run.plan.partition != "none")) for one in trained]
    partitions = sum(elements(one, stage == 3) * one.size for one in part.parameters)
    gradients = sum(elements(one, stage >= 2) for one in trained) * run.gradient_size
    masters = sum(count for one, count in owned if _has_master(run, one)) * MASTER_BYTES
    moments = sum(
        count * model.moment_sizes.get(one.name, 0 if model.moment_sizes else ADAM_BYTES) for one, count in owned
    )
    offloaded = _share_offloaded(run, "offload_optimizer", 1) * (masters + moments + gradients * (stage >= 2))
    offloaded += _share_offloaded(run, "offload_param", 3) * partitions
    weights = partitions + _further_weights(run, part)
    return RankMemory(weights, gradients, masters, moments, _activations(run, part), round(offloaded))


def _has_master(run: TrainingSetup, one: LocalTensor) -> bool:
    """Say whether training keeps an fp32 master of a weight.

    ZeRO keeps one even of fp32 weights. Elsewhere the files say, if they have the optimizer.
    """
    if run.style == "deepspeed" and run.plan.partition != "none":
        return True
    as_saved = run.model.moment_sizes and run.style in ("fsdp", "ddp", "paddle")
    return one.size < MASTER_BYTES and (not as_saved or MASTER in run.model.index.table.by_name[one.name])


def _further_weights(run: TrainingSetup, part: RankGroup) -> int:
    """Count the bytes of buffers, of ZeRO 3's whole persistent parameters, and of hpZ's second copy."""
    persistent = run.persistent(part)
    size = sum(one.elements * one.size for one in part.held if one.is_buffer or one.name in persistent)
    if shards := run.secondary_shards(run.plan.grid.dp):
        size += sum(-(-one.numel // shards) * one.repeats * one.size for one in part.parameters)
    return size


def _share_offloaded(run: TrainingSetup, section: str, first_stage: int) -> float:
    settings = run.workload.zero[section] or {}
    applies = run.style == "deepspeed" and run.stage >= first_stage and settings.get("device") in ("cpu", "nvme")
    return float(settings.get("ratio", 1)) if applies else 0


def _activations(run: TrainingSetup, part: RankGroup) -> int:
    work, grid, model = run.workload, run.plan.grid, run.model
    tokens = (work.micro_batch or 0) * (work.seq_len or 0)
    blocks = len(layers_with(part.held) & model.blocks)
    own = 1 / grid.tp if work.sequence_parallel else 1
    block = REPEATED * own + SHARED / grid.tp
    # Under one-forward-one-backward an early stage starts more micro-batches before the first comes back.
    chunks, later = work.interleave or 1, grid.pp - 1 - part.stage
    started = (2 * later + (chunks - 1) * grid.pp + 1) / chunks if chunks > 1 else later + 1
    in_flight = min(started, work.accumulation or started)
    kept = blocks * in_flight * own + block * bool(blocks) if work.recompute else blocks * in_flight * block
    logits = 0 if later or not model.head else run.plan.shards_of(model.head)[0].numel // max(model.hidden, 1)
    return round(tokens * (kept * model.hidden * run.size + logits * LOGIT_BYTES))
