"""The tensor axis. Each matrix that is cut sums its output in the forward pass, or its input's gradient in backward."""

from __future__ import annotations

from collections.abc import Iterator

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import LocalTensor, RankGroup, TrainingSetup, padded
from ckptlab.core.shards import REPLICATED

LOSS_CALLS, LOSS_SIZE = 3, 4  # the largest logit, the target's and the sum, in fp32


def collectives(run: TrainingSetup, part: RankGroup) -> Iterator[Collective]:
    ring = Ring("tp", 1, run.plan.grid.tp)
    if ring.size > 1:
        tokens, steps = run.tokens_and_steps()
        for calls in (_blocks(run, part, ring, tokens), _ends(run, part, ring, tokens)):
            yield from (call.times(steps) for call in calls)
        yield from _replicated(run, part, ring)


def _axis(run: TrainingSetup, name: str) -> int | None:
    return run.plan.cuts.get(name, REPLICATED).axis


def _summed(run: TrainingSetup, ring: Ring, phase: str, calls: int, size: int) -> Iterator[Collective]:
    """With sequence parallelism the sum is scattered, and the other pass gathers."""
    what = {"forward": "activations", "backward": "activation gradients"}
    if not run.workload.sequence_parallel:
        yield Collective(ring, "all_reduce", what[phase], calls, size)
        return
    yield Collective(ring, "reduce_scatter", what[phase], calls, size)
    yield Collective(ring, "all_gather", what["backward" if phase == "forward" else "forward"], calls, size)
    if phase == "backward":  # only a slice of the input was kept, and the weight's gradient needs all of it
        yield Collective(ring, "all_gather", "activations, again", calls, size, paper=0)


def _blocks(run: TrainingSetup, part: RankGroup, ring: Ring, tokens: int) -> Iterator[Collective]:
    model, calls, widths = run.model, {"forward": 0, "backward": 0}, {"forward": 0.0, "backward": 0.0}
    for one in part.parameters:
        if len(one.shape) == 2 and one.name not in (model.embedding, model.head):
            if (axis := _axis(run, one.name)) is None:
                continue
            phase = "backward" if axis == model.convention.output_axis else "forward"
            calls[phase] += 1
            widths[phase] += one.shape[1 - axis] * _share_of_tokens(run, one)
    sizes = {phase: round(width * tokens * run.size) for phase, width in widths.items()}
    for phase in calls:
        yield from _summed(run, ring, phase, calls[phase], sizes[phase])
    if run.workload.recompute:
        again = (call for phase in calls for call in _summed(run, ring, phase, calls[phase], sizes[phase]))
        yield from (call._replace(what="activations, again") for call in again if call.what == "activations")


def _share_of_tokens(run: TrainingSetup, one: LocalTensor) -> float:
    expert = run.model.experts.get(one.name)
    return 1 if expert is None else run.need("top_k")[0] * (run.plan.grid.dp // one.copies) / expert.count


def _ends(run: TrainingSetup, part: RankGroup, ring: Ring, tokens: int) -> Iterator[Collective]:
    """The embedding, and the head, which is the embedding again if the model has no other."""
    model, size = run.model, tokens * run.model.hidden * run.size
    if model.embedding and part.stage == run.plan.stages[model.embedding]:
        if _axis(run, model.embedding) == 0:
            yield from _summed(run, ring, "forward", 1, size)
        elif _axis(run, model.embedding) == 1:
            yield Collective(ring, "all_gather", "activations", 1, size)
    if not model.head or part.stage != run.plan.grid.pp - 1 or (axis := _axis(run, model.head)) is None:
        return
    shape = run.plan.shapes[model.head]
    if shape[axis] == model.hidden != shape[1 - axis]:
        yield Collective(ring, "all_reduce", "logits", 1, tokens * shape[1 - axis] * run.size)
        return
    yield from _summed(run, ring, "backward", 1, size)
    if model.convention.cuts_loss:
        yield Collective(ring, "all_reduce", "loss", 1, tokens * LOSS_SIZE).times(LOSS_CALLS)
    else:
        yield Collective(ring, "all_gather", "logits", 1, tokens * padded(shape[axis], ring.size) * run.size)


def _replicated(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    """What keeps the copies of norms and biases equal, once in a step."""
    if not (run.workload.sequence_parallel or run.style == "paddle"):
        return
    vectors = [one.numel for one in part.trained if len(one.shape) == 1 and _axis(run, one.name) is None]
    if run.workload.sequence_parallel:
        yield Collective(ring, "all_reduce", "norms' gradients", 1, sum(vectors) * run.gradient_size, paper=0)
    if run.style == "paddle":
        yield Collective(ring, "broadcast", "norms and biases", len(vectors), sum(vectors) * run.size, paper=0)
