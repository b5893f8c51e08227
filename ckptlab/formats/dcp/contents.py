"""Sorting a flattened state dict's keys into weights, optimizers and the rest, and loading what is not a tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptlab.basics.progress import slow_loop
from ckptlab.errors import DamagedError, HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import EXTRA_STATE, WEIGHT_KEYS, assume_weights_key, unwrapper
from ckptlab.formats.dcp.metadata import Blob, Metadata, Path, TensorEntry
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.tensors import StoredTensor

OPTIMIZER_MARK = re.compile(r"(|.*?\.)(param_groups(\..+)?|state\..+\.(exp_avg|momentum_buffer))")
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
    prefixes = dict.fromkeys(match[1] for key in items if (match := OPTIMIZER_MARK.fullmatch(key)))
    contents = DcpContents(optimizers={prefix: SavedOptimizer() for prefix in prefixes})
    rest = {key: item for key, item in items.items() if not _to_optimizer(contents.optimizers, key, item)}
    tensors = {
        key: item for key, item in rest.items() if isinstance(item, TensorEntry) and not key.endswith(EXTRA_STATE)
    }
    names = _weight_names(builder, tensors, {key: metadata.paths.get(key, (key,)) for key in tensors})
    rename = unwrapper(list(names.values()))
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
    floats = [paths[key] for key, entry in tensors.items() if entry.shape and "float" in entry.dtype]
    holders = list(dict.fromkeys(_dotted(path[:-1]) for path in floats))
    if (holder := builder.hints.weights_key) is not None:
        if names := _under(holder, paths):
            return names
        advice = f"Give one of {holders[:8]} as 'weights_key'."
        raise HintError(f"{builder} has no tensors under {holder!r}. {advice}", builder, "weights_key")
    likely = floats or list(paths.values())
    known = [path[: at + 1] for key in WEIGHT_KEYS for path in likely for at in range(len(path) - 1) if path[at] == key]
    if known:
        holder = _dotted(next((path for path in known if _dotted(path) in holders), known[0]))
    elif len(holders) == 1:
        holder = holders[0]
    elif any(len(path) == 1 and "." in str(path[0]) for path in floats):
        holder = ""
    else:
        return {key: key for key in tensors}
    assume_weights_key(builder, holder, [other for other in holders if not f"{other}.".startswith(f"{holder}.")])
    return _under(holder, paths)


def _under(holder: str, paths: Mapping[str, Path]) -> dict[str, str]:
    if not holder:
        return {key: key for key, path in paths.items() if len(path) == 1}
    return {key: key.removeprefix(f"{holder}.") for key in paths if key.startswith(f"{holder}.")}


def _dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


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
