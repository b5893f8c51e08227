"""The journal, from which a killed job resumes: a line for each task that is done, in order.

A line holds a digest of its task, which covers the function and each source file's path, size and time. So a task is
skipped only if it would write the very bytes that it wrote. Bytes that were not synced are trusted only while the
machine that wrote them has stayed up.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import pickle
import secrets
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ckptlab.engine.tasks import Checksum, Shares, Task
from ckptlab.storage import kernel
from ckptlab.storage.files import File

VERSION = 1


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, File):
            return NotImplemented
        # With no time, nothing shows that a file is the same.
        return tuple, ((str(value), value.size, secrets.token_hex() if value.modified is None else value.modified),)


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

    def __init__(self, path: Path, job: object) -> None:
        self._path, self._boot = path, kernel.boot_id() or secrets.token_hex(8)
        self._header = {"version": VERSION, "job": digest(job)}

    def is_of_this_job(self) -> bool:
        return next(self._records(), None) == self._header

    def replay(self, pending: Iterator[Task], skip: Callable[[Task, Shares], None]) -> Iterator[Task]:
        """Calls `skip` for each task that a killed job did, with its result. Returns the tasks that are left."""
        records, kept = list(self._records()), list[dict[str, Any]]()
        synced = max(record.get("synced", 0) for record in records)
        for entry, task in zip((record for record in records if "task" in record), pending, strict=False):
            survived = len(kept) < synced or entry["boot"] == self._boot
            if not survived or entry["task"] != digest(task):
                pending = chain([task], pending)
                break
            kept.append(entry)
            skip(task, {Checksum(end, tuple(places)): share for end, places, share in entry["shares"]})
        self.begin(*kept, {"synced": min(synced, len(kept))})
        return pending

    def _records(self) -> Iterator[dict[str, Any]]:
        """Up to the first line that is torn or damaged."""
        with contextlib.suppress(OSError, ValueError):
            for line in self._path.read_bytes().splitlines(keepends=True):
                record = json.loads(line.partition(b" ")[2])
                if line != _line(record):
                    return
                yield record

    def begin(self, *kept: dict[str, Any]) -> None:
        """Forget all else, before any of its bytes is written over."""
        existed = self._path.exists()
        self._path.write_bytes(b"".join(map(_line, (self._header, *kept))))
        if existed:
            kernel.sync(self._path)

    def note_done(self, task: Task, shares: Shares) -> None:
        listed = [(*checksum, share) for checksum, share in shares.items()]
        self._append({"task": digest(task), "boot": self._boot, "shares": listed})

    def note_synced(self, tasks: int) -> None:
        self._append({"synced": tasks})

    def _append(self, record: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            file.write(_line(record))
