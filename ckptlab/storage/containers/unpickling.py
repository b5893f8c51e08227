"""Unpickling that runs no code from a file: a global that we don't know becomes an inert stand-in."""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, ClassVar

from ckptlab.errors import CkptlabError, DamagedError

Globals = Mapping[tuple[str, str], Callable[..., Any]]
MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS = 100, 10_000_000
CALL = ("operator", "call")  # the origin of what came of calling a stand-in
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"


class StandIn:
    """An object of a class that was not imported. It keeps all that the pickle said of it, and does nothing."""

    origin: ClassVar[tuple[str, str]] = ("", "")  # the class's module and name
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    called: bool  # made by calling the class, not by its __new__ alone
    state: Any
    items: dict[Any, Any]  # of a dict's subclass
    elements: list[Any]  # of a list's subclass

    def __new__(cls, *args: Any, **kwargs: Any) -> StandIn:
        self = super().__new__(cls)
        self.args, self.kwargs, self.called, self.state, self.items, self.elements = args, kwargs, False, None, {}, []
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> StandIn:
        return stand_in_class(*CALL)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)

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
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, StandIn):
        return {}
    states = value.state if isinstance(value.state, tuple) else (value.state,)  # a tuple is (__dict__, slots)
    return value.items or {key: item for state in states if isinstance(state, Mapping) for key, item in state.items()}


class Size(tuple[int, ...]):
    """A torch.Size: a tuple that is written back as one."""

    __slots__ = ()


class Allowed:
    """One of our functions in a global's place. A pickle can set attributes on what it names, so this takes none."""

    __slots__ = ("_function", "origin")

    def __init__(self, origin: tuple[str, str], function: Callable[..., Any]) -> None:
        self.origin, self._function = origin, function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a function takes no state")


def _encode(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")  # protocol 2 spells bytes this way


def _sized(kind: Callable[..., Any]) -> Callable[..., Any]:
    """A container made from its contents only: `bytes(10**12)` would allocate."""
    return lambda contents=(): kind(iter(contents))


PLAIN_GLOBALS: Globals = {
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): lambda factory=None: {},
    ("_codecs", "encode"): _encode,
    ("torch", "Size"): _sized(Size),
    **{("builtins", kind.__name__): _sized(kind) for kind in (set, frozenset, tuple, list, bytes, bytearray)},
}


class GlobalTable:
    """What one load may name. Everything that it hands out is its own, since a pickle can set attributes on it."""

    def __init__(self, allowed: Globals) -> None:
        self._allowed = allowed
        self._stand_ins: dict[tuple[str, str], type[StandIn]] = {}

    def find(self, module: str, name: str) -> Any:
        key = ("builtins" if module == "__builtin__" else module, name)
        if function := self._allowed.get(key) or PLAIN_GLOBALS.get(key):
            return Allowed(key, function)
        if key not in self._stand_ins:
            self._stand_ins[key] = stand_in_class(*key)
        return self._stand_ins[key]


class _Restricted:
    def __init__(self, stream: IO[bytes], allowed: Globals, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, encoding="latin1")  # type: ignore[call-arg]
        self._globals, self._persistent = GlobalTable(allowed), persistent

    def find_class(self, module: str, name: str, /) -> Any:
        return self._globals.find(module, name)

    def persistent_load(self, key: Any, /) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("a persistent id outside torch.save")
        return self._persistent(key)


class _QuickUnpickler(_Restricted, pickle.Unpickler):
    """Only for bytes that `_Unpickler` has found harmless."""


class _Unpickler(_Restricted, pickle._Unpickler):
    """Python's own, not the C one: that allocates as many memo slots as a file asks for, and cannot watch tuples."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    suits_quick = True  # the C unpickler would load the same
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], allowed: Globals, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, allowed, persistent)
        self.read, self.readline, self.readinto = stream.read, stream.readline, stream.readinto  # type: ignore[attr-defined]
        self._nests: dict[int, tuple[int, int, object]] = {}  # of tuples in tuples, by id: depth, items, the tuple

    def load(self) -> Any:
        """As in `pickle`, but past its layer for frames, which are only a hint and cost a third of the time."""
        self.metastack, self.stack, self.proto = list[Any](), [], 0
        self.append, read, dispatch = self.stack.append, self.read, self.dispatch
        while (opcode := read(1)) != pickle.STOP:
            if not opcode:
                raise EOFError("the pickle ends early")
            dispatch[opcode[0]](self)
        return self.stack.pop()

    def load_frame(self) -> None:
        self.read(8)

    def watch_tuple(self) -> None:
        """Hashing a tuple walks all of it with no guard: a deep one crashes, and one that repeats itself never ends."""
        made = self.stack[-1]
        if not isinstance(made, tuple) or not (inner := [item for item in made if isinstance(item, tuple)]):
            return
        nests = [self._nests.get(id(item)) or (1, len(item), None) for item in inner]
        depth, items = 1 + max(nest[0] for nest in nests), len(made) + sum(nest[1] for nest in nests)
        if depth > MAX_TUPLE_DEPTH or items > MAX_TUPLE_ITEMS:
            raise pickle.UnpicklingError("tuples are nested past the limit")
        self._nests[id(made)] = depth, items, made

    def load_newobj(self) -> None:
        """Make an object. Protocol 2 names a nested class, as a ShardedTensor has one, by a call of getattr."""
        args, kind = self.stack.pop(), self.stack.pop()
        if global_name(kind) == "builtins.getattr" and global_name(kind.args[0]) == SHARDED_TENSOR:
            kind, self.suits_quick = stand_in_class(SHARDED_TENSOR, str(kind.args[1])), False
        self.stack.append(kind.__new__(kind, *args))

    def load_bytearray8(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))  # as long as is there


def _watching(load: Callable[[_Unpickler], None]) -> Callable[[_Unpickler], None]:
    def watched(unpickler: _Unpickler) -> None:
        load(unpickler)
        unpickler.watch_tuple()

    return watched


_Unpickler.dispatch[pickle.FRAME[0]] = _Unpickler.load_frame
_Unpickler.dispatch[pickle.NEWOBJ[0]] = _Unpickler.load_newobj
_Unpickler.dispatch[pickle.BYTEARRAY8[0]] = _Unpickler.load_bytearray8
for _opcode in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.REDUCE + pickle.OBJ + pickle.INST:
    _Unpickler.dispatch[_opcode] = _watching(_Unpickler.dispatch[_opcode])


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


_harmless: deque[bytes] = deque(maxlen=8)  # digests of the pickles last loaded


def unpickle_bytes(data: bytes | bytearray, source: object, allowed: Globals, persistent: Callable[[Any], Any]) -> Any:
    """`unpickle`, but quicker for bytes that it has just loaded: a thousand ranks often save the same pickle."""
    digest = hashlib.sha256(data).digest()
    with parsing(source, "a whole pickle"):
        if digest in _harmless:
            return _QuickUnpickler(io.BytesIO(data), allowed, persistent).load()
        unpickler = _Unpickler(io.BytesIO(data), allowed, persistent)
        value = unpickler.load()
    if unpickler.suits_quick and max(unpickler.memo, default=0) < len(data):
        _harmless.append(digest)
    return value
