"""Reading one DeepSpeed tag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, ModelFacts, Training
from ckptlab.core.regions import Shape
from ckptlab.core.topology import Topology
from ckptlab.formats.common.cuts import Cutter
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.settings import model_facts
from ckptlab.formats.common.side_files import read_side_files
from ckptlab.formats.deepspeed import early, names, neox, pipeline
from ckptlab.formats.deepspeed.assembly import Assembly
from ckptlab.formats.deepspeed.experts import read_experts
from ckptlab.formats.deepspeed.foreign_files import note_foreign_files, note_swapped
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank, read_job, read_optimizers
from ckptlab.formats.deepspeed.partitions import (
    FLAT_MASTERS,
    FlatGroup,
    flat_groups,
    flat_names,
    uses_bf16_optimizer,
    zero_stage,
)
from ckptlab.formats.deepspeed.recorded_cuts import recorded_cuts
from ckptlab.formats.deepspeed.weights import Weights, module_of, read_modules
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.tensors import StoredTensor


def read(
    builder: IndexBuilder,
    format: str = "deepspeed",
    metadata: Mapping[str, Any] | None = None,
    tp: int | None = None,
    kind: type[DeepSpeedState] = DeepSpeedState,
) -> CheckpointIndex:
    """Read a step. A trainer that builds on DeepSpeed gives its name, metadata and state class, and tp if saved."""
    job = read_job(builder, least_tp=tp or 1)
    read_optimizers(builder, job)
    note_foreign_files(builder, job)
    job.metadata |= read_side_files(builder) | dict(metadata or {})
    job.metadata |= neox.read_settings(builder)
    doubtful = early.name_buffers(job)
    experts = read_experts(builder, job)
    if all(part.engine.get("module") is None for part in job.parts):
        weights = _read_pipeline(builder, job)
    else:
        weights = read_modules(builder, job, [name for group in flat_names(job.parts[0]) for name in group], experts)
    early.drop_unproved(builder, job, doubtful, weights)
    builder.summed = neox.summed_biases(builder, job.metadata.get(neox.SETTINGS, {}), weights.shards, job.grid.tp)
    groups = [list(flat_groups(builder, job, part, _flat_shapes(part, weights))) for part in job.parts]
    assembly = assemble(builder, job, weights, groups)
    for part, flat in zip(job.parts, groups, strict=True):
        note_swapped(builder, job, part, flat)
        for group in flat:
            assembly.place_flat_group(part, group)
        if not part.optimizers and FLAT_MASTERS not in fields(part.engine.get("optimizer")):
            assembly.place_plain_optimizers(part)
    _account_for_absent(builder, job, weights)
    first = job.parts[0]
    optimizer = fields(
        next(filter(None, first.optimizers), None) or first.engine.get("optimizer") or first.expert_optimizers.get(0)
    )
    source = kind(job, weights, builder.folder, builder.run, optimizer, assembly.stage_groups, bool(weights.layers))
    return builder.finish(format, coordinates=job.grid.coordinates(), framework_state=source, **describe(assembly))


def _facts_of(builder: IndexBuilder, job: DeepSpeedJob) -> ModelFacts:
    sources = ("universal_checkpoint_info", "checkpoint_info", "args", "config", neox.SETTINGS)
    facts = model_facts(builder.hints, *map(job.metadata.get, sources))
    return neox.with_qkv_layout(builder, job.metadata.get(neox.SETTINGS, {}), facts, job.grid.tp)


def assemble(
    builder: IndexBuilder, job: DeepSpeedJob, weights: Weights, groups: Sequence[Sequence[FlatGroup]]
) -> Assembly:
    """Decide the cuts, and place all that lies outside the optimizer's files."""
    for part, flat in zip(job.parts, groups, strict=True):
        unsaved = [*(group.shapes for group in flat), part.frozen_shapes if job.partitions_weights else {}]
        for saved_name, shape in (item for shapes in unsaved for item in shapes.items()):
            if (name := weights.name(part.stage, saved_name)) not in weights.shards:
                weights.shapes.setdefault(name, [shape] * job.grid.tp)[part.tp_rank] = shape
                weights.stages.setdefault(name, part.stage)
    for alias, owner in weights.ties.items():
        # DeepSpeed finds ties by address, which empty tensors share; and an owner may be frozen and left out.
        shapes = weights.shapes.get(owner)
        if shapes and all(shapes[0]) and weights.shapes.get(alias, shapes) == shapes:
            builder.table.tie(alias, owner)
    info = fields(job.metadata.get("universal_checkpoint_info"))
    recorded = recorded_cuts(info, weights.shapes, weights.ties)
    shards = Cutter(builder, weights.shapes, weights.shards, _facts_of(builder, job), recorded).shards()
    assembly = Assembly(builder, job, weights, shards)
    assembly.place_weights()
    for part in job.parts if job.partitions_weights else ():
        assembly.place_stage3_engines(part)
    return assembly


def describe(assembly: Assembly) -> dict[str, Any]:
    """The facts of the run, as `IndexBuilder.finish` takes them."""
    builder, job, weights = assembly.builder, assembly.job, assembly.weights
    dp = job.grid.dp if "dp_world_size" in job.metadata or builder.hints.dp else None
    return {
        "topology": Topology(job.grid.tp, job.grid.pp, dp, job.grid.ep, zero_stage(job)),
        "step": first_whole([job.metadata], ["global_steps", "iteration"]),
        "metadata": job.metadata,
        "model": _facts_of(builder, job),
        "training": Training(
            framework="deepspeed",
            version=job.metadata.get("ds_version"),
            config=job.config,
            dtype=_training_dtype(builder, job, weights),
            groups=assembly.groups,
            buffers=assembly.buffers,
            pipeline_shared=frozenset(assembly.shared),
            always_partitioned=uses_bf16_optimizer(job),
        ),
    }


def _read_pipeline(builder: IndexBuilder, job: DeepSpeedJob) -> Weights:
    layers, objects = pipeline.load_layers(builder, job)
    weights = pipeline.layer_weights(layers)
    weights.layers = objects
    firsts = [next((part for part in parts if part.engine), parts[0]) for parts in job.stages()]
    held = [[*(n for group in flat_names(part) for n in group), *part.buffer_names] for part in firsts]

    def master_of(stage: int, name: str) -> StoredTensor | None:
        groups = (
            flat_groups(builder, job, firsts[stage], firsts[stage].param_shapes) if firsts[stage].param_shapes else ()
        )
        return next((group.first_fragment(name) for group in groups if name in group.shapes), None)

    pipeline.match_tied_modules(builder, layers, weights, held, master_of)
    pipeline.assign_stages(builder, job, layers, weights, held)
    return weights


def _flat_shapes(part: ModelParallelRank, weights: Weights) -> list[dict[str, Shape]]:
    if part.param_shapes:
        return part.param_shapes
    return [
        {name: weights.shapes[weights.name(part.stage, name)][part.tp_rank] for name in group}
        for group in flat_names(part)
    ]


def _training_dtype(builder: IndexBuilder, job: DeepSpeedJob, weights: Weights) -> str | None:
    for section, dtype in (("bf16", "bfloat16"), ("bfloat16", "bfloat16"), ("fp16", "float16")):
        if fields(job.config.get(section)).get("enabled") is True:
            return dtype
    tensors = [shards[0] for shards in weights.shards.values()] + [*module_of(builder, job.parts[0].engine).values()]
    dtypes = Counter(tensor.dtype for tensor in tensors if tensor and tensor.dtype.startswith(("float", "bfloat")))
    return dtypes.most_common(1)[0][0] if dtypes else None


def _account_for_absent(builder: IndexBuilder, job: DeepSpeedJob, weights: Weights) -> None:
    """Say what the model has and the files lack."""
    first = job.parts[0]
    if not first.optimizers and first.param_shapes:
        if job.partitions_weights:
            builder.missing("*" + names.optimizer_states("", 0, 0), 0)
        else:
            builder.assume("The folder has no optimizer files, so it is read as weights alone, without fp32 masters.")
    require_no_placeholders(builder, job, weights, weights.shapes)


def require_no_placeholders(
    builder: IndexBuilder, job: DeepSpeedJob, weights: Weights, known: Mapping[str, Any]
) -> None:
    """Fault the parameters that stage 3 saved nowhere, as they were neither trained nor frozen."""
    listed = (weights.name(0, name) for name in module_of(builder, job.parts[0].engine))
    tied = {*weights.ties, *(builder.hints.ties or ())}
    lost = [name for name in listed if name not in known and name not in tied]
    if lost and not builder.faults:
        message = (
            f"{builder} has only ZeRO-3's placeholders for {some(lost)}: they were in no optimizer group and not "
            "frozen. If they are other names of a weight, give the hint 'ties'."
        )
        builder.fault("placeholders", message, name=lost[0])
