"""The expert axis: tokens go to their experts and come back, in both passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import RankGroup, TrainingSetup


def collectives(run: TrainingSetup, part: RankGroup) -> Iterator[Collective]:
    grid, experts = run.plan.grid, run.plan.experts
    held = (one for one in part.held if one.name in experts)
    layers = {layer: (grid.dp // one.copies, experts[one.name].count) for one in held for layer in one.layers}
    if not layers:
        return
    *_, steps, _ = run.need("micro_batch", "seq_len", "accumulation", "top_k")  # so that one error names them all
    passes = 3 if run.workload.recompute else 2
    for (ranks, count), repeats in Counter(layers.values()).items():
        ring, size = Ring("ep", grid.tp, ranks), run.routed(count) * run.size
        yield Collective(ring, "all_to_all", "tokens", 1, size * run.model.hidden).times(2 * passes * steps * repeats)
        if run.style == "megatron":  # a token's probability goes to its expert with it, and does not come back
            yield Collective(ring, "all_to_all", "router's probabilities", 1, size, paper=0).times(
                passes * steps * repeats
            )
