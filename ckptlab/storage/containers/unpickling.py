"""Unpickling that runs no code from a file: a global that we don't know becomes an inert stand-in."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import IO, Any, ClassVar

from ckptlab.errors import CkptlabError, DamagedError
from ckptlab.storage.containers.screening import screen

Globals = Mapping[tuple[str, str], Callable[..., Any]]
MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS = 100, 10_000_000
NESTS = tuple, frozenset
GETATTR = ("builtins", "getattr")
CALL = ("operator", "call")  # the origin of what came of calling a stand-in
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"


class StandIn:
    """An object of a class that was not imported. It keeps all that the pickle said of it, and does nothing."""

    origin: ClassVar[tuple[str, str]] = ("", "")  # the class's module and name
    # A pickle may hold millions of objects, so each has only the attributes that differ from these.
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = MappingProxyType({})
    called = False  # made by calling the class, not by its __new__ alone
    state: Any = None
    items: Mapping[Any, Any] = MappingProxyType({})  # of a dict's subclass
    elements: Sequence[Any] = ()  # of a list's subclass

    def __new__(cls, /, *args: Any, **kwargs: Any) -> StandIn:
        self = object.__new__(cls)
        if args or kwargs:
            self.args, self.kwargs = args, kwargs
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> StandIn:
        return stand_in_class(*CALL)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        vars(self).setdefault("elements", []).extend(elements)

    def append(self, element: Any) -> None:
        self.extend([element])

    def __repr__(self) -> str:
        return f"<{'.'.join(self.origin)}>"


def stand_in_class(module: str, name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"origin": (module, name)})


def global_name(value: Any) -> str | None:
    """The dotted name of a stand-in's class, or of a global that was only mentioned, such as a dtype."""
    named = isinstance(value, StandIn | Allowed) or (isinstance(value, type) and issubclass(value, StandIn))
    return ".".join(value.origin) if named else None


def fields(value: Any) -> Mapping[Any, Any]:
    """A dict's items or a stand-in's attributes; nothing for anything else."""
    if not isinstance(value, StandIn):
        return value if isinstance(value, Mapping) else {}
    if type(value.state) is dict and not value.items:
        return value.state
    states = value.state if isinstance(value.state, tuple) else (value.state,)  # a tuple is (__dict__, slots)
    return value.items or {key: item for state in states if isinstance(state, Mapping) for key, item in state.items()}


class Size(tuple[int, ...]):
    """A torch.Size: a tuple that is written back as one."""

    __slots__ = ()


class Allowed:
    """One of our functions in a global's place. A pickle can set attributes on what it names, so this takes none."""

    __slots__ = ("__call__", "origin")  # so that a call goes straight to the function

    def __init__(self, origin: tuple[str, str], function: Callable[..., Any]) -> None:
        self.origin, self.__call__ = origin, function

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a function takes no state")


def _encode(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")  # protocol 2 spells bytes this way


def _sized(kind: Callable[..., Any]) -> Callable[..., Any]:
    """A container made from its contents only: `bytes(10**12)` would allocate."""
    return lambda contents=(): kind(iter(contents))


def _size(lengths: Iterable[int] = ()) -> Size:
    size = Size(lengths)
    sum(size)  # fails unless all are numbers, so that a size needs no measuring as a nest
    return size


PLAIN_GLOBALS: Globals = {
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): lambda factory=None: {},
    ("_codecs", "encode"): _encode,
    **{("builtins", kind.__name__): _sized(kind) for kind in (set, frozenset, tuple, list, bytes, bytearray)},
}


class _Nests:
    """Measures tuples and frozensets as they are made.

    Hashing or comparing one walks all of it: a deep one crashes, and one that repeats itself never ends.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int, object]] = {}  # by id: depth, items, and the nest, which keeps its id

    def checked(self, value: Any) -> Any:
        if isinstance(value, NESTS):
            self._measure(value)
        return value

    def _measure(self, nest: Any) -> tuple[int, int, object]:
        if known := self._known.get(id(nest)):
            return known
        depth, items = 1, len(nest)
        for item in nest:
            if isinstance(item, NESTS):
                below, more, _ = self._measure(item)
                depth, items = max(depth, below + 1), items + more
        if depth > MAX_TUPLE_DEPTH or (depth > 1 and items > MAX_TUPLE_ITEMS):
            raise pickle.UnpicklingError("tuples are nested past the limit")
        return self._known.setdefault(id(nest), (depth, items, nest))


class _Globals:
    """What one load may name. Everything that it hands out is its own, since a pickle can set attributes on it."""

    def __init__(self, allowed: Globals, nests: _Nests) -> None:
        self._allowed, self._nests = allowed, nests
        self._stand_in = functools.cache(stand_in_class)

    def find(self, module: str, name: str) -> Any:
        key = ("builtins" if module == "__builtin__" else module, name)
        if key == ("torch", "Size"):
            return Allowed(key, _size)
        if key == GETATTR:
            return Allowed(key, self._getattr)
        if function := self._allowed.get(key) or PLAIN_GLOBALS.get(key):
            return Allowed(key, lambda *args: self._nests.checked(function(*args)))
        return self._stand_in(*key)

    def _getattr(self, *args: Any) -> Any:
        """Protocol 2 names a nested class, as a ShardedTensor has one, by a call of getattr."""
        if len(args) == 2 and global_name(args[0]) == SHARDED_TENSOR and isinstance(args[1], str):
            return self._stand_in(SHARDED_TENSOR, args[1])
        return self._stand_in(*GETATTR)(*args)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], allowed: Globals, persistent: Callable[[Any], Any] | None) -> None:
        screened = screen(stream)
        super().__init__(screened.stream, encoding="latin1")
        self._is_nest, self._nests, self._persistent = iter(screened.is_nest), _Nests(), persistent
        self._globals = _Globals(allowed, self._nests)

    def find_class(self, module: str, name: str, /) -> Any:
        return self._globals.find(module, name)

    def persistent_load(self, key: Any, /) -> Any:
        if next(self._is_nest):
            return self._nests.checked(key)
        if self._persistent is None:
            raise pickle.UnpicklingError("a persistent id outside torch.save")
        return self._persistent(key)


@contextlib.contextmanager
def parsing(source: object, what: str) -> Iterator[None]:
    """A malformed file can make a parser raise anything."""
    try:
        yield
    except CkptlabError:
        raise
    except Exception as error:
        raise DamagedError(
            f"{source} is not {what} ({type(error).__name__}: {str(error)[:200]}). "
            "Copy it again from its origin, or use an earlier save."
        ) from error


def unpickle(
    stream: IO[bytes], source: object, allowed: Globals | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle of `stream`. `allowed` gives our own functions for some globals; `source` is for errors."""
    with parsing(source, "a whole pickle"):
        return _Unpickler(stream, allowed or {}, persistent).load()
