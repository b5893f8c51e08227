"""The data axis under DeepSpeed's ZeRO: its real collectives, not the paper's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ckptlab.analysis.traffic.collectives import Collective, Ring
from ckptlab.analysis.training import LocalTensor, RankGroup, TrainingSetup, padded
from ckptlab.sharding.zero import flat_length
from ckptlab.storage.dtypes import SHORT_NAMES, itemsize


def collectives(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    if run.stage < 3:
        yield from _up_to_stage2(run, part, ring)
        return
    (steps,), shards = run.need("accumulation"), run.shards(ring.size)
    yield from _gathers(run, part, ring.inner(shards), steps)
    yield from (call.times(steps) for call in _reductions(run, part.trained, ring.inner(shards)))
    partition = _padded(part.trained, shards) // shards * _sent_size(run)
    yield Collective(ring.outer(shards), "all_reduce", "gradients", 1, partition)  # between MiCS's groups


def _sent_size(run: TrainingSetup) -> int:
    """The bytes of an element of a gradient, as it is sent."""
    return itemsize(SHORT_NAMES.get(str(run.workload.config.get("communication_data_type")), run.workload.dtype))


def _padded(held: Sequence[LocalTensor], ranks: int) -> int:
    return sum(padded(one.numel, ranks) * one.repeats for one in held)


def _count(held: Sequence[LocalTensor]) -> int:
    return sum(one.repeats for one in held)


def _up_to_stage2(run: TrainingSetup, part: RankGroup, ring: Ring) -> Iterator[Collective]:
    """Yield the collectives up to stage 2. None is a reduce_scatter, whatever the setting of that name says."""
    zero, totals = run.workload.zero, Counter[int | None]()
    plan = run.plan
    groups = plan.local_groups(int(part.ranks[0]) % plan.grid.tp, part.stage) if plan.alignment > 1 else []
    last = {name for group in groups for name in list(group)[-1:]}  # no gap follows these
    for one in part.trained:
        totals[one.group] += padded(one.numel, 1 if one.name in last else plan.alignment) * one.repeats
    flat = sum(flat_length(total, ring.size) * ring.size for total in totals.values())
    exact, partitioned = sum(one.elements for one in part.trained), run.plan.partition != "none"
    elements = flat if run.bf16_optimizer else exact
    to_owner = zero["reduce_scatter"] and not zero["use_multi_rank_bucket_allreduce"]
    to_owner = to_owner and partitioned and not run.bf16_optimizer
    calls = max(-(-elements // zero["reduce_bucket_size"]), ring.size if to_owner else 1)
    paper = exact * run.size * (1 if partitioned else 2)
    call = Collective(
        ring, "reduce" if to_owner else "all_reduce", "gradients", calls, elements * _sent_size(run), paper
    )
    yield call.times(run.need("accumulation")[0] if run.stage == 2 else 1)
    if partitioned:
        yield Collective(ring, "all_gather", "weights", len(totals), flat * run.size, paper)


def _gathered(run: TrainingSetup, part: RankGroup, persistent: set[str]) -> dict[str, list[LocalTensor]]:
    """Return the parameters that each pass gathers, with the number of gathers as `repeats`.

    A parameter stays whole if its next use is within the reuse distance.
    """
    held, (positions, experts, earlier) = part.parameters, run.model.uses
    kinds = np.full(len(run.model.names), len(held))  # the last is of all that this rank lacks
    for kind, one in enumerate(held):
        kinds[one.positions] = kind
    used = kinds[positions]
    if run.plan.grid.ep > 1:  # a stand-in stands only for the experts of the first expert rank
        used[experts >= np.array([*(one.repeats // len(one.positions) for one in held), 0])[used]] = len(held)
    numels = np.array([*(one.numel for one in held), 0], np.int64)[used]
    passed = numels.cumsum()
    is_kept = (earlier >= 0) & (passed - numels - passed[earlier] < run.workload.zero["max_reuse_distance"])
    gathered = {}
    for phase, uses in zip(("forward", "backward"), np.where(is_kept, len(held), used).reshape(2, -1), strict=True):
        counts = zip(held, np.bincount(uses, minlength=len(held)).tolist(), strict=False)
        gathered[phase] = [one._replace(repeats=count) for one, count in counts if one.name not in persistent]
    return gathered


def _gathers(run: TrainingSetup, part: RankGroup, ring: Ring, steps: int) -> Iterator[Collective]:
    zero, persistent = run.workload.zero, run.persistent(part)
    everything = sum(one.elements for one in part.parameters)
    op = "all_reduce" if zero["use_all_reduce_for_fetch_params"] else "all_gather"
    for phase, held in _gathered(run, part, persistent).items():
        among = ring.inner(run.secondary_shards(ring.size) or ring.size) if phase == "backward" else ring
        size = 1 if zero["zero_quantized_weights"] else run.size
        frozen_size = 1 if zero["zero_quantized_nontrainable_weights"] else size
        payload = sum(
            padded(one.numel, among.size) * one.repeats * (frozen_size if one.group is None else size) for one in held
        )
        calls = min(_count(held), -(-sum(one.elements for one in held) // max(zero["prefetch_bucket_size"], 1)))
        yield Collective(among, op, f"weights, {phase}", calls, payload, everything * size).times(steps)
    whole = [one for one in part.parameters if one.name in persistent]
    yield Collective(ring, "all_gather", "weights, persistent", _count(whole), _padded(whole, ring.size) * run.size, 0)


def _reductions(run: TrainingSetup, trained: Sequence[LocalTensor], ring: Ring) -> Iterator[Collective]:
    zero, quantised = run.workload.zero, list[LocalTensor]()
    if zero["zero_quantized_gradients"]:
        local = max(run.need("gpus_per_node")[0] // ring.stride, 1)
        if ring.size > local and not ring.size % local:  # on one node DeepSpeed does not quantise
            quantised = [one for one in trained if len(one.shape) > 1 and not one.numel % (2 * ring.size)]
            size = sum(one.elements for one in quantised) // 2  # 4 bits each
            yield Collective(ring.inner(local), "all_to_all", "gradients, in the node", _count(quantised), size)
            yield Collective(
                ring.outer(local), "all_to_all", "gradients, across nodes", _count(quantised), size // local
            )
    taken = {one.name for one in quantised}
    rest = [one for one in trained if one.name not in taken]
    elements, paper = _padded(rest, ring.size), sum(one.elements for one in rest) * run.size
    calls = -(-elements // zero["reduce_bucket_size"])
    yield Collective(ring, "reduce_scatter", "gradients", calls, elements * _sent_size(run), paper)
