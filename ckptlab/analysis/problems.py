"""What stands in the way of a reshape, whatever format it would be written in."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import WEIGHT
from ckptlab.core.topology import Grid
from ckptlab.models.experts import is_stack_of_experts
from ckptlab.models.quantised import quantised_weights
from ckptlab.models.torchtitan import has_unnamed_state
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import blocks_of, model_cuts, whole_shapes
from ckptlab.sharding.quantised import parted

Repeats = Callable[[str], int]  # for how many tensors a name stands


def _once(name: str) -> int:
    return 1


def problems(index: CheckpointIndex, plan: ShardingPlan, repeats: Repeats = _once) -> Iterator[Finding]:
    """Yield a plan's problems. With `repeats`, an abridged model's errors count the tensors of the whole one."""
    yield from quantised_problems(index, plan, repeats)
    if plan.grid.tp != (index.topology.tp or 1):
        yield from _tensor_problems(index, plan, repeats)
    yield from _padding(index, plan)
    yield from _pipeline_problems(index, plan)
    yield from _expert_problems(index, plan)
    if plan.grid != Grid.of(index.topology) and index.table.states != [WEIGHT]:
        yield Finding(
            "info",
            "not-carried",
            "Random-number and dataloader state belong to the old ranks, and do not carry over: dropout and the order "
            "of samples will differ. To keep the global batch, scale the accumulation steps against dp.",
        )
    if has_unnamed_state(index.table):
        yield Finding(
            "warning",
            "unnamed-state",
            "Some optimizer state is tied to no parameter, so it is only spread evenly. "
            "The hint 'optimizer_groups' names it.",
        )
    elif plan.zero_stage and index.table.states == [WEIGHT]:
        yield Finding("info", "weights-only", "The source has no optimizer state, so these sizes are of weights alone.")
    for assumption in index.assumptions:
        yield Finding("info" if assumption.is_usual else "warning", "assumption", assumption.text)


def quantised_problems(index: CheckpointIndex, plan: ShardingPlan, repeats: Repeats = _once) -> Iterator[Finding]:
    """Yield an error if some tensor rank would get codes without their scales."""
    tp, shapes = plan.grid.tp, plan.shapes
    if tp > 1 and quantised_weights(index) and (found := list(parted(index, model_cuts(index, shapes), shapes, tp))):
        (weight, cause), count = found[0], plural(sum(repeats(one.codes) for one, _ in found), "quantised weight")
        message = f"tp={tp} cannot cut the scales of {count} with them, such as {weight.name}: {cause}."
        yield Finding(
            "error", "quantised-cut", f"{message} Choose another tp, or merge with dequantize=True first.", weight.codes
        )


def _divisors(number: int) -> str:
    return some([str(degree) for degree in range(1, min(number, 256) + 1) if not number % degree], 9)


def _tensor_problems(index: CheckpointIndex, plan: ShardingPlan, repeats: Repeats) -> Iterator[Finding]:
    tp, model = plan.grid.tp, index.model
    advice = f"Choose tp from {_divisors(model.kv_heads or 1)}."
    if model.heads and model.heads % tp:
        yield Finding("error", "heads", f"tp={tp} does not divide the {model.heads} attention heads. {advice}")
    elif model.kv_heads and model.kv_heads % tp:
        yield Finding("error", "kv-heads", f"tp={tp} does not divide the {model.kv_heads} key/value heads. {advice}")
    elif not model.heads and tp > 1:
        message = f"The number of heads is not saved, so tp={tp} may cut through one. Give the hint 'heads'."
        yield Finding("warning", "heads-unknown", message)
    unequal = any(len({shard.shape for shard in shards}) > 1 for shards in index.shards.values())
    if names := [name for name, cut in plan.cuts.items() if not cut.fits(plan.shapes[name], tp)]:
        first = f"{names[0]} has {plan.shapes[names[0]][plan.cuts[names[0]].axis or 0]} on that axis"
        message = f"tp={tp} does not divide {plural(sum(map(repeats, names)), 'tensor')} where they are cut: {first}."
        yield (
            Finding("warning", "uneven-cut", f"{message} The source's shards are unequal too.", names[0])
            if unequal
            else Finding("error", "uneven-cut", f"{message} Choose another tp.", names[0])
        )
    assumed = plan.cuts.keys() - index.cuts.keys() if tp > 1 and index.hints.split_axis is None else ()
    if names := [name for name, cut in plan.cuts.items() if cut.axis is not None and name in assumed]:
        message = f"The cut of {plural(len(names), 'tensor')} ({some(names, 2)}) is only the usual one for such names."
        yield Finding("warning", "assumed-cut", f"{message} The hint 'split_axis' overrides it.", names[0])
    if tp > 1 and (names := [name for name in plan.shapes if name not in plan.cuts]):
        message = f"Nothing says how to cut {plural(len(names), 'tensor')} ({some(names, 2)}); each rank gets a copy."
        yield Finding("warning", "unknown-cut", f"{message} The hint 'split_axis' overrides it.", names[0])


def _padding(index: CheckpointIndex, plan: ShardingPlan) -> Iterator[Finding]:
    before, size = whole_shapes(index), index.model.vocab_size
    if names := [name for name, shape in plan.shapes.items() if shape != before[name]]:
        rows = f"from {before[names[0]][0]:,} to {plan.shapes[names[0]][0]:,} rows"
        yield Finding("info", "vocabulary", f"The vocabulary of {size:,} is padded anew, {rows}.", names[0])


def _pipeline_problems(index: CheckpointIndex, plan: ShardingPlan) -> Iterator[Finding]:
    pp, blocks = plan.grid.pp, len(blocks_of(index, plan.shapes))
    if pp > max(blocks, 1) and pp != index.topology.pp:
        message = f"pp={pp} is more stages than the model's {plural(blocks, 'block')}."
        yield Finding("error", "stages", f"{message} Choose pp up to {max(blocks, 1)}.")
    elif plan.stages_given and (empty := set(range(pp)) - set(plan.stages.values())):
        yield Finding("error", "stages", f"Stage {min(empty)} would have no layer. Give other stage_bounds.")
    if pp > 1 and (plan.zero_stage or 0) > 1:
        message = f"DeepSpeed's pipeline does not run with ZeRO stage {plan.zero_stage}."
        yield Finding("error", "zero-with-pipeline", f"{message} Choose stage 0 or 1, or pp=1.")


def _expert_problems(index: CheckpointIndex, plan: ShardingPlan) -> Iterator[Finding]:
    ep, dp = plan.grid.ep, plan.grid.dp
    # FSDP deals out a stack's rows, which are experts, so a rank saves what it would under expert parallelism.
    stacks = {shape[0] for name, shape in plan.shapes.items() if is_stack_of_experts(name, shape)}
    apart = {expert.count for expert in plan.experts.values()}
    counts = sorted(apart | stacks if plan.partition == "rows" else apart, reverse=True)
    if ep > 1 and not counts and ep != index.topology.ep:
        yield Finding("error", "no-experts", f"ep={ep}, but the model has no experts. Leave ep out.")
    if counts and (ep > counts[0] or any(count % min(ep, count) for count in counts)):
        message = f"ep={ep} does not divide the {counts[0]} experts. Choose ep from {_divisors(counts[0])}."
        yield Finding("error", "experts", message)
    if dp % ep:
        message = f"ep={ep} does not divide dp={dp}, and expert ranks lie inside the data axis."
        yield Finding("error", "experts-and-data", f"{message} Choose dp from the multiples of {ep}, or another ep.")
