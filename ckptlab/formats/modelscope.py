"""ModelScope's work folder: DeepSpeed tags or flat files, their trainer states, and `output/`, with the newest."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.topology import MAX_RANKS, Grid
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed import reader as deepspeed
from ckptlab.formats.deepspeed.claims import CONFIGURATION, FLAT_MODEL_STATES, OUTPUT, TRAINER_STATE
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState, DeepSpeedTag
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank
from ckptlab.formats.deepspeed.weights import read_modules
from ckptlab.formats.output import copy_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.pickling import edited
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder, natural_key

STEP = re.compile(r"(epoch|iter)_[0-9]+")


def read(builder: IndexBuilder) -> CheckpointIndex:
    is_flat = bool(builder.folder.matching(FLAT_MODEL_STATES))
    run, tag = (builder.folder, _flat_tag(builder)) if is_flat else (builder.run, builder.folder.name)
    output = run.folders.get(OUTPUT)
    for file in output.walk() if output else ():
        builder.note(file, "other")
    states = {rank: builder.load(file, "metadata") for rank, file in _trainer_states(run, tag).items()}
    metadata = _counters(next(iter(states.values()), None))
    if file_of_settings := run.files.get(CONFIGURATION) or (output and output.files.get(CONFIGURATION)):
        metadata["configuration"] = builder.load(file_of_settings, "metadata", parse=File.json)
    tp = first_whole([fields(metadata.get("configuration")).get("megatron")], ["tensor_model_parallel_size"], 1)
    if is_flat:
        return _read_flat(builder, tag, states, metadata, tp)
    return deepspeed.read(builder, "modelscope", metadata, tp, ModelScopeState)


def _flat_tag(builder: IndexBuilder) -> str:
    """Choose among the steps that MegatronHook saved side by side: that of the file named, or else the newest."""
    found = [*builder.folder.matching(FLAT_MODEL_STATES), *builder.folder.matching(TRAINER_STATE)]
    tags = sorted({match["tag"] for match, _ in found}, key=lambda tag: (bool(STEP.fullmatch(tag)), natural_key(tag)))
    named = next((match["tag"] for match, file in found if file == builder.named), None)
    if named is None and len(tags) > 1:
        builder.assume(f"{builder} holds {len(tags)} steps; {tags[-1]} was opened. For another, open one of its files.")
    exported = builder.folder.folders[OUTPUT].walk() if OUTPUT in builder.folder.folders else ()
    for file in (*exported, *(file for match, file in found if match["tag"] != (named or tags[-1]))):
        builder.skip(file, "it is another step's, or a step's copy")
    return named or tags[-1]


def _read_flat(
    builder: IndexBuilder, tag: str, states: Mapping[int, Any], metadata: dict[str, Any], tp: int | None
) -> CheckpointIndex:
    """Read MegatronHook's step: for each tensor rank a bare state dict, and a trainer state with the optimizer."""
    ranks = [int(match["tensor"]) for match, _ in builder.folder.matching(FLAT_MODEL_STATES)]
    if (degree := tp or 1 + max([*ranks, *states])) > MAX_RANKS:
        raise DamagedError(f"{builder} has a file or a setting for {degree:,} tensor ranks. Correct it.", builder)
    parts = []
    for rank in range(max(degree, 1 + max(ranks))):
        if (file := builder.folder.files.get(name := f"{tag}_{names.model_states(rank)}")) is None:
            builder.missing(name, rank)
        optimizer = fields(states.get(rank)).get("optimizer")
        if optimizer:
            builder.note(_trainer_states(builder.folder, tag)[rank], "optimizer", rank)
        elif states and rank not in states:
            builder.missing(f"{tag}_mp_rank_{rank:02d}_trainer_state.pth", rank)
        engine = {"module": file and builder.load(file, "weights", rank), "optimizer": optimizer}
        parts.append(ModelParallelRank(rank, 0, engine))
    job = DeepSpeedJob(Grid(len(parts)), parts, metadata | builder.side_files(), partitions_weights=False)
    assembly = deepspeed.assemble(builder, job, read_modules(builder, job, ()), [[] for _ in parts])
    for part in parts:
        assembly.place_plain_optimizers(part)
    facts = deepspeed.describe(assembly)
    facts["training"] = replace(facts["training"], framework=None)
    return builder.finish("modelscope", coordinates=job.grid.coordinates(), **facts)


class ModelScopeState(DeepSpeedState):
    def side_files(self, index: CheckpointIndex, plan: ShardingPlan, tag: DeepSpeedTag) -> Iterator[OutputFile]:
        """Yield a trainer state for each tensor rank, and `output/` with the new degrees and weights."""
        yield from super().side_files(index, plan, tag)
        grid, states = plan.grid, list(_trainer_states(self.run, self.folder.name).values())
        for tp_rank in range(grid.tp if states else 0):
            suffix = f"_mp_rank_{tp_rank:02d}" * (grid.tp > 1)
            yield copy_of(f"{tag.name}{suffix}_trainer_state.pth", states[tp_rank % len(states)])
        if OUTPUT not in self.run.folders:
            return
        for name, file in self.run.folders[OUTPUT].files.items():
            if name != CONFIGURATION:
                yield copy_of(f"{OUTPUT}/{name}", file)
        if settings := index.metadata.get("configuration"):
            degrees = {"tensor_model_parallel_size": grid.tp, "world_size": grid.world}
            settings = edited(settings, degrees | {"megatron": edited(settings.get("megatron"), degrees)})
            yield OutputFile(f"{OUTPUT}/{CONFIGURATION}", [json.dumps(settings, indent=4).encode()])
        for weights in tag.weight_files:
            yield replace(weights, name=f"{OUTPUT}/model/{weights.name.rpartition('/')[2]}", same_as=weights.name)


def _trainer_states(run: Folder, tag: str) -> dict[int, File]:
    """Return the trainer states of a step, by tensor rank."""
    return {int(match["tensor"] or 0): file for match, file in run.matching(TRAINER_STATE) if match["tag"] == tag}


def _counters(state: Any) -> dict[str, Any]:
    """Return a trainer state's counters. `epoch` counts from 0, so it is 9 in the tag epoch_10."""
    meta = plain(fields(state).get("meta", {}))
    counters = {"epoch": meta.get("epoch"), "iteration": meta.get("iter"), "trainer_state": meta or None}
    return {key: value for key, value in counters.items() if value is not None}
