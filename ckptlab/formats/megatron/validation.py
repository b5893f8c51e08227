"""What stands in the way of writing for Megatron, and what a resume must be told."""

from __future__ import annotations

from collections.abc import Iterator

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import some
from ckptlab.core.table import ADAM_MOMENTS, MASTER, REMAINDER, UNNAMED
from ckptlab.formats.megatron import launch, names, new_optimizer, stages
from ckptlab.formats.megatron.buckets import ALIGNMENT
from ckptlab.formats.megatron.framework_state import MegatronState
from ckptlab.formats.megatron.recipes import RUN_CONFIG
from ckptlab.formats.megatron.slots import GROUPED
from ckptlab.formats.megatron.target import OF_OLD_RANKS, MegatronTarget
from ckptlab.models.megatron_layers import INTERLEAVED
from ckptlab.storage.dtypes import TRAINING_FLOATS

ANY_SOURCE = "Give format='dcp' or 'universal'."
BY_NAME = "Give format='megatron-dist', which loads by name"
FLAT_STATES = {MASTER, *ADAM_MOMENTS}  # all that the distributed optimizer loads


def problems(target: MegatronTarget) -> Iterator[Finding]:
    for check in (_source, _model, _optimizer, _positions):  # each rests on those before it
        if errors := [Finding("error", code, message) for code, message in check(target)]:
            yield from errors
            return
    yield from _notes(target)


def _source(target: MegatronTarget) -> Iterator[tuple[str, str]]:
    index, stage = target.index, target.plan.zero_stage
    if not isinstance(index.framework_state, MegatronState):
        message = f"The source is {index.format}, so it lacks Megatron's names and args."
        yield "not-megatron", f"{message} Give format='megatron-dist', which imports it, or 'dcp' or 'universal'."
    elif not any(".linear_fc1." in name or ".linear_proj." in name for name in target.plan.shapes):
        first = next(iter(target.plan.shapes), "")
        yield "not-megatron", f"The source's names, such as {first!r}, are not Megatron-Core's. {ANY_SOURCE}"
    elif (stage or 0) > 1:
        yield "zero-stage", f"Megatron has no ZeRO stage {stage}. Choose 0, or 1 for its distributed optimizer."
    elif not index.framework_state.top.get("args") and target.is_torch_dist != bool(index.framework_state.slots):
        message = "The source has no args, which say how its tensors are named in the other format."
        yield "no-args", f"{message} Give format={index.format!r}."


def _model(target: MegatronTarget) -> Iterator[tuple[str, str]]:
    plan, held = target.plan, target.plan.shapes
    for kind, pattern in INTERLEAVED.items():
        if any(map(pattern.search, held)):
            yield "interleaved", f"The model has {kind}, whose cut is not known. Convert it with Megatron-LM."
    if not target.is_torch_dist and plan.grid.pp > 1 and len(stacks := names.layer_counts(held)) > 1:
        yield "stacks", f"The stages of several stacks of layers ({some(list(stacks), 3)}) are not known. {BY_NAME}."
    elif target.source.is_imported and 0 in (counts := stages.layers_per_stage(plan)):
        yield (
            "stages",
            f"Stage {counts.index(0)} would have no decoder layer. Choose a smaller pp or other stage_bounds.",
        )
    elif stages.stage_args(target.index, plan) is None:
        yield (
            "stages",
            f"The source's args cannot describe stages of {stages.layers_per_stage(plan)} layers. Give stage_bounds "
            "that make them equal, or that differ only in the first and the last.",
        )
    keeps_keys = target.is_torch_dist and target.source.slots
    if target.args.get("fp8") and any(GROUPED in name for name in held) and not keeps_keys:
        yield "fp8-experts", "The FP8 state of grouped experts is not split or joined. Convert it with Megatron-LM."


def _optimizer(target: MegatronTarget) -> Iterator[tuple[str, str]]:
    if UNNAMED in target.index.table.states:
        message = "Some optimizer state is tied to no parameter, so it cannot be laid out anew."
        yield "unnamed-state", f"{message} Give the hint 'optimizer_groups', or merge the weights alone."
        return
    if not target.trained:
        return
    if REMAINDER in target.index.table.states and not (target.is_torch_dist and target.distributed):
        message = "The masters are remainders, which only the precision-aware optimizer loads."
        yield "remainders", f"{message} Give format='megatron-dist' and zero_stage=1."
        return
    kinds = {frozenset(states) for states in target.trained.values()}
    unmastered = [
        name for name, states in target.trained.items() if MASTER not in states and target.dtype(name) != "float32"
    ]
    if len(kinds) > 1 or unmastered or not target.index.training.groups:
        yield "partial-state", f"The optimizer's state is not whole, or differs between parameters. {ANY_SOURCE}"
    elif target.distributed and kinds != {frozenset(FLAT_STATES)}:
        yield "not-adam", "The distributed optimizer loads only Adam's state. Choose zero_stage=0."
    elif not new_optimizer.groups_are_named(target) and _needs_members(target):
        message = "Nothing says which parameters are in which of the optimizer's groups."
        advice = "Give" if target.is_torch_dist else f"{BY_NAME}, or"
        yield "unknown-order", f"{message} {advice} the hint 'optimizer_groups'."


def _needs_members(target: MegatronTarget) -> bool:
    regrouped = (target.plan.grid.ep > 1) != ((target.index.topology.ep or 1) > 1)
    return regrouped or not (target.is_torch_dist or target.distributed)


def _positions(target: MegatronTarget) -> Iterator[tuple[str, str]]:
    """Yield what leaves the order in doubt. The legacy format loads by position, and accepts a wrong one."""
    if target.is_torch_dist or not target.trained:
        return
    hinted = {name for group in new_optimizer.hinted_groups(target) for name in group} >= target.trained.keys()
    if not new_optimizer.order_is_known(target) and (target.distributed or not hinted):
        unknown = some([name for name in target.trained if not names.has_known_place(name)], 2)
        hint = "zero_stage=0 and " * target.distributed + "the hint 'optimizer_groups'"
        yield "unknown-order", f"The place of {unknown} among the parameters is not known. {BY_NAME}, or {hint}."
    dtypes = sorted(set(map(target.dtype, target.trained)))
    if len(dtypes) > 1 or dtypes[0] not in TRAINING_FLOATS:
        yield "unknown-order", f"The order of the state of {' and '.join(dtypes)} weights is not known. {BY_NAME}."
    padded = any(shard.numel % ALIGNMENT for name in target.trained for shard in target.plan.shards[name])
    if target.distributed and padded and target.args.get("overlap_grad_reduce"):
        yield "unknown-order", f"With overlap_grad_reduce, the state's padding depends on the new buckets. {BY_NAME}."


def _notes(target: MegatronTarget) -> Iterator[Finding]:
    index, plan, source = target.index, target.plan, target.source
    if source.generators and not target.generators:
        message = "The random-number state does not fit the new ranks, and is left out. Resume with --no-load-rng."
        yield Finding("warning", "rng", message)
    left = [*source.other_keys, *(key for key in OF_OLD_RANKS if key in source.top)]
    left += [RUN_CONFIG for entry in index.files if entry.file.name == RUN_CONFIG and not source.recipe.run_config]
    if left:
        yield Finding("info", "left-out", f"What belongs to the old ranks is left out: {some(left, 3)}.")
    if not target.is_torch_dist and plan.grid.tp != index.topology.tp and not index.model.vocab_size:
        message = "The vocabulary's size is not saved, so it keeps its padding, which Megatron may not expect."
        yield Finding("warning", "vocabulary", f"{message} Give the hint 'vocab_size'.")
    if source.is_imported:
        yield from _import_notes(target)
        return
    changes = stages.stage_args(index, plan) or {}
    if flags := [f"--{key.replace('_', '-')} {value!r}" for key, value in changes.items() if value]:
        yield Finding("warning", "uneven-stages", f"The stages are uneven. Resume with {' '.join(flags)}.")
    if changes and target.args.get(stages.VIRTUAL):
        yield Finding("warning", "virtual-stages", "The new stages are not interleaved. Resume without virtual stages.")


def _import_notes(target: MegatronTarget) -> Iterator[Finding]:
    args, tokens = target.args, target.args["vocab_size"]
    if target.trained and (extra := target.plan.shapes[names.EMBEDDING][0] - tokens) > 0:
        message = f"The {extra:,} rows of padding take part in Megatron's softmax, so the loss starts a little higher."
        advice = f" Launch with --padded-vocab-size {tokens} to leave them out." * (not tokens % target.plan.grid.tp)
        yield Finding("warning", "padding", message + advice)
    if unsaid := " and ".join(f"{key}={args[key]!r}" for key in launch.ONLY_IN_CODE if key in args):
        message = f"Megatron-LM has no flag for the model's {unsaid}, and its defaults give other logits."
        yield Finding("warning", "no-flag", f"{message} Set that on the MLATransformerConfig in your script.")
    if args.get("use_rope_scaling") and (factor := args.get("rope_scaling_factor", 8)) != 8:
        message = (
            f"The model's rotary scaling factor is {factor:g}. Megatron-LM 0.16's pretrain_gpt.py ignores the flag"
        )
        yield Finding("warning", "rope-factor", f"{message} and uses 8. Use a later release, or pass it to GPTModel.")
