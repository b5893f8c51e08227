"""One torch.save or safetensors file: a bare state dict, or a training script's dict around one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.errors import CkptlabError, HintError
from ckptlab.formats.positional import is_optimizer, place_optimizer
from ckptlab.formats.reading import Reading
from ckptlab.formats.settings import first_whole, model_facts
from ckptlab.formats.snapshot import Snapshot, Training
from ckptlab.formats.state_dicts import Tensors, place_whole, tensors_in, unwrapped
from ckptlab.storage import safetensors
from ckptlab.storage.files import File
from ckptlab.storage.plain import nested, plain
from ckptlab.storage.tensors import StoredTensor
from ckptlab.storage.unpickling import fields
from ckptlab.units import plural, some

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")


class NoTensorsError(CkptlabError):
    """A sound file that is no checkpoint."""


def read(reading: Reading) -> Snapshot:
    file = reading.file
    assert file is not None
    saved = reading.load(file, "weights", 0)
    if reading.faults:
        return reading.finish("torch")
    if isinstance(saved, safetensors.TensorDict):
        note_placeholders(reading, file, saved)
        place_whole(reading, unwrapped(saved))
        tie_dropped_names(reading, saved)
        return reading.finish("safetensors", metadata=dict(saved.metadata), model=model_facts(reading.hints))

    optimizers = {path: value for path, value in nested(saved) if len(path) <= 2 and is_optimizer(value)}
    taken = {path[0] for path in optimizers if path}
    rest: Mapping[Any, Any] = {key: value for key, value in fields(saved).items() if key not in taken}
    weights, rest = split_weights(reading, file, rest if taken else saved) if () not in optimizers else ({}, {})
    if not weights and not optimizers:
        raise NoTensorsError(f"{file} holds no tensors. Open the file or folder that has the weights.")
    note_placeholders(reading, file, weights)
    owners, groups = place_whole(reading, weights), []
    for path, optimizer in optimizers.items():
        reading.note(file, "weights and optimizer" if weights else "optimizer", 0)
        groups += place_optimizer(reading, ".".join(map(str, path)) or "optimizer", optimizer, owners, ordered=True)
        owners = {name: weight for name, weight in owners.items() if not any(name in g.names for g in groups)}
    metadata = plain(rest)
    return reading.finish(
        "torch",
        step=first_whole([metadata], STEP_KEYS),
        metadata=metadata,
        model=model_facts(reading.hints, metadata, *metadata.values()),
        training=Training(groups=groups),
    )


def note_placeholders(reading: Reading, entry: File, weights: Tensors) -> None:
    """A ZeRO-3 model that is saved without gathering has shape [0] for its parameters. One alone is no sign."""
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,) and name.endswith("weight")]
    if len(empty) > 1:
        reading.fault(
            "placeholders",
            f"{entry} has {plural(len(empty), 'empty weight')} ({some(empty, 2)}): ZeRO-3's placeholders were saved "
            "in place of the model. Open the DeepSpeed checkpoint of this step instead.",
            entry,
            name=empty[0],
        )


def tie_dropped_names(reading: Reading, saved: safetensors.TensorDict) -> None:
    """safetensors' `save_model` keeps one name of a tied weight, and records the others in the metadata."""
    for alias, owner in saved.metadata.items():
        if isinstance(owner, str) and owner in saved and alias not in saved and "." in alias:
            reading.table.tie(alias, owner)


def split_weights(reading: Reading, file: File, saved: Any) -> tuple[Tensors, Mapping[Any, Any]]:
    """The weights, and all the rest."""
    top = fields(saved)
    holders = [key for key, value in top.items() if _has_weights(value) and "rng" not in str(key).lower()]
    key = reading.hints.weights_key
    if key is None:
        key = next((k for k in WEIGHT_KEYS if k in holders and not isinstance(top[k], StoredTensor)), None)
        if key and (others := [repr(other) for other in holders if other != key]):
            reading.assume(
                f"The weights are taken from {key!r}; the tensors under {some(others)} are listed as unnamed. "
                "The hint 'weights_key' overrides it."
            )
    elif key not in holders:
        raise HintError(f"{file} has no tensors under {key!r}. Give one of {holders[:8]} as the hint 'weights_key'.")
    if key is None:
        weights = unwrapped(tensors_in(saved, file))
        is_module = "_parameters" in top
        return weights, {} if is_module else {k: v for k, v in top.items() if k not in holders and k not in weights}
    for other in holders:
        if other != key:
            reading.place_unnamed(str(other), top[other])
    return unwrapped(tensors_in(top[key], file)), {k: v for k, v in top.items() if k not in holders}


def _has_weights(value: Any) -> bool:
    return any(isinstance(leaf, StoredTensor) and leaf.shape for _, leaf in nested(value))
