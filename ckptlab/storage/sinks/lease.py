"""One job at a time on an output in an object store, which has no locks and cannot append.

The holder rewrites an object every few seconds. A newcomer that sees it change gives way, and otherwise takes over.
A holder that finds itself replaced stops, and leaves the output to the newcomer.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Iterator

from ckptlab.errors import CkptlabError, PathNotFoundError
from ckptlab.storage.remote.store import Store, at_once
from ckptlab.storage.sinks.base import another_job

BEAT_SECONDS = 2.0
BEATS_TO_WAIT = 4


def read_if_there(store: Store, path: str) -> bytes:
    try:
        return store.get(path)
    except PathNotFoundError:
        return b""


class ObjectLog:
    """A folder of numbered objects, each with what was appended since the last."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._unsaved: list[bytes] = []
        self._saved: int | None = None  # objects; nothing is added to a killed job's
        self._lock = threading.Lock()

    def read(self) -> bytes:
        return b"".join(at_once(self._store.get, sorted(self._store.objects(self._folder))))

    def replace(self, data: bytes) -> None:
        with self._lock:
            self._store.remove(self._store.objects(self._folder))
            self._unsaved, self._saved = [data], 0
        self.save()

    def append(self, data: bytes) -> None:
        self._unsaved.append(data)

    def save(self) -> None:
        with self._lock:
            if self._saved is not None and (count := len(self._unsaved)):
                self._store.put(f"{self._folder}/{self._saved:08}", b"".join(self._unsaved[:count]))
                del self._unsaved[:count]
                self._saved += 1


class Lease:
    """Each beat also saves `log`."""

    def __init__(self, store: Store, path: str, out: str, log: ObjectLog) -> None:
        self._store, self.path, self._out, self._log = store, path, out, log
        self.token, self.is_lost = secrets.token_hex(8).encode(), False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lease for a block. Its object stays, for the caller to remove with what it guards."""
        self._wait_for_silence()
        self._store.put(self.path, self.token)
        ended = threading.Event()
        beating = threading.Thread(target=self._beat, args=(ended,), name="ckptlab-lease", daemon=True)
        beating.start()
        try:
            yield
        finally:
            ended.set()
            beating.join()

    def _wait_for_silence(self) -> None:
        seen = read_if_there(self._store, self.path)
        for _ in range(2 * BEATS_TO_WAIT if seen else 0):
            time.sleep(BEAT_SECONDS / 2)
            if read_if_there(self._store, self.path) != seen:
                raise another_job(self._out)

    def _beat(self, ended: threading.Event) -> None:
        beats = itertools.count()
        while not self.is_lost and not ended.wait(BEAT_SECONDS):
            with contextlib.suppress(CkptlabError):  # if the store stays down, the job itself will say so
                self.require()
                self._store.put(self.path, b"%b %d" % (self.token, next(beats)))
                self._log.save()

    def require(self, ask: bool = True) -> None:
        if ask and not read_if_there(self._store, self.path).startswith(self.token):
            self.is_lost = True
        if self.is_lost:
            raise another_job(self._out)
