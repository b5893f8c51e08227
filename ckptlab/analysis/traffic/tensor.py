"""The tensor axis. Each matrix that is cut sums its output in the forward pass, or its input's gradient in backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import LocalTensor, RankGroup, TrainingSetup, padded
from ckptlab.core.shards import REPLICATED

AGAIN = "activations, again"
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
    """Yield the sum over tensor ranks. With sequence parallelism it is scattered, and the other pass gathers."""
    what = {"forward": "activations", "backward": "activation gradients"}
    if not run.workload.sequence_parallel:
        yield Collective(ring, "all_reduce", what[phase], calls, size)
        return
    yield Collective(ring, "reduce_scatter", what[phase], calls, size)
    yield Collective(ring, "all_gather", what["backward" if phase == "forward" else "forward"], calls, size)
    if phase == "backward":  # only a slice of the input was kept, and the weight's gradient needs all of it
        yield Collective(ring, "all_gather", AGAIN, calls, size, paper=0)


def _blocks(run: TrainingSetup, part: RankGroup, ring: Ring, tokens: int) -> Iterator[Collective]:
    model, calls, elements = run.model, Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
    for one in part.parameters:
        if len(one.shape) == 2 and one.name not in (model.embedding, model.head):
            if (axis := _axis(run, one.name)) is None:
                continue
            phase, is_expert = (
                "backward" if axis == model.convention.output_axis else "forward",
                one.name in model.experts,
            )
            # In Megatron a token's probability goes with it, as one more number.
            width = one.shape[1 - axis] + (is_expert and phase == "forward" and run.style == "megatron")
            calls[phase, is_expert] += one.repeats
            seen = _tokens_of_expert(run, one) if is_expert else tokens
            elements[phase, is_expert] += round(width * seen) * one.repeats
    for (phase, is_expert), count in calls.items():
        for call in _summed(run, ring, phase, count, elements[phase, is_expert] * run.size):
            if not (is_expert and call.what == AGAIN):  # an expert keeps the whole of its input
                yield call
            if run.workload.recompute and call.what == "activations":
                yield call._replace(what=AGAIN)


def _tokens_of_expert(run: TrainingSetup, one: LocalTensor) -> float:
    """Return the tokens that one expert gets in a micro-batch, from all the ranks that send to it."""
    grid, count = run.plan.grid, run.model.experts[one.name].count
    return run.routed(count) / count * (grid.dp // one.copies) * (grid.tp if run.workload.sequence_parallel else 1)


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
    uncut = [one for one in part.trained if _axis(run, one.name) is None]
    vectors = [one for one in uncut if len(one.shape) == 1]
    if run.workload.sequence_parallel:  # a block's router, too, sees only a slice of the sequence
        sliced = sum(one.elements for one in uncut if len(one.shape) == 1 or one.layers[0] in run.model.blocks)
        yield Collective(ring, "all_reduce", "norms' gradients", 1, sliced * run.gradient_size, paper=0)
    if run.style == "paddle":
        calls, elements = sum(one.repeats for one in vectors), sum(one.elements for one in vectors)
        yield Collective(ring, "broadcast", "norms and biases", calls, elements * run.size, paper=0)
