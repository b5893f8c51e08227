"""A large value that all of a job's tasks need. It goes to each worker once, and the tasks only name it."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import secrets
import threading
from typing import Any, Generic, NamedTuple, TypeVar

from ckptlab.core.index import CheckpointIndex

T = TypeVar("T")
READ_FROM_INDEX = ("path", "table", "records", "found_whole")  # by lowering; the rest may be large, or not picklable


class NotDeliveredError(Exception):
    """This worker has not been sent the value, as when it has joined late."""


class Shared(Generic[T]):
    def __init__(self, value: T | None, token: str = "") -> None:
        self._value, self._token, self._lock = value, token or secrets.token_hex(8), threading.Lock()
        self._packed = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_here, (self._token,)

    @property
    def value(self) -> T:
        with self._lock:
            if self._value is None:
                if not self._packed:
                    raise NotDeliveredError
                self._value, self._packed = pickle.loads(self._packed), b""
            return self._value

    def packed(self) -> bytes:
        with self._lock:
            if not self._packed:
                _Packer(packed := io.BytesIO(), protocol=5).dump(self._value)
                self._packed = packed.getvalue()
            return self._packed

    def receive(self, packed: bytes) -> None:
        """Keep the bytes. They are unpickled by the first task, since Dask delivers them on its event loop."""
        if self._value is None:
            self._packed = packed


class Delivery(NamedTuple):
    """Carries the value along once it is pickled, and keeps it if it is unpickled on the way, as by a scheduler."""

    shared: Shared[Any]
    packed: bytes = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, (self.shared, self.packed or self.shared.packed())

    def hand_over(self) -> None:
        self.shared.receive(self.packed)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CheckpointIndex):
            parts = {name: getattr(value, name) for name in READ_FROM_INDEX}
            return copyreg.__newobj__, (CheckpointIndex,), parts  # type: ignore[attr-defined]
        return NotImplemented


@functools.lru_cache(4)
def _shared_here(token: str) -> Shared[Any]:
    return Shared(None, token)
