"""Pickling what `unpickling` read. A stand-in is written as the object that it stands for."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from ckptlab.storage.containers.unpickling import CALL, Allowed, Size, StandIn, stand_in_class

PROTOCOL = 2  # torch.save's, and the only one that torch's own restricted loader takes whole
HEAD = pickle.PROTO + bytes([PROTOCOL])
NEW_WITH_STATE = pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK

_class = functools.cache(stand_in_class)  # a class is slow to make, and a job may need a million objects


def call(module: str, name: str, *args: Any) -> StandIn:
    """Return what unpickles as `module.name(*args)`."""
    return _class(module, name)(*args)


def instance(module: str, name: str, state: Any) -> StandIn:
    """Return what unpickles as an object of that class with this state, usually a dict of its attributes."""
    made = StandIn.__new__(_class(module, name))
    made.state = state
    return made


def edited(value: Any, changes: Mapping[str, Any]) -> Any:
    """Copy a dict or a stand-in, with those of `changes` that it has a key or attribute for."""
    if isinstance(value, Mapping):
        return {key: changes.get(key, item) for key, item in value.items()}
    if not isinstance(value, StandIn):
        return value
    copy = StandIn.__new__(type(value))
    vars(copy).update(vars(value), state=edited(value.state, changes), items=edited(value.items, changes))
    return copy


class _Pickler(pickle._Pickler):
    """Python's own pickler, since the C one insists on importing a class before it writes its name."""

    write: Callable[[bytes | bytearray], int]

    def __init__(self, stream: io.BytesIO, substitute: Callable[[Any], Any]) -> None:
        super().__init__(stream, PROTOCOL)
        self._substitute = substitute

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        value = self._substitute(value)
        if id(value) in self.memo:  # type: ignore[attr-defined]
            super().save(value)  # type: ignore[misc]
        elif isinstance(value, Opcodes):
            self.write(value)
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

    def remember(self, value: Any) -> None:
        """Put a value, and nothing within it, into the memo's next slot."""
        self.fast = True
        self.save(value)
        self.fast = False
        self.memoize(object())  # type: ignore[attr-defined]
        self.write(pickle.POP)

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
    """Pickle a value. `substitute` may give another object to write in place of each."""
    stream = io.BytesIO()
    _Pickler(stream, substitute).dump(value)
    return stream.getvalue()


class Opcodes(bytearray):
    """A list or a dict that is pickled already, apart from what may still be added to it."""

    def add(self, element: bytes) -> None:
        self += element + pickle.APPEND

    def set(self, key: bytes, value: bytes) -> None:
        self += key + value + pickle.SETITEM


class BulkPickler:
    """Pickles millions of small objects as they come, and holds only their bytes.

    Their classes, strings and sizes are written once, at the head of the pickle, and fetched from its memo.
    """

    def __init__(self) -> None:
        self._fetches: dict[Any, bytes] = {}  # the opcode for each shared value, in the order of their slots

    def instance(self, module: str, name: str, state: Mapping[str, Any]) -> bytes:
        """Pickle an object of that class. Each of its attributes is an integer, a string, a `Size` or None."""
        items = b"".join([self._pickled(one) for pair in state.items() for one in pair])
        return self._pickled(_class(module, name)) + NEW_WITH_STATE + items + pickle.SETITEMS + pickle.BUILD

    def _pickled(self, value: Any) -> bytes:
        if type(value) is int:
            return pickle.dumps(value, PROTOCOL)[len(HEAD) : -len(pickle.STOP)]
        if (fetch := self._fetches.get(value)) is None:
            slot = len(self._fetches)
            fetch = pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")
            self._fetches[value] = fetch
        return fetch

    def dumps(self, value: Any) -> bytes:
        """Pickle a value that holds the objects made so far, in its `Opcodes`."""
        pickler = _Pickler(stream := io.BytesIO(), lambda value: value)
        stream.write(HEAD)
        for shared in self._fetches:
            pickler.remember(shared)
        pickler.save(value)
        stream.write(pickle.STOP)
        return stream.getvalue()
