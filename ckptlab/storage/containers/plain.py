"""Unpickled objects as plain data: dicts, lists, strings and numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckptlab.basics.limits import current_limits
from ckptlab.storage.containers.unpickling import StandIn, fields, global_name
from ckptlab.storage.probes import values
from ckptlab.storage.tensors import StoredTensor

MAX_DEPTH = 24
MAX_ARRAY_ELEMENTS = 16
SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


def plain(value: Any) -> Any:
    """`value` with stand-ins as their attributes, enums as their values, and tensors as descriptions."""
    budget = iter(range(current_limits().pickle_entries))

    def convert(value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if depth > MAX_DEPTH or next(budget, None) is None:
            return "..."
        if isinstance(value, StandIn):
            return convert(_contents(value), depth + 1)
        if isinstance(value, Mapping):
            return {str(convert(key, depth + 1)): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [convert(item, depth + 1) for item in value]
        return _leaf(value)

    return convert(value, 0)


def _leaf(value: Any) -> Any:
    if isinstance(value, StoredTensor):
        return values(value).item() if not value.shape and "complex" not in value.dtype else repr(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes>"
    return global_name(value) or f"<{type(value).__name__}>"


def _contents(value: StandIn) -> Any:
    module, name = value.origin
    if module.startswith("numpy"):
        return _numpy_value(value)
    if module.startswith("pathlib") and all(isinstance(part, str) for part in value.args):
        return "/".join(value.args).replace("//", "/", 1)
    if (module, name) == ("builtins", "getattr") and len(value.args) == 2:  # an enum, pickled by name
        return value.args[1]
    return fields(value) or value.elements or (value.args[0] if len(value.args) == 1 else repr(value))


def _numpy_value(value: StandIn) -> Any:
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
        if value.origin[1] == "scalar":
            return _numbers(*value.args)[0]
        _, shape, dtype, _, data = value.state
        return _numbers(dtype, data) if math.prod(shape) <= MAX_ARRAY_ELEMENTS else f"<array of shape {shape}>"
    return repr(value)


def _numbers(dtype: StandIn, data: bytes) -> list[Any]:
    code = dtype.args[0]
    if code[0] not in "biuf":
        raise TypeError(code)
    return np.frombuffer(data, code).tolist()


def nested(value: Any, path: tuple[Any, ...] = (), scalars: bool = True) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every container and leaf under `value` with its path of keys, parents first. A container is entered once.

    Leaving out `scalars`, which are numbers and text, makes a search for tensors quick.
    """
    entered: set[int] = set()
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        yield path, value
        if id(value) in entered or len(path) > MAX_DEPTH:
            continue
        children = _children(value)
        if children:
            entered.add(id(value))
            pending += [((*path, key), one) for key, one in reversed(children) if scalars or type(one) not in SCALARS]


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, StandIn):
        return [*(fields(value).items() or [("state", value.state)]), *enumerate((*value.args, *value.elements))]
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []
