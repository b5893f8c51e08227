"""The journal, from which a killed job resumes: a line for each task that is done, in order.

A line holds a digest of its task, which covers the function and each source file's path, size and version. So a task
is skipped only if it would write the very bytes that it wrote. Bytes that were not synced are trusted only while
the sink vouches for them. What the passes before the writing found has lines too, under digests of the same kind.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import pickle
import secrets
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ckptlab.engine.steps import Checksum
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.sinks.base import Sink

VERSION = 2


class Done(NamedTuple):
    """What a task gives back."""

    digest: str
    receipt: str  # the sink's
    shares: dict[Checksum, int]
    holes: tuple[Checksum, ...]  # if it withheld its bytes, the CRCs with which it must run again
    non_finite: tuple[str, ...]  # the tensors that were computed, and have a NaN or an infinity


@functools.cache
def _compared(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, File):  # with no version, nothing shows that it is the same
            return tuple, ((str(value), value.size, secrets.token_hex() if value.version is None else value.version),)
        if isinstance(value, Record):  # without what it has learnt since it was made
            kind: Any = type(value)
            return tuple, ((kind.__name__, *[getattr(value, name) for name in _compared(kind)]),)
        return NotImplemented


def digest(value: object) -> str:
    describer = _Describer(described := io.BytesIO(), protocol=5)
    describer.fast = True  # equal values give equal bytes, whether or not they share their parts
    describer.dump(value)
    return hashlib.sha256(described.getbuffer()).hexdigest()[:32]


def _line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record).encode()
    return b"%08x %b\n" % (zlib.crc32(text), text)


def _entry(done: Done) -> dict[str, Any]:
    shares = [(*checksum, share) for checksum, share in done.shares.items()]
    entry = {"task": done.digest, "receipt": done.receipt, "shares": shares}
    return entry | {"holes": done.holes, "non_finite": done.non_finite} if done.holes or done.non_finite else entry


class Journal:
    """`job` is whatever must be the same for any of the work to be kept."""

    def __init__(self, sink: Sink, job: object) -> None:
        self._sink, self._header = sink, {"version": VERSION, "job": digest(job)}
        records = list(self._records())
        self.is_of_this_job = records[:1] == [self._header]
        self._synced = max((record.get("synced", 0) for record in records), default=0)
        ours = records if self.is_of_this_job else ()
        self._left = deque[dict[str, Any]]()
        for entry in (record for record in ours if "task" in record):
            if len(self._left) >= self._synced and not sink.outlives_its_job(entry["receipt"]):
                break
            self._left.append(entry)
        self.statistics: dict[str, Any] = {one["statistic"]: one["value"] for one in ours if "statistic" in one}
        self._kept: list[dict[str, Any]] | None = []  # None once the replay is over

    def _records(self) -> Iterator[dict[str, Any]]:
        """Yield the records, up to the first line that is torn or damaged."""
        lines = self._sink.journal.read().splitlines(keepends=True)
        with contextlib.suppress(ValueError):
            for line in lines:
                record = json.loads(line.partition(b" ")[2])
                if line != _line(record):
                    return
                yield record

    @property
    def left(self) -> int:
        """How many more of a killed job's tasks may be replayed."""
        return len(self._left)

    def replay(self, digest: str) -> Done | None:
        """Return the result of the killed job's next task, if it has this digest. If not, no later one is replayed."""
        if self._kept is None or not self._left or self._left[0]["task"] != digest:
            self._left.clear()
            return None
        self._kept.append(entry := self._left.popleft())
        shares = {Checksum(end, tuple(places)): share for end, places, share in entry["shares"]}
        holes = tuple(Checksum(end, tuple(places)) for end, places in entry.get("holes", ()))
        return Done(digest, entry["receipt"], shares, holes, tuple(entry.get("non_finite", ())))

    def forget_the_rest(self) -> None:
        """Drop the entries that were not replayed. This must come before their bytes are written over."""
        if self._kept is None:
            return
        kept, self._kept = self._kept, None
        self._left.clear()
        synced = [{"synced": min(self._synced, len(kept))}] if kept else []
        statistics = ({"statistic": key, "value": value} for key, value in self.statistics.items())
        self._sink.journal.replace(b"".join(map(_line, (self._header, *statistics, *kept, *synced))))

    def note_statistic(self, key: str, value: Any) -> None:
        self.forget_the_rest()  # the killed job's tasks, if it had any, rest on other values
        self._sink.journal.append(_line({"statistic": key, "value": value}))
        self.statistics[key] = json.loads(json.dumps(value))  # as a resumed job would have it

    def note_done(self, results: Iterable[Done]) -> None:
        if lines := b"".join(_line(_entry(done)) for done in results):
            self._sink.journal.append(lines)

    def note_synced(self, tasks: int) -> None:
        self._sink.journal.append(_line({"synced": tasks}))
