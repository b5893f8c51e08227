"""One torch.save or safetensors file: a bare state dict, or a training script's dict around one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.core.index import CheckpointIndex, Training
from ckptlab.errors import NoTensorsError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import is_optimizer, place_optimizer
from ckptlab.formats.common.settings import STEP_KEYS, model_facts
from ckptlab.formats.common.state_dicts import (
    note_placeholders,
    place_whole,
    split_weights,
    tie_dropped_names,
    unwrapped,
)
from ckptlab.storage.containers import safetensors
from ckptlab.storage.containers.plain import nested, plain
from ckptlab.storage.containers.unpickling import fields


def read(builder: IndexBuilder) -> CheckpointIndex:
    file = builder.file
    assert file is not None
    saved = builder.load(file, "weights", 0)
    if builder.faults:
        return builder.finish("torch")
    if isinstance(saved, safetensors.TensorDict):
        note_placeholders(builder, file, saved)
        place_whole(builder, unwrapped(saved))
        tie_dropped_names(builder, saved)
        return builder.finish("safetensors", metadata=dict(saved.metadata), model=model_facts(builder.hints))

    optimizers = {path: value for path, value in nested(saved) if len(path) <= 2 and is_optimizer(value)}
    taken = {path[0] for path in optimizers if path}
    rest: Mapping[Any, Any] = {key: value for key, value in fields(saved).items() if key not in taken}
    weights, rest = split_weights(builder, file, rest if taken else saved) if () not in optimizers else ({}, {})
    if not weights and not optimizers:
        raise NoTensorsError(f"{file} holds no tensors. Open the file or folder that has the weights.", file)
    note_placeholders(builder, file, weights)
    owners, groups = place_whole(builder, weights), []
    for path, optimizer in optimizers.items():
        builder.note(file, "weights and optimizer" if weights else "optimizer", 0)
        groups += place_optimizer(builder, ".".join(map(str, path)) or "optimizer", optimizer, owners, ordered=True)
        owners = {name: weight for name, weight in owners.items() if not any(name in g.names for g in groups)}
    metadata = plain(rest)
    return builder.finish(
        "torch",
        step=first_whole([metadata], STEP_KEYS),
        metadata=metadata,
        model=model_facts(builder.hints, metadata, *metadata.values()),
        training=Training(groups=groups),
    )
