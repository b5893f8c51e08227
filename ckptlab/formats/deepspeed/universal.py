"""DeepSpeed's universal checkpoints: a folder of whole tensors for each parameter, beside the source's model states."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.core.regions import Shape
from ckptlab.core.table import MASTER, UNNAMED
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import group_settings, scalars_of
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.claims import MASTER_FILE, OPTIMIZER, PARAMETERS
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState
from ckptlab.formats.deepspeed.job import DeepSpeedJob, read_job, zero_section
from ckptlab.formats.deepspeed.reader import assemble, describe, require_no_placeholders
from ckptlab.formats.deepspeed.weights import Weights, read_modules
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.tensors import StoredTensor

OURS, VERSION = "ckptlab", 1  # what we add to the optimizer's file, which DeepSpeed ignores
States = dict[str, StoredTensor]


def read(builder: IndexBuilder) -> CheckpointIndex:
    for _, file in builder.folder.matching(names.MODEL_STATES):
        builder.note(file, "metadata", 0)  # stage 3 loads a copy of its own, under another name
    job = read_job(builder, complete=False)
    job.metadata |= builder.side_files()
    trained = {name: shape for part in job.parts for group in part.param_shapes for name, shape in group.items()}
    weights, optimizer = read_modules(builder, job, trained), _read_optimizer(builder, job)
    parameters = _read_parameters(builder, job, weights, trained)
    for name, states in parameters.items():  # `module` is of the source: cut, or with its vocabulary's padding
        if name in weights.shapes and weights.shapes[name] != [next(iter(states.values())).shape]:
            del weights.shards[name], weights.shapes[name]
    assembly = assemble(builder, job, weights, [[] for _ in job.parts])
    for name, states in parameters.items():
        for state, tensor in states.items():
            builder.place(name, state, tensor)
    for alias, owner in weights.ties.items():
        if owner in parameters:
            builder.table.tie(alias, owner)
    require_no_placeholders(builder, job, weights, {**weights.shapes, **parameters})
    facts = describe(assembly)
    if absent := sorted(facts["training"].buffers - weights.shapes.keys() - weights.ties.keys()):
        builder.assume(f"A pipeline's buffers are not copied to a universal checkpoint, so it lacks {some(absent)}.")
    facts["training"] = replace(facts["training"], groups=_groups(builder, job, weights, optimizer))
    is_pipeline = fields(optimizer.get(OURS)).get("pipeline", job.parts[0].engine.get("module") is None)
    source = DeepSpeedState(job, weights, builder.folder, builder.run, optimizer, is_pipeline=is_pipeline)
    index = builder.finish("deepspeed-universal", framework_state=source, **facts)
    holders = index.table.holders
    # One process wrote all of it. The degrees stay those of the source.
    return replace(
        index,
        table=replace(index.table, holders=replace(holders, rank=np.zeros_like(holders.rank))),
        files=[entry._replace(rank=None if entry.rank is None else 0) for entry in index.files],
    )


def _read_parameters(
    builder: IndexBuilder, job: DeepSpeedJob, weights: Weights, trained: Mapping[str, Shape]
) -> dict[str, States]:
    folders = dict(builder.folder.folders[PARAMETERS].folders)
    for name, folder in list(folders.items()):
        for file in folder.files.values():
            builder.note(file, "optimizer", 0)
        ours = weights.name(0, name)
        if trained and name not in trained and (ours in weights.shards or ours in weights.ties):
            del folders[name]  # a frozen weight or an alias, only widened from `module`
    usual = {MASTER_FILE} | {file for folder in folders.values() for file in folder.files if file.startswith("exp_avg")}
    for name in dict.fromkeys([*trained, *folders]):
        present = folders[name].files.keys() if name in folders else set()
        for file_name in sorted((usual if name in trained or len(present) > 1 else {MASTER_FILE}) - present):
            builder.missing(f"{PARAMETERS}/{name}/{file_name}")
    wanted = [
        (name, file)
        for name in dict.fromkeys([*trained, *folders])
        for file_name, file in (folders[name].files.items() if name in folders else ())
        if file_name.endswith(".pt") and file_name != "step.pt"
    ]
    parameters: dict[str, States] = {}
    for (name, file), saved in zip(wanted, builder.load_all([(f, 0) for _, f in wanted], "optimizer"), strict=True):
        tensor = fields(saved).get("param", saved)
        if not isinstance(tensor, StoredTensor):
            if saved is not None:
                builder.fault("foreign-file", f"{file} holds no tensor. Restore it from a copy.", file, name=name)
            continue
        if job.grid.tp == 1 and name in trained and tensor.shape == (math.prod(trained[name]),):
            tensor = tensor.part(0, trained[name])  # from stage 3 they are flat
        state = MASTER if file.name == MASTER_FILE else file.name.removesuffix(".pt")
        parameters.setdefault(weights.name(0, name), {})[state] = tensor
    return parameters


def _read_optimizer(builder: IndexBuilder, job: DeepSpeedJob) -> Mapping[str, Any]:
    file = builder.folder.folders[PARAMETERS].files.get(OPTIMIZER)
    if file is None:
        builder.missing(f"{PARAMETERS}/{OPTIMIZER}")
    saved = fields(builder.load(file, "optimizer", 0)) if file else {}
    ours = fields(saved.get(OURS))
    if ours.get("version", VERSION) != VERSION:
        raise UnsupportedError(f"{file} was written by a later ckptlab. Upgrade it.", file)
    for name, tensor in ours.get("unnamed", {}).items():
        builder.place(name, UNNAMED, tensor)
    shuffled = zero_section(job.config).get("round_robin_gradients") and job.grid.dp > 1 and not job.partitions_weights
    if shuffled and not ours:
        builder.assume(
            "Its source was saved with round_robin_gradients, which ds_to_universal scrambles without an error. "
            "The tensors are read as they are; convert the source again with ckptlab."
        )
    return saved


def _step(builder: IndexBuilder, saved: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """Return a group's step. A checkpoint from stage 3 has one for all, and others one for each parameter."""
    if file := name and builder.folder.find(f"{PARAMETERS}/{name}/step.pt"):
        return scalars_of({"step": builder.load(file, "optimizer", 0)})
    return scalars_of(fields(fields(fields(saved.get("optimizer_state_dict")).get("state")).get(0)))


def _groups(builder: IndexBuilder, job: DeepSpeedJob, weights: Weights, saved: Mapping[str, Any]) -> list[Group]:
    groups = saved.get("param_groups") or fields(saved.get("optimizer_state_dict")).get("param_groups") or []
    members: list[dict[str, None]] = [{} for _ in groups]
    for number, group in enumerate(groups):
        indices = group.get("params", ()) if job.partitions_weights else [number]  # stage 3 lists its sub groups
        for shapes in (part.param_shapes for part in job.parts):
            members[number] |= {n: None for i in indices if i < len(shapes) for n in shapes[i]}
    return [
        Group(
            tuple(weights.name(0, n) for n in own),
            group_settings(group),
            None,
            _step(builder, saved, next(iter(own), None)),
        )
        for own, group in zip(members, groups, strict=True)
    ]
