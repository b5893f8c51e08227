"""Sorting a flattened state dict's keys into weights, optimizers and the rest, and loading what is not a tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptlab.basics.progress import slow_loop
from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.nesting import assume_weights, weight_names
from ckptlab.formats.common.state_dicts import EXTRA_STATE, unwrapper
from ckptlab.formats.dcp.metadata import Blob, Metadata, Path, TensorEntry
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.tensors import StoredTensor

GROUPS_MARK = re.compile(r"(|.*?\.)param_groups(\..+)?")
STATE_MARK = re.compile(r"(.*\.|)state\..+\.(exp_avg|momentum_buffer)")  # the last `state`: a trainer's may hold it
SMALL_BLOB_BYTES = 2048
MAX_BLOB_BYTES = 2**20  # of what is only shown, such as each rank's data loader


@dataclass
class SavedOptimizer:
    """By the keys after `state.` and `param_groups.`. `step` is among the tensors, or in old releases the values."""

    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    values: dict[str, Blob] = field(default_factory=dict)
    settings: dict[str, Blob | TensorEntry] = field(default_factory=dict)


@dataclass
class DcpContents:
    weights: dict[str, TensorEntry] = field(default_factory=dict)  # by the model's names
    keys: dict[str, str] = field(default_factory=dict)  # under which each weight is stored
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)  # by prefix, such as "optimizer."
    rest: dict[str, Blob | TensorEntry] = field(default_factory=dict)


def sort_keys(builder: IndexBuilder, metadata: Metadata) -> DcpContents:
    items: dict[str, Blob | TensorEntry] = {**metadata.tensors, **metadata.blobs}
    items = {key: items[key] for key in (*metadata.paths, *items) if key in items}  # the planner's is the saved order
    prefixes = dict.fromkeys(match[1] for key in items if (match := GROUPS_MARK.fullmatch(key)))
    ungrouped = (key for key in items if not any(key.startswith(f"{prefix}state.") for prefix in prefixes))
    prefixes |= dict.fromkeys(match[1] for key in ungrouped if (match := STATE_MARK.fullmatch(key)))
    contents = DcpContents(optimizers={prefix: SavedOptimizer() for prefix in prefixes})
    rest = {key: item for key, item in items.items() if not _to_optimizer(contents.optimizers, key, item)}
    tensors = {
        key: item for key, item in rest.items() if isinstance(item, TensorEntry) and not key.endswith(EXTRA_STATE)
    }
    names = _weight_names(builder, tensors, {key: metadata.paths.get(key, (key,)) for key in tensors})
    rename = unwrapper(list(names.values()), builder)
    contents.keys = {rename(name): key for key, name in names.items()}
    contents.weights = {name: tensors[key] for name, key in contents.keys.items()}
    contents.rest = {key: item for key, item in rest.items() if key not in names}
    return contents


def _to_optimizer(optimizers: Mapping[str, SavedOptimizer], key: str, item: Blob | TensorEntry) -> bool:
    for prefix, optimizer in optimizers.items():
        section, _, rest = key.removeprefix(prefix).partition(".")
        if not key.startswith(prefix) or section not in ("state", "param_groups"):
            continue
        if section == "param_groups":
            optimizer.settings[rest] = item
        elif isinstance(item, TensorEntry):
            optimizer.tensors[rest] = item
        else:
            optimizer.values[rest] = item
        return True
    return False


def _weight_names(
    builder: IndexBuilder, tensors: Mapping[str, TensorEntry], paths: Mapping[str, Path]
) -> dict[str, str]:
    """The keys that are weights, each with its name."""
    keys = {tuple(map(str, path)): key for key, path in paths.items()}
    floats = [path for path, key in keys.items() if tensors[key].shape and "float" in tensors[key].dtype]
    names = weight_names(builder, keys, floats)
    if builder.hints.weights_key is None and any(len(path) == 1 and "." in path[0] for path in names):
        names = {path: name for path, name in names.items() if len(path) == 1}  # as torchtitan, beside its other state
    assume_weights(builder, names, [path for path in floats if path not in names])
    return {keys[path]: name for path, name in names.items()}


def first_piece(entry: TensorEntry) -> StoredTensor | None:
    return next((chunk.tensor for chunk in entry.chunks if chunk.tensor), None)


def load_values(
    builder: IndexBuilder, items: Mapping[str, Blob | TensorEntry], limit: int | None = None
) -> dict[str, Any]:
    """Each item as plain data; a blob of over `limit` bytes as its size. A damaged one is a fault."""
    values: dict[str, Any] = {}
    seen: dict[bytes, Any] = {}  # torchtitan repeats every setting for every parameter
    for key, item in slow_loop(list(items.items()), "Reading saved settings"):
        try:
            if isinstance(item, TensorEntry):
                values[key] = f"<{item.dtype} tensor of shape {item.shape}>" if item.shape else plain(first_piece(item))
            elif limit is not None and item.length > limit:
                values[key] = f"<{item.length} bytes>"
            else:
                values[key] = _load_once(item, seen)
        except DamagedError as error:
            builder.fault("damaged-file", str(error), item.file if isinstance(item, Blob) else None, name=key)
    return values


def _load_once(blob: Blob, seen: dict[bytes, Any]) -> Any:
    if blob.length > SMALL_BLOB_BYTES:
        return plain(blob.load())
    with blob.file.open() as handle:
        data = handle.read(blob.start, blob.length)
    if data not in seen:
        seen[data] = plain(blob.load())
    return seen[data]


def nest(values: Mapping[str, Any], paths: Mapping[str, Path]) -> dict[str, Any]:
    """Flattened values as the dicts that they were saved in."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, last = map(str, paths.get(key, (key,)))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return tree
