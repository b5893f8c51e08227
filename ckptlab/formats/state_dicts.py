"""State dicts as people save them: nested, wrapped, tied by storage, or as a whole pickled module."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ckptlab.errors import UnsupportedError
from ckptlab.formats.reading import Reading
from ckptlab.layout.table import WEIGHT
from ckptlab.storage.plain import MAX_DEPTH, MAX_NODES, nested
from ckptlab.storage.tensors import StoredTensor
from ckptlab.storage.torch_save import Storage
from ckptlab.storage.unpickling import StandIn, fields, global_name

Tensors = dict[str, StoredTensor]
INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def tensors_in(state_dict: Any, source: object) -> Tensors:
    """The tensors of a state dict, by dotted name. A kind of tensor that we cannot read is refused, not dropped."""
    tensors: Tensors = {}
    for count, (name, value) in enumerate(_leaves(state_dict, "", ())):
        if count > MAX_NODES:
            raise UnsupportedError(f"{source} has over {MAX_NODES:,} entries among its weights. Save them apart.")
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
            if key != "_extra_state" and not str(key).endswith("._extra_state"):  # a module's own notes, not weights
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


def place_whole(reading: Reading, tensors: Tensors) -> Tensors:
    """Place weights that are not cut. Returns them without their aliases."""
    ties = storage_ties(tensors)
    for name, tensor in tensors.items():
        if name in ties:
            reading.table.tie(name, ties[name])
        else:
            reading.place(name, WEIGHT, tensor)
    return {name: tensor for name, tensor in tensors.items() if name not in ties}
