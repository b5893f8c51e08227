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
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from ckptlab.engine.tasks import Checksum, Done, Task
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.sinks.base import Sink

VERSION = 1


@functools.cache
def _compared(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, File):  # with no version, nothing shows that it is the same
            return tuple, ((str(value), value.size, secrets.token_hex() if value.version is None else value.version),)
        if isinstance(value, Record | Task):  # without what they have learnt, or been lent, since they were made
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


class Journal:
    """`job` is whatever must be the same for any of the work to be kept."""

    def __init__(self, sink: Sink, job: object) -> None:
        self._sink, self._header = sink, {"version": VERSION, "job": digest(job)}
        records = list(self._records())
        self.is_of_this_job = records[:1] == [self._header]
        self._synced = max((record.get("synced", 0) for record in records), default=0)
        self._left = deque(record for record in records if "task" in record)
        ours = records if self.is_of_this_job else ()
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

    def replay(self, pending: Iterator[Task], skip: Callable[[Task, Done], None]) -> Iterator[Task]:
        """Call `skip` with each task that a killed job did, and its result. Return the tasks that are left."""
        if self._kept is None:
            return pending
        for task in pending:
            entry = self._left.popleft() if self._left else None
            survived = entry and (len(self._kept) < self._synced or self._sink.outlives_its_job(entry["receipt"]))
            if not (entry and survived and entry["task"] == digest(task)):
                self.forget_the_rest()
                return chain([task], pending)
            self._kept.append(entry)
            shares = {Checksum(end, tuple(places)): share for end, places, share in entry["shares"]}
            skip(task, Done(shares, entry["receipt"], tuple(entry.get("non_finite", ()))))
        return pending

    def forget_the_rest(self) -> None:
        """Drop the entries that were not replayed. This must come before their bytes are written over."""
        kept, self._kept = self._kept or [], None
        synced = [{"synced": min(self._synced, len(kept))}] if kept else []
        statistics = ({"statistic": key, "value": value} for key, value in self.statistics.items())
        self._sink.journal.replace(b"".join(map(_line, (self._header, *statistics, *kept, *synced))))

    def note_statistic(self, key: str, value: Any) -> None:
        if self._kept is not None:  # the killed job's tasks, if it had any, rest on other values
            self.forget_the_rest()
        self._sink.journal.append(_line({"statistic": key, "value": value}))
        self.statistics[key] = json.loads(json.dumps(value))  # as a resumed job would have it

    def note_done(self, task: Task, done: Done) -> None:
        shares = [(*checksum, share) for checksum, share in done.shares.items()]
        noted = {"non_finite": done.non_finite} if done.non_finite else {}
        self._sink.journal.append(_line({"task": digest(task), "receipt": done.receipt, "shares": shares, **noted}))

    def note_synced(self, tasks: int) -> None:
        self._sink.journal.append(_line({"synced": tasks}))
