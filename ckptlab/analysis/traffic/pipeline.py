"""The pipeline axis: activations forward, their gradients back, and tied weights between the two ends."""

from __future__ import annotations

from collections.abc import Iterator

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import RankGroup, TrainingSetup, padded


def bubble(run: TrainingSetup) -> float:
    """The share of a step in which a stage waits, under one-forward-one-backward."""
    waits = run.plan.grid.pp - 1
    return waits / (waits + run.need("accumulation")[0] * (run.workload.interleave or 1)) if waits else 0.0


def collectives(run: TrainingSetup, part: RankGroup) -> Iterator[Collective]:
    grid = run.plan.grid
    if grid.pp == 1:
        return
    (tokens, steps), chunks = run.tokens_and_steps(), run.workload.interleave or 1
    whole, onward = tokens * run.model.hidden * run.size, Ring("pp", grid.tp * grid.dp, grid.pp)
    rejoins = run.style == "deepspeed" and grid.tp > 1 and not run.workload.sequence_parallel
    size = padded(whole, grid.tp) // grid.tp if rejoins or run.workload.sequence_parallel else whole
    shape = 8 * (7 + grid.tp) if rejoins else 0  # a slice travels with its shape and bounds, as int64
    # Interleaved chunks wrap round from the last stage to the first.
    after, before = (steps * (chunks - (part.stage == end)) for end in (grid.pp - 1, 0))
    for ring, count, sent, received in (
        (onward, after, "activations", "activation gradients"),
        (onward._replace(direction=-1), before, "activation gradients", "activations"),
    ):
        yield Collective(ring, "send", sent, 1, size + shape, size).times(count)
        yield Collective(ring, "recv", received, 1, size + shape).times(count)
    if rejoins:  # whatever arrives, and a stage's own output for its backward pass
        gather = Collective(Ring("tp", 1, grid.tp), "all_gather", "activations, between stages", 1, whole)
        yield gather.times(before + after)
        yield gather._replace(paper=0).times(after)
    if part.stage in (0, grid.pp - 1):
        yield _tied(run, part, Ring("pp", onward.stride * (grid.pp - 1), 2))


def _tied(run: TrainingSetup, part: RankGroup, ends: Ring) -> Collective:
    """Return the all-reduce of tied gradients. Both ends may hold a position embedding, which only the first uses."""
    shared = [one for one in part.trained if one.name in run.plan.shared]
    tied = [
        one.numel for one in shared if not (rule := run.model.convention.rule(one.name)) or rule.style != "replicated"
    ]
    return Collective(ends, "all_reduce", "tied gradients", len(tied), sum(tied) * run.gradient_size)
