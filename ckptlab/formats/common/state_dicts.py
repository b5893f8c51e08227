"""State dicts as people save them: nested, wrapped, tied by storage, or as a whole pickled module."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ckptlab.basics.limits import current_limits
from ckptlab.basics.units import plural, some
from ckptlab.core.table import WEIGHT
from ckptlab.errors import HintError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.storage.containers.plain import MAX_DEPTH, nested
from ckptlab.storage.containers.safetensors import TensorDict
from ckptlab.storage.containers.torch_save import Storage
from ckptlab.storage.containers.unpickling import StandIn, fields, global_name
from ckptlab.storage.files import File
from ckptlab.storage.tensors import StoredTensor

Tensors = dict[str, StoredTensor]
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
EXTRA_STATE = "_extra_state"  # a module's own notes, not weights
INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def tensors_in(state_dict: Any, source: object) -> Tensors:
    """The tensors of a state dict, by dotted name. A kind of tensor that we cannot read is refused, not dropped."""
    tensors: Tensors = {}
    most = current_limits().pickle_entries
    for count, (name, value) in enumerate(_leaves(state_dict, "", ())):
        if count > most:
            raise UnsupportedError(f"{source} has over {most:,} entries among its weights. Save them apart.")
        if isinstance(value, StoredTensor):
            if tensors.setdefault(name, value) is not value:
                raise UnsupportedError(f"{source} has two tensors that would both be named {name!r}. Rename one.")
        elif _holds_tensor(value):
            raise UnsupportedError(
                f"{source} holds {name!r} as {global_name(value) or 'a bare storage'}, a kind of tensor that is not "
                "read. Save it as a plain, dense tensor."
            )
    return tensors


def _leaves(value: Any, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Containers too, as None, so that every step can be counted."""
    children = _children(value)
    yield name or "tensor", value if children is None else None
    if children and id(value) not in parents and len(parents) < MAX_DEPTH:
        for key, child in children.items():
            if str(key).rpartition(".")[2] != EXTRA_STATE:
                yield from _leaves(child, f"{name}.{key}" if name else str(key), (*parents, id(value)))


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, StandIn):
        return value if isinstance(value, Mapping) else None
    module = fields(value)
    if "_parameters" not in module:
        return value.items or None
    passing = module.get("_non_persistent_buffers_set") or ()
    buffers = {key: buffer for key, buffer in fields(module.get("_buffers")).items() if key not in passing}
    return {**fields(module["_parameters"]), **buffers, **fields(module.get("_modules"))}


def _holds_tensor(value: Any) -> bool:
    if (global_name(value) or "").startswith("torch._utils._rebuild"):
        return True
    return isinstance(value, StandIn | Storage) and any(isinstance(v, StoredTensor | Storage) for _, v in nested(value))


def unwrapper(names: Collection[str]) -> Callable[[str], str]:
    """Drops what DDP, FSDP and torch.compile add to these names."""
    prefix = ""
    bare = [INNER_WRAPPERS.sub("", name) for name in names]
    while bare and all(name.startswith(f"{prefix}module.") for name in bare):
        prefix += "module."
    if len(set(bare)) < len(bare):
        return lambda name: name
    return lambda name: INNER_WRAPPERS.sub("", name).removeprefix(prefix)


def unwrapped(tensors: Tensors) -> Tensors:
    rename = unwrapper(tensors)
    return {rename(name): tensor for name, tensor in tensors.items()}


def storage_ties(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Each later name of a tensor, with its first. One storage is not enough: flat buffers hold many tensors."""
    first: dict[object, str] = {}
    owners = {name: first.setdefault(tensor.identity, name) for name, tensor in tensors.items() if tensor.numel}
    return {name: owner for name, owner in owners.items() if owner != name}


def place_whole(builder: IndexBuilder, tensors: Tensors) -> Tensors:
    """Place weights that are not cut. Returns them without their aliases."""
    ties = storage_ties(tensors)
    for name, tensor in tensors.items():
        if name in ties:
            builder.table.tie(name, ties[name])
        else:
            builder.place(name, WEIGHT, tensor)
    return {name: tensor for name, tensor in tensors.items() if name not in ties}


def split_weights(builder: IndexBuilder, file: File, saved: Any) -> tuple[Tensors, Mapping[Any, Any]]:
    """The weights, and all the rest."""
    top = fields(saved)
    holders = [key for key, value in top.items() if _has_weights(value) and "rng" not in str(key).lower()]
    key = builder.hints.weights_key
    if key is None:
        key = next((k for k in WEIGHT_KEYS if k in holders and not isinstance(top[k], StoredTensor)), None)
        if key:
            assume_weights_key(builder, key, [other for other in holders if other != key])
    elif key not in holders:
        advice = f"Give one of {holders[:8]} as the hint 'weights_key'."
        raise HintError(f"{file} has no tensors under {key!r}. {advice}", file, "weights_key")
    if key is None:
        weights = unwrapped(tensors_in(saved, file))
        is_module = "_parameters" in top
        return weights, {} if is_module else {k: v for k, v in top.items() if k not in holders and k not in weights}
    for other in holders:
        if other != key:
            builder.place_unnamed(str(other), top[other])
    return unwrapped(tensors_in(top[key], file)), {k: v for k, v in top.items() if k not in holders}


def _has_weights(value: Any) -> bool:
    return any(isinstance(leaf, StoredTensor) and leaf.shape for _, leaf in nested(value))


def assume_weights_key(builder: IndexBuilder, key: str, others: Sequence[object]) -> None:
    """`others` are the other keys that hold tensors."""
    if others:
        builder.assume(
            f"The weights are taken from {key!r}; the tensors under {some(list(map(repr, others)))} are listed as "
            "unnamed. The hint 'weights_key' overrides it.",
            hint="weights_key",
        )


def note_placeholders(builder: IndexBuilder, entry: File, weights: Tensors) -> None:
    """A ZeRO-3 model that is saved without gathering has shape [0] for its parameters. One alone is no sign."""
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,) and name.endswith("weight")]
    if len(empty) > 1:
        builder.fault(
            "placeholders",
            f"{entry} has {plural(len(empty), 'empty weight')} ({some(empty, 2)}): ZeRO-3's placeholders were saved "
            "in place of the model. Open the DeepSpeed checkpoint of this step instead.",
            entry,
            name=empty[0],
        )


def tie_dropped_names(builder: IndexBuilder, saved: TensorDict) -> None:
    """safetensors' `save_model` keeps one name of a tied weight, and records the others in the metadata."""
    rename = unwrapper(saved)
    for alias, owner in saved.metadata.items():
        if isinstance(owner, str) and owner in saved and alias not in saved and "." in alias:
            builder.table.tie(rename(alias), rename(owner))
