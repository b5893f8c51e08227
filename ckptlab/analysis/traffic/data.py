"""The data axis outside DeepSpeed: DDP, FSDP2 and HSDP, Megatron's distributed optimizer, and Paddle's sharding."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ckptlab.analysis.traffic import zero
from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import LocalTensor, RankGroup, TrainingSetup, layers_with, padded

DDP_BUCKET_BYTES = 25 * 2**20
MEGATRON_ALIGNMENT, MEGATRON_BUCKET_ALIGNMENT = 64, 128  # elements, of a parameter's start and a bucket's end
PADDLE_ALIGNMENT_BYTES = 256


def collectives(run: TrainingSetup, part: RankGroup) -> Iterator[Collective]:
    model = {"deepspeed": zero.collectives, "fsdp": _fsdp, "megatron": _megatron, "paddle": _paddle, "ddp": _ddp}
    for copies in sorted({one.copies for one in part.held} - {1}, reverse=True):
        share = part._replace(held=[one for one in part.held if one.copies == copies])
        for call in model[run.style](run, share, Ring.data(run.plan.grid, copies)):
            yield call if copies == run.plan.grid.dp else call._replace(what=f"experts' {call.what}")


def _bytes(held: Sequence[LocalTensor]) -> int:
    return sum(one.elements * one.size for one in held)


def _ddp(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    """Yield DDP's collectives. Micro-batches run under `no_sync`, so these come once in a step."""
    gradients, buffers = _bytes(part.trained), [one for one in part.held if one.is_buffer]
    yield Collective(ring, "all_reduce", "gradients", -(-gradients // DDP_BUCKET_BYTES), gradients)
    yield Collective(ring, "broadcast", "buffers", len({one.size for one in buffers}), _bytes(buffers), paper=0)


def _fsdp(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    """Yield FSDP's collectives.

    Each block is a unit, and the rest is the root, which stays whole from forward to backward.
    """
    (steps,), shards = run.need("accumulation"), run.shards(ring.size)

    def call(op: str, what: str, held: Sequence[LocalTensor], paper: Sequence[LocalTensor]) -> Collective:
        units = {layer if layer in run.model.blocks else None for layer in layers_with(held)}
        size = sum(
            padded((one.shape or (1,))[0], shards) * math.prod(one.shape[1:]) * one.repeats * one.size for one in held
        )
        return Collective(ring.inner(shards), op, what, len(units), size, _bytes(paper)).times(steps)

    weights = part.parameters
    yield call("all_gather", "weights, forward", weights, weights)
    yield call(
        "all_gather", "weights, backward", [one for one in weights if one.layers[0] in run.model.blocks], weights
    )
    yield (scattered := call("reduce_scatter", "gradients", part.trained, part.trained))
    yield Collective(ring.outer(shards), "all_reduce", "gradients", scattered.calls, scattered.payload_bytes // shards)


def _megatron(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    elements = sum(one.elements for one in part.trained)
    if not run.stage:
        yield Collective(ring, "all_reduce", "gradients", 1, elements * run.gradient_size)
        return
    buckets = Counter[bool]()  # an embedding that both ends of a pipeline hold has one of its own
    for one in part.trained:
        buckets[run.plan.grid.pp > 1 and one.name in run.plan.shared] += (
            padded(one.numel, MEGATRON_ALIGNMENT) * one.repeats
        )
    flat = sum(padded(size, math.lcm(ring.size, MEGATRON_BUCKET_ALIGNMENT)) for size in buckets.values())
    # Experts have an optimizer of their own, and each of the two then gathers all the weights.
    twice = not run.workload.config.get("overlap_param_gather") and any(
        run.plan.stages[name] == part.stage for name in run.plan.experts
    )
    yield Collective(ring, "reduce_scatter", "gradients", 1, flat * run.gradient_size, elements * run.size)
    yield Collective(ring, "all_gather", "weights", 1 + twice, (1 + twice) * flat * run.size, elements * run.size)


def _paddle(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    """Yield the collectives of Paddle's sharding. A parameter has one owner, unless `split_param` cuts a buffer."""
    trained, size = part.trained, _bytes(part.trained)
    if not run.stage:
        yield Collective(ring, "all_reduce", "gradients", 1, size)
    elif run.workload.config.get("split_param"):
        flat = sum(padded(one.numel * one.size, ring.size * PADDLE_ALIGNMENT_BYTES) * one.repeats for one in trained)
        yield Collective(ring, "reduce_scatter", "gradients", 1, flat, size)
        yield Collective(ring, "all_gather", "weights", 1, flat, size)
    else:
        steps = run.need("accumulation")[0] if run.stage == 2 else 1
        count = sum(one.repeats for one in trained)
        yield Collective(ring, "reduce", "gradients", count, size).times(steps)
        yield Collective(ring, "broadcast", "weights", count, size)
