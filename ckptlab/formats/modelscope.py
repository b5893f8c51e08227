"""ModelScope's work folder: DeepSpeed tags, trainer states beside them, and `output/`, which links to the newest."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import Format, IndexBuilder
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed import reader as deepspeed
from ckptlab.formats.deepspeed.framework_state import DeepSpeedState, DeepSpeedTag
from ckptlab.formats.output import copy_of
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.storage.containers.pickling import edited
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

CONFIGURATION, OUTPUT = "configuration.json", "output"
TRAINER_STATE = re.compile(r"(?P<tag>.+?)(?:_mp_rank_(?P<tensor>[0-9]+))?_trainer_state\.pth")
FLAT_MODEL_STATES = re.compile(r"(?!zero_pp|layer_|expert_).+_mp_rank_[0-9]+_model_states\.pt")


def _claims(folder: Folder) -> bool:
    if folder.matching(FLAT_MODEL_STATES) and folder.matching(TRAINER_STATE):
        return True
    return deepspeed.FORMAT.claims(folder) and (
        CONFIGURATION in folder.siblings or any(map(TRAINER_STATE.fullmatch, folder.siblings))
    )


def read(builder: IndexBuilder) -> CheckpointIndex:
    if flat := builder.folder.matching(FLAT_MODEL_STATES):
        raise UnsupportedError(
            f"{flat[0][1]} was saved by ModelScope's MegatronHook, with no folder for each step. Link one step's "
            f"files into a new folder as {names.model_states(0)} and so on, and open that."
        )
    output = builder.run.folders.get(OUTPUT)
    for file in output.walk() if output else ():
        builder.note(file, "other")
    metadata = _counters(builder)
    if file_of_settings := builder.run.files.get(CONFIGURATION) or (output and output.files.get(CONFIGURATION)):
        metadata["configuration"] = builder.load(file_of_settings, "metadata", parse=File.json)
    tp = first_whole([fields(metadata.get("configuration")).get("megatron")], ["tensor_model_parallel_size"], 1)
    return deepspeed.read(builder, "modelscope", metadata, tp, ModelScopeState)


class ModelScopeState(DeepSpeedState):
    def side_files(self, index: CheckpointIndex, plan: ShardingPlan, tag: DeepSpeedTag) -> Iterator[OutputFile]:
        """A trainer state for each tensor rank, and `output/` with the new degrees and links to the new weights."""
        yield from super().side_files(index, plan, tag)
        grid, states = plan.grid, _trainer_states(self.run, self.folder.name)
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


def _trainer_states(run: Folder, tag: str) -> list[File]:
    """By tensor rank."""
    return [file for match, file in run.matching(TRAINER_STATE) if match["tag"] == tag]


def _counters(builder: IndexBuilder) -> dict[str, Any]:
    """`epoch` counts from 0, so it is 9 in the tag epoch_10."""
    states = [builder.load(file, "metadata") for file in _trainer_states(builder.run, builder.folder.name)]
    meta = plain(fields(states[0]).get("meta", {})) if states else {}
    counters = {"epoch": meta.get("epoch"), "iteration": meta.get("iter"), "trainer_state": meta or None}
    return {key: value for key, value in counters.items() if value is not None}


FORMAT = Format("ModelScope's work folder", _claims, read, member=names.ANY, pointers=names.POINTERS, order=20)
