"""Pickling what `unpickling` read. A stand-in is written as the object that it stands for."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from ckptlab.storage.containers.unpickling import CALL, Allowed, Size, StandIn, stand_in_class

PROTOCOL = 2  # torch.save's, and the only one that torch's own restricted loader takes whole

_class = functools.cache(stand_in_class)  # a class is slow to make, and a job may need a million objects


def call(module: str, name: str, *args: Any) -> StandIn:
    """What unpickles as `module.name(*args)`."""
    return _class(module, name)(*args)


def instance(module: str, name: str, state: Any) -> StandIn:
    """What unpickles as an object of that class with this state, usually a dict of its attributes."""
    made = StandIn.__new__(_class(module, name))
    made.state = state
    return made


def edited(value: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a dict or a stand-in with those of `changes` that it has a key or attribute for."""
    if isinstance(value, Mapping):
        return {key: changes.get(key, item) for key, item in value.items()}
    if not isinstance(value, StandIn):
        return value
    copy = StandIn.__new__(type(value))
    vars(copy).update(vars(value), state=edited(value.state, changes), items=edited(value.items, changes))
    return copy


class _Pickler(pickle._Pickler):
    """The C pickler insists on importing a class before it writes its name."""

    write: Callable[[bytes], int]

    def __init__(self, stream: io.BytesIO, substitute: Callable[[Any], Any]) -> None:
        super().__init__(stream, PROTOCOL)
        self._substitute = substitute

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        value = self._substitute(value)
        if id(value) in self.memo:  # type: ignore[attr-defined]
            super().save(value)  # type: ignore[misc]
        elif isinstance(value, PersistentId):
            self.save(tuple(value))
            self.write(pickle.BINPERSID)
        elif isinstance(value, Allowed) or (isinstance(value, type) and issubclass(value, StandIn)):
            self._save_global(*value.origin)
        elif isinstance(value, Size):
            self.save(call("torch", "Size", tuple(value)))
        elif isinstance(value, StandIn):
            self._save_stand_in(value)
        else:
            super().save(value)  # type: ignore[misc]

    def _save_global(self, module: str, name: str) -> None:
        outer, dot, inner = name.rpartition(".")
        if dot:  # protocol 2 has no nested names
            self.save(call("builtins", "getattr", stand_in_class(module, outer), inner))
        else:
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _save_stand_in(self, value: StandIn) -> None:
        maker, *args = value.args if value.origin == CALL else (type(value), *value.args)
        if value.kwargs:
            maker, args = stand_in_class("copyreg", "__newobj_ex__"), [maker, tuple(args), value.kwargs]
        self.save(maker)
        self.save(tuple(args))
        self.write(pickle.REDUCE if value.called or value.kwargs else pickle.NEWOBJ)
        self.memoize(value)  # type: ignore[attr-defined]
        steps: list[tuple[Any, ...]] = [(element, pickle.APPEND) for element in value.elements]
        steps += [(key, item, pickle.SETITEM) for key, item in value.items.items()]
        for *operands, opcode in steps + [(value.state, pickle.BUILD)] * (value.state is not None):
            for operand in operands:
                self.save(operand)
            self.write(opcode)


class PersistentId(tuple[Any, ...]):
    """Stands for something that is kept outside the pickle."""


def dumps(value: Any, substitute: Callable[[Any], Any] = lambda value: value) -> bytes:
    """`substitute` may give another object to write in place of each."""
    stream = io.BytesIO()
    _Pickler(stream, substitute).dump(value)
    return stream.getvalue()
