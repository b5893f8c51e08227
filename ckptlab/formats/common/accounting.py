"""Finding the files and tensors that a reader passed over, so that none goes unnamed."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ckptlab.errors import unless_unreadable
from ckptlab.storage.containers import sniffing
from ckptlab.storage.containers.plain import nested
from ckptlab.storage.containers.safetensors import TensorDict
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor

FOREIGN = re.compile(
    r".*\.(gguf|h5|keras|msgpack|nemo|npy|npz|onnx|tflite|engine|pb|ocdbt|data-[0-9]+-of-[0-9]+)|_CHECKPOINT_METADATA"
)
SUFFIXES = (*sniffing.TENSOR_SUFFIXES, ".bin", ".distcp", ".pdopt")
TEXT = re.compile(r"latest\w*|.*\.(jsonl?|txt|md|py|sh|ya?ml|toml|log|csv|jinja|model)|.*tfevents.*")
TRAINER_STATE = re.compile(
    r"(.*[_.-])?(rng(_states?)?|random_states|scheduler|scaler|sampler|data|dataloader|(dl|extra|train|trainer)_state"
    r"(_dict)?|training_args)([_.-](rank|world|size|dprank)?[0-9]*)*\.(pt|pth|bin|pkl)"
)
OPTIMIZER = re.compile(r"(.*[_.-])?optim(izer)?([_.-].*)?")
ANOTHER_STEP = re.compile(r"(.*(step|iter|epoch|checkpoint|ckpt)\D{0,6})[0-9]+", re.IGNORECASE)
EXPORT = re.compile(r"(adapter_|pytorch_)?model(_fsdp)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)")
BOOKKEEPING = re.compile(r"(?<![a-z])(rng|random|mesh)(?![a-z])", re.IGNORECASE)


def may_hold_weights(file: File) -> bool:
    """Say whether a file holds tensors other than a trainer's own state. A telling name saves a read."""
    if TEXT.fullmatch(file.name) or TRAINER_STATE.fullmatch(file.name):
        return False
    with unless_unreadable():
        return file.name.endswith(SUFFIXES) or bool(FOREIGN.fullmatch(file.name) or sniffing.container_of(file))
    return False


def is_training_state(name: str) -> bool:
    """Say whether a file is named as what a trainer keeps beside a model."""
    return bool(TRAINER_STATE.fullmatch(name) or OPTIMIZER.fullmatch(name))


def files_below(folder: Folder) -> Iterator[File]:
    """Yield the files of two levels of subfolders, apart from those of other steps."""
    for name, child in folder.folders.items():
        if not (name.startswith(".") or ANOTHER_STEP.fullmatch(name)):
            with unless_unreadable():
                yield from child.walk(1)


def named_tensors(saved: Any) -> Iterable[tuple[str, StoredTensor]]:
    """Return the tensors in `saved`, each with a name."""
    if isinstance(saved, TensorDict):
        return saved.items()
    found = ((path, one) for path, one in nested(saved, scalars=False) if isinstance(one, StoredTensor))
    return [(".".join(map(str, path)) or "tensor", tensor) for path, tensor in found]


def unused_names(tensors: Iterable[tuple[str, StoredTensor]], used: Container[Record]) -> list[str]:
    """Return a name for each record that is not used. Scalars, random states and device meshes do not count."""
    unused = ((name, one) for name, one in tensors if one.record not in used and one.numel > 1)
    names = {one.record: name for name, one in unused if "float" in one.dtype or not BOOKKEEPING.search(name)}
    return list(names.values())
