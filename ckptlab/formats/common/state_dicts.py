"""State dicts as people save them: nested, wrapped, tied by storage, or as a whole pickled module."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptlab.basics.limits import current_limits
from ckptlab.basics.units import plural, some
from ckptlab.core.table import WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.nesting import Keys, assume_weights, is_random_state, weight_names
from ckptlab.storage.containers.plain import MAX_DEPTH, nested
from ckptlab.storage.containers.safetensors import TensorDict
from ckptlab.storage.containers.torch_save import Storage
from ckptlab.storage.containers.unpickling import StandIn, fields, global_name
from ckptlab.storage.files import File
from ckptlab.storage.tensors import StoredTensor

Tensors = dict[str, StoredTensor]
EXTRA_STATE = "_extra_state"  # a module's own notes, not weights
INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def tensors_in(state_dict: Any, source: object) -> Tensors:
    """The tensors of a state dict, by dotted name. A kind of tensor that we cannot read is refused, not dropped."""
    if isinstance(state_dict, TensorDict):
        return {name: one for name, one in state_dict.items() if EXTRA_STATE not in name or not _is_extra_state(name)}
    return _readable(((".".join(keys), value) for keys, value in _tensor_leaves(state_dict, source)), source)


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE


def _readable(named: Iterable[tuple[str, Any]], source: object) -> Tensors:
    tensors: Tensors = {}
    for name, value in named:
        if isinstance(value, StoredTensor):
            if tensors.setdefault(name, value) is not value:
                raise UnsupportedError(f"{source} has two tensors that would both be named {name!r}. Rename one.")
        else:
            raise UnsupportedError(
                f"{source} holds {name!r} as {global_name(value) or 'a bare storage'}, a kind of tensor that is not "
                "read. Save it as a plain, dense tensor."
            )
    return tensors


def _tensor_leaves(saved: Any, source: object) -> Iterator[tuple[Keys, Any]]:
    """Yield each tensor, readable or not, with the keys that lead to it."""
    most = current_limits().pickle_entries
    for count, (keys, value) in enumerate(_leaves(saved, (), ())):
        if count > most:
            raise UnsupportedError(f"{source} has over {most:,} entries among its weights. Save them apart.")
        if isinstance(value, StoredTensor) or _holds_tensor(value):
            yield keys or ("tensor",), value


def _leaves(value: Any, keys: Keys, parents: tuple[int, ...], in_module: bool = False) -> Iterator[tuple[Keys, Any]]:
    """Yield every value with its keys, and each container as None, so that the caller can count every step.

    Within a pickled module, keys are joined as in its state dict.
    """
    children = _children(value)
    yield keys, value if children is None else None
    if children and id(value) not in parents and len(parents) < MAX_DEPTH:
        is_module = in_module or (isinstance(value, StandIn) and "_parameters" in fields(value))
        for key, child in children.items():
            if not _is_extra_state(str(key)):
                below = (*keys[:-1], f"{keys[-1]}.{key}") if in_module else (*keys, str(key))
                yield from _leaves(child, below, (*parents, id(value)), is_module)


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


def unwrapper(names: Collection[str], builder: IndexBuilder | None = None) -> Callable[[str], str]:
    """Return a function that drops what DDP, FSDP and torch.compile added to these names.

    To drop `module.` is an assumption, which `builder` records.
    """
    if not _may_be_wrapped(names):
        return _bare
    prefix = ""
    bare = list(map(_bare, names))
    keeps = builder and builder.hints.keep_module
    while bare and not keeps and all(name.startswith(f"{prefix}module.") for name in bare):
        prefix += "module."
    if len(set(bare)) < len(bare):
        return lambda name: name
    if prefix and builder:
        text = f"The prefix {prefix!r} is taken to be a wrapper's, such as DDP's, and is dropped from the names."
        builder.assume(f"{text} The hint 'keep_module' keeps it.", hint="keep_module", is_usual=True)
    return lambda name: _bare(name).removeprefix(prefix)


def _may_be_wrapped(names: Iterable[str]) -> bool:
    text = "".join(names)
    return "_mod" in text or "module." in text


def _bare(name: str) -> str:
    return INNER_WRAPPERS.sub("", name) if "_mod" in name else name  # the expression is slow, and most names have none


def unwrapped(tensors: Tensors, builder: IndexBuilder | None = None) -> Tensors:
    if not _may_be_wrapped(tensors):
        return dict(tensors)
    rename = unwrapper(tensors, builder)
    return {rename(name): tensor for name, tensor in tensors.items()}


def storage_ties(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Map each later name of a tensor to its first. To share a storage is not enough, as flat buffers hold many."""
    if len({(tensor.record.file.path, tensor.record.start) for tensor in tensors.values()}) == len(tensors):
        return {}
    first: dict[object, str] = {}
    owners = {name: first.setdefault(tensor.identity, name) for name, tensor in tensors.items() if tensor.numel}
    return {name: owner for name, owner in owners.items() if owner != name}


def place_whole(builder: IndexBuilder, tensors: Tensors) -> Tensors:
    """Place weights that are not cut. Returns them without their aliases."""
    ties = storage_ties(tensors)
    for alias, owner in ties.items():
        builder.table.tie(alias, owner)
    owners = {name: tensor for name, tensor in tensors.items() if name not in ties} if ties else dict(tensors)
    builder.place_all(WEIGHT, owners)
    return owners


def split_weights(
    builder: IndexBuilder, file: File, saved: Any, optimizers: Iterable[tuple[Any, ...]] = ()
) -> tuple[Tensors, Mapping[Any, Any]]:
    """Return the weights, and what is no tensor. Other tensors are unnamed, apart from those of `optimizers`."""
    taken = {tuple(map(str, path)) for path in optimizers}
    is_dict = isinstance(saved, Mapping)  # its lists of numbers may be long, and need no counting
    holders = {key: value for key, value in saved.items() if _has_tensors(value)} if is_dict else saved
    leaves = [
        (keys, value)
        for keys, value in _tensor_leaves(holders, file)
        if not any(keys[: len(path)] == path for path in taken)
    ]
    sized = {keys: value for keys, value in leaves if getattr(value, "shape", True)}
    floats = [keys for keys, value in sized.items() if not isinstance(value, StoredTensor) or "float" in value.dtype]
    names = weight_names(builder, dict(leaves), floats) if leaves else {}
    others = [keys for keys in sized if keys not in names and not is_random_state(keys)]
    assume_weights(builder, names, others)
    for keys in others:
        builder.place_unnamed(".".join(keys), sized[keys])
    weights = _readable(((names[keys], value) for keys, value in leaves if keys in names), file)
    return unwrapped(weights, builder), _without(saved, [*names, *others, *taken], next(iter(names), ()))


def _has_tensors(value: Any) -> bool:
    return any(isinstance(one, StoredTensor | Storage | StandIn) for _, one in nested(value, scalars=False))


def _without(saved: Any, gone: Sequence[Keys], weight: Keys) -> dict[Any, Any]:
    """Return the entries that hold nothing of `gone`, at each level on the way to a weight."""
    entries, tops = {} if "_parameters" in fields(saved) else fields(saved), {keys[0] for keys in gone if keys}
    rest = {key: value for key, value in entries.items() if str(key) not in tops}
    if len(weight) > 2 and weight[0] in entries:
        below = [keys[1:] for keys in gone if keys[:1] == weight[:1]]
        rest[weight[0]] = _without(entries[weight[0]], below, weight[1:])
    return rest


def note_placeholders(builder: IndexBuilder, entry: File, weights: Tensors) -> None:
    """Fault a ZeRO-3 model that was saved without gathering, whose weights have shape [0]. One alone is no sign."""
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
    """Tie the names that safetensors' `save_model` left out, and recorded in the file's metadata."""
    rename = unwrapper(saved, builder)
    for alias, owner in saved.metadata.items():
        if isinstance(owner, str) and owner in saved and alias not in saved and "." in alias:
            builder.table.tie(rename(alias), rename(owner))
