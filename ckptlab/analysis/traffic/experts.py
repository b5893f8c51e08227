"""The expert axis: tokens go to their experts and come back, in both passes."""

from __future__ import annotations

from collections.abc import Iterator

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import RankGroup, TrainingSetup


def collectives(run: TrainingSetup, part: RankGroup) -> Iterator[Collective]:
    grid = run.plan.grid
    layers = {one.layer: grid.dp // one.copies for one in part.held if one.name in run.plan.experts}
    if not layers:
        return
    micro_batch, seq_len, steps, top_k = run.need("micro_batch", "seq_len", "accumulation", "top_k")
    size = micro_batch * seq_len * top_k * run.model.hidden * run.size
    size //= grid.tp if run.workload.sequence_parallel else 1
    passes = 3 if run.workload.recompute else 2
    for ranks in layers.values():
        yield Collective(Ring("ep", grid.tp, ranks), "all_to_all", "tokens", 1, size).times(2 * passes * steps)
