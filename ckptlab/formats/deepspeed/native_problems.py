"""Why a plan cannot be written as a native DeepSpeed tag. A wrong order would load without complaint."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import some
from ckptlab.core.table import UNNAMED, WEIGHT
from ckptlab.formats.deepspeed import fp32_modules, staging
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState
from ckptlab.formats.deepspeed.target import DeepSpeedTarget
from ckptlab.formats.deepspeed.unpartitioned import FUSED_MASTERS, SHAPED_MASTERS
from ckptlab.models.experts import experts_of
from ckptlab.models.precision import fp32_names, may_keep_fp32
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.unpickling import fields
from ckptlab.view.view import View

UNIVERSAL = "write format='universal', which loads by name"
MOST_IN_AN_EXPERT_GROUP = 178_956_971  # elements; DeepSpeed starts another group there


def _error(code: str, message: str) -> Finding:
    return Finding("error", code, message)


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    index, target = view.index, DeepSpeedTarget(view, plan)
    source = target.source
    if plan.zero_stage is None:
        yield _error("no-stage", "The source has no ZeRO stage. Give zero_stage.")
        return
    if UNNAMED in index.table.states or (target.has_optimizer and not any(g.names for g in index.training.groups)):
        message = "The optimizer's order is unknown, and DeepSpeed loads by position."
        yield _error("unknown-order", f"{message} Give the hint 'optimizer_groups', or {UNIVERSAL}.")
    if plan.grid.pp > 1 or (source and source.is_pipeline):
        if source and source.weights.layers:
            yield from _pipeline_problems(target, source)
        else:
            yield _error(
                "no-layer-files", f"A pipeline needs layer files, and the source has none. Instead, {UNIVERSAL}."
            )
    yield from _stage_problems(target)
    if target.has_optimizer and plan.partition != "none":
        yield from _buffer_problems(target)
    if source:
        yield from _expert_problems(target, source)
        has_map = "affine_map" in fields(index.metadata.get("universal_checkpoint_info"))
        if has_map and plan.grid.tp not in (1, source.job.grid.tp):
            yield _error("autotp", f"AutoTP chooses its own shards at tp={plan.grid.tp}. Keep tp, or {UNIVERSAL}.")
    elif plan.grid.ep > 1:
        yield _error("experts", "DeepSpeed's expert files are written only from its own. Use ep=1, or format='dcp'.")
    if not source and any(entry.label == "scaler.pt" for entry in index.files):
        message = (
            "The run's fp16 loss scale is not converted: the output has a fixed scale of 1, which DeepSpeed adopts."
        )
        yield Finding("warning", "loss-scale", f"{message} Resume in bf16, or set the scaler after loading.")


def _stage_problems(target: DeepSpeedTarget) -> Iterator[Finding]:
    plan, saved = target.plan, target.source.optimizer if target.source else {}
    lost = sorted(set(target.untrained) - set(target.frozen))
    if plan.zero_stage == 3 and not target.has_optimizer:
        yield _error("no-masters", "Stage 3 keeps weights only as masters, and the source has none. Use stage 0 to 2.")
    elif plan.zero_stage == 3 and lost:
        message = f"Stage 3 would not load {some(lost)}, which are in no group and not frozen. Use stage 1 or 2."
        yield _error("in-no-group", message)
    if not target.has_optimizer:
        yield Finding("warning", "weights-only", "There is no optimizer state: load with load_module_only=True.")
    elif not any(group.settings for group in target.index.training.groups):
        if plan.zero_stage in (1, 2):
            message = "The source lacks its groups' settings, so the output is elastic too: keep elastic_checkpoint on."
            yield Finding("warning", "elastic", message)
        else:
            yield _error("elastic", f"The source lacks its groups' settings. Use stage 1 or 2, or {UNIVERSAL}.")
    form_is_known = plan.weight_dtype[0] == "float32" or saved.keys() & {SHAPED_MASTERS, FUSED_MASTERS}
    if target.has_optimizer and plan.partition == "none" and not form_is_known:
        yield _error("stage-0", "At stage 0 the form of 16-bit state depends on the optimizer's class. Use stage 1.")


def _buffer_problems(target: DeepSpeedTarget) -> Iterator[Finding]:
    """Yield what leaves the members of the flat buffers, or their order, in doubt."""
    index, plan, source = target.index, target.plan, target.source
    for group in plan.groups:
        idle = [name for name in group if not target.moments(name)]
        if idle and (len(idle) < len(group) or index.table.by_name[idle[0]].keys() == {WEIGHT}):
            message = f"The optimizer has no state for {some(idle)}. ZeRO leaves frozen parameters out of its buffers"
            yield _error(
                "unknown-order", f"{message}, and nothing says whether these are. Use stage 0, or format='dcp'."
            )
    if source and not source.explains_sub_groups:
        message = (
            "The saved sub groups do not follow from the saved dtypes and sub_group_size, so new ones are unknown."
        )
        yield _error("unknown-order", f"{message} Instead, {UNIVERSAL}.")
    elif plan.zero_stage == 3 and target.known_fp32 is None:
        yield from _unknown_fp32_problems(target)
    elif plan.zero_stage != 3 and source and (fp32 := source.kept_in_fp32(index)):
        unknown = [group for group in plan.groups if not fp32_modules.restored_order(index, group, fp32)]
        if moved := [name for group in unknown for name in group if name in fp32]:
            message = f"Stage 3 moved the fp32 {some(moved)} to the end of their group, and did not save from where."
            yield _error("unknown-order", f"{message} Give the hint 'optimizer_groups', keep stage 3, or {UNIVERSAL}.")


def _unknown_fp32_problems(target: DeepSpeedTarget) -> Iterator[Finding]:
    """Refuse where the files show that some parameters will be in fp32, and warn where the model only looks so."""
    index, plan = target.index, target.plan
    named = fp32_names(plan.shapes)
    kept = {info.name for info in index.table.tensors if (info.state, info.dtype) == (WEIGHT, "float32")}
    model_type = fields(index.metadata.get("config")).get("model_type")
    cause = "Stage 3 gives the modules that a model keeps in fp32 buffers of their own"
    if named & plan.trained and named & kept:
        message = f"{cause}. This model has some, and the files do not show which. Use stage 1 or 2, or {UNIVERSAL}."
        yield _error("fp32-modules", message)
    elif model_type and may_keep_fp32(plan.shapes, model_type, plan.weight_dtype[0]):
        message = f"{cause}, and {model_type} may have some. The output is for none: resume with DeepSpeed's"
        yield Finding("warning", "fp32-modules", f"{message} data_types.keep_in_fp32_modules=[], or {UNIVERSAL}.")


def _pipeline_problems(target: DeepSpeedTarget, source: DeepSpeedState) -> Iterator[Finding]:
    index, plan = target.index, target.plan
    if (plan.zero_stage or 0) > 1:
        yield _error("zero-with-pipeline", "DeepSpeed's pipeline does not run past ZeRO stage 1. Use stage 0 or 1.")
    if not target.has_optimizer:
        return  # layer files are the same at any pp
    if source.predicts_stages(plan):
        possible, moved = staging.possible_stages(index, plan), plan.grid.pp != source.job.grid.pp
        firsts = [
            min((staging.number_of(n) for n, s in plan.stages.items() if s == stage), default=None)
            for stage in range(plan.grid.pp)
        ]
        if len(possible) > 1 or (moved and not possible) or None in firsts:
            message = f"The layers of each stage at pp={plan.grid.pp} depend on the trainer's partition method."
            yield _error("unknown-stages", f"{message} Give stage_bounds (PipelineModule.parts), or {UNIVERSAL}.")
        elif moved:
            message = f"Stages are taken to start at layers {firsts}, by the method that explains the saved ones."
            yield Finding("warning", "assumed-stages", f"{message} If the trainer logs others, give stage_bounds.")
    if plan.stage_groups is None and UNNAMED not in index.table.states:
        message = "No known rule gives the saved optimizer groups, so those of new stages are unknown."
        yield _error("unknown-order", f"{message} Give the hint 'optimizer_groups', or {UNIVERSAL}.")


def _expert_problems(target: DeepSpeedTarget, source: DeepSpeedState) -> Iterator[Finding]:
    plan, groups = target.plan, target.index.training.groups
    if not source.job.metadata.get("num_experts"):
        if plan.grid.ep > 1:
            yield _error("experts", "These experts are not in DeepSpeed's MoE layers, so they have no ep. Use ep=1.")
        return
    if plan.zero_stage == 3:
        yield _error("experts", "DeepSpeed's MoE layers do not run at stage 3. Use stage 0 to 2.")
    if plan.grid.ep > 1 and source.job.config.get("use_data_before_expert_parallelism"):
        yield _error("experts", "use_data_before_expert_parallelism is not written. Use ep=1, or format='dcp'.")
    sizes = [
        sum(held.values())
        for held, group in zip(plan.local_groups(0, 0), groups, strict=False)
        if group.settings.get("moe")
    ]
    was_split = any(a.settings == b.settings and a.settings.get("moe") for a, b in itertools.pairwise(groups))
    counts = {expert.count for expert in experts_of(plan.shapes).values()}
    degrees = {plan.grid.ep, source.job.grid.ep}
    if len(degrees) > 1 and len(counts) > 1 and min(counts) < max(degrees) and target.has_optimizer:
        message = "Layers with fewer experts than ep have optimizer groups of their own, in an order that is not saved."
        yield _error("unknown-order", f"{message} Keep ep, or use format='dcp'.")
    regrouped = (plan.grid.ep, plan.grid.tp) != (source.job.grid.ep, source.job.grid.tp)
    if regrouped and (was_split or max(sizes, default=0) > MOST_IN_AN_EXPERT_GROUP):
        message = "Expert groups this large are split by a size that is not saved, so their new order is unknown."
        yield _error("unknown-order", f"{message} Keep ep and tp, or use format='dcp'.")
