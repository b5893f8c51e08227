"""Output in an object store. Each file is a multipart upload, and each task one part of it.

Nothing shows until an upload is completed. There is no rename, so the files that seal the output come last. What
must be whole before it may take its place is completed aside, and copied from there by the server: the seals of an
output that will be checked, and every file of one that goes into a folder with other files.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ckptlab.basics.units import format_bytes
from ckptlab.errors import CkptlabError, PathNotFoundError
from ckptlab.storage.buffers import reused
from ckptlab.storage.folders import Folder
from ckptlab.storage.remote.store import Store, at_once
from ckptlab.storage.sinks.base import (
    WORKSPACE,
    Call,
    Log,
    OutputLayout,
    Range,
    Receipts,
    RunCalls,
    Sink,
    already_exists,
    require_inside,
    require_size,
    unlike,
)
from ckptlab.storage.sinks.handover import INCOMING, RECORD, Handover, unfinished
from ckptlab.storage.sinks.lease import Lease, ObjectLog, read_if_there
from ckptlab.storage.sinks.protected import Protected

VERSION = 1
# https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
LEAST_PART_BYTES, MOST_PART_BYTES, MOST_PARTS = 5 * 2**20, 5 * 2**30, 10_000


class _Part(Range):
    def __init__(self, offset: int, count: int) -> None:
        self.data, self._offset, self._filled = reused("output", count), offset, 0

    def write(self, data: bytes | memoryview) -> None:
        self.data[self._filled : self._filled + len(data)] = np.frombuffer(data, np.uint8)
        self._filled += len(data)

    def patch(self, offset: int, data: bytes) -> None:
        for at, byte in enumerate(data, offset - self._offset):
            if 0 <= at < len(self.data):
                self.data[at] = byte


class Upload(NamedTuple):
    store: Store
    path: str
    id: str

    @contextlib.contextmanager
    def open(self, number: int, offset: int, count: int) -> Iterator[Range]:
        yield (part := _Part(offset, count))
        if not part.is_withheld:
            part.receipt = self.store.put_part(self.path, self.id, number, part.data.data)


class ObjectSink(Sink):
    is_seekable = syncs = False

    def __init__(self, store: Store, protect: Protected, *, overwrite: bool = False) -> None:
        self._store, self._root, self._overwrite = store, store.path, overwrite
        self.out, self._workspace = store.name(store.path), f"{store.path}/{WORKSPACE}"
        self._record, self._incoming = f"{self._workspace}/uploads.json", self._path(INCOMING)
        log = ObjectLog(store, f"{self._workspace}/journal")
        self.journal: Log = log
        self._lease = Lease(store, f"{self._workspace}/lease", self.out, log)
        self._layout, self._handover = OutputLayout({}), f"{self._incoming}/{RECORD}"
        protect.guard(store.address(store.path))
        self._survey()
        if not self._needs_tidying:
            self._require_free()

    def _survey(self) -> None:
        """Tell the files that were there from what a killed job had completed."""
        try:
            record = json.loads(read_if_there(self._store, self._record))
        except ValueError:
            record = {}
        left: dict[str, Any] = record["uploads"] if record.get("version") == VERSION else {}
        self._uploads = {name: Upload(self._store, path, id) for name, (_, path, id) in left.items()}
        self._sizes = {name: size for name, (size, _, _) in left.items()}
        found = {path for path in self._store.objects(self._root) if not path.endswith("/")}
        if self._root in found:
            raise unlike(self.out, "file")
        there = {path for path in found if not path.startswith((f"{self._workspace}/", f"{self._incoming}/"))}
        is_whole = all(self._path(name) in there for name in left)
        self._earlier = there if is_whole else there - {upload.path for upload in self._uploads.values()}
        self._is_handing_over = self._handover in found
        self._needs_tidying = is_whole and found != there

    def _require_free(self) -> None:
        if (self._earlier or self._is_handing_over) and not self._overwrite:
            raise already_exists(self.out)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def place(self, name: str) -> str:
        return f"{self.out}/{name}"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleaning, self._lease.held():
            cleaning.callback(self._clear)
            if self._overwrite:  # nothing shows whether the files to replace have been written again since
                self._finish_handover()
            self._survey()
            self._require_free()
            yield

    def _clear(self) -> None:
        """Remove what the job left. If the store is out of reach, the next job on this output does so."""
        with contextlib.suppress(CkptlabError):
            self._lease.require()
            if not read_if_there(self._store, self._handover):  # or the incoming output is the only whole one
                self._drop_uploads()
                self._store.remove([self._record])
                self._store.remove_folder(self._workspace)

    def _drop_uploads(self) -> None:
        uploads = self._uploads.values()
        ours = {*self._paths().values(), *(upload.path for upload in uploads)}
        self._store.abort(self._root, [(upload.path, upload.id) for upload in uploads], ours)
        completed = {upload.path for upload in uploads}.intersection(self._store.objects(self._root))
        self._store.remove(completed - self._earlier)
        self._store.remove_folder(self._incoming)
        self._uploads = {}

    @property
    def _aside(self) -> str:
        return self._incoming if self._earlier else f"{self._workspace}/output"

    def _paths(self) -> dict[str, str]:
        layout = self._layout
        aside = layout.sizes if self._earlier else layout.seals if layout.is_checked else ()
        return {name: f"{self._aside}/{name}" if name in aside else self._path(name) for name in layout.sizes}

    def admit(self, layout: OutputLayout) -> None:
        require_inside(self.out, layout.names)
        self._layout = layout
        if self._earlier:
            self._plan_handover()

    def _plan_handover(self) -> Handover:
        layout, there = self._layout, [path.removeprefix(self._path("")) for path in self._earlier]
        for kind, files, below in (("file", there, layout.names), ("folder", layout.names, there)):
            if both := {str(folder) for name in below for folder in PurePosixPath(name).parents}.intersection(files):
                raise unlike(self.place(min(both)), kind)
        return Handover.planned(layout, Folder(self._store, [self._root]))

    def is_begun(self) -> bool:
        uploads = self._uploads
        same = self._sizes == self._layout.sizes and {name: one.path for name, one in uploads.items()} == self._paths()
        return same and all(at_once(lambda one: self._store.has_upload(one.path, one.id), uploads.values()))

    def begin(self) -> None:
        layout, paths = self._layout, self._paths()
        for name, size in layout.sizes.items():
            if self.least_bytes(size) > MOST_PART_BYTES:
                raise CkptlabError(
                    f"{self.place(name)} would be {format_bytes(size)}, too much for one object. Shard it."
                )
        self._drop_uploads()
        self._store.remove_folder(self._aside)
        ids = at_once(lambda path: self._store.begin_upload(path, f"{self._workspace}/parts"), paths.values())
        self._uploads = {name: Upload(self._store, paths[name], id) for name, id in zip(paths, ids, strict=True)}
        uploads = {name: (layout.sizes[name], one.path, one.id) for name, one in self._uploads.items()}
        self._store.put(self._record, json.dumps({"version": VERSION, "uploads": uploads}).encode())

    def least_bytes(self, size: int) -> int:
        return max(LEAST_PART_BYTES, -(-size // MOST_PARTS))

    def target(self, name: str) -> Upload:
        self._lease.require(ask=False)
        return self._uploads[name]

    def witness(self) -> Call:
        return functools.partial(_require_same_store, self._store, self._lease.path, self._lease.token, self.out)

    def assemble(self, receipts: Receipts, on_workers: RunCalls) -> Folder:
        self._lease.require()
        seals = self._layout.seals
        rest = [name for name in self._uploads if name not in seals]
        for names in (rest, *([seal] for seal in seals)):
            uploads = ((self._uploads[name], receipts.get(name, [])) for name in names)
            calls = [functools.partial(self._store.complete, one.path, one.id, parts) for one, parts in uploads]
            if self._store.joins_parts:
                at_once(lambda call: call(), calls)
            else:
                on_workers(calls)
            at_once(lambda name: require_stored(self._store, self._uploads[name].path, self._layout.sizes[name]), names)
        folders = dict.fromkeys(self._root if self._is_in_place(name) else self._aside for name in self._uploads)
        return Folder(self._store, sorted(folders), folders)

    def _is_in_place(self, name: str) -> bool:
        return self._uploads[name].path == self._path(name)

    def _copy_in(self, name: str, folder: str) -> None:
        self._store.copy(f"{folder}/{name}", self._path(name))
        require_stored(self._store, self._path(name), _size(self._store, f"{folder}/{name}") or 0)

    def commit(self) -> None:
        self._lease.require()
        if self._earlier:
            self._store.put(self._handover, record := self._plan_handover().encoded())
            require_stored(self._store, self._handover, len(record))
            self._finish_handover()
        else:
            for seal in (name for name in self._layout.seals if not self._is_in_place(name)):
                # From here on, a failure must remove the copy too.
                self._uploads[seal] = self._uploads[seal]._replace(path=self._path(seal))
                self._copy_in(seal, self._aside)
        self._uploads = {}

    def _finish_handover(self) -> None:
        """Do what the record in the incoming folder says. It is safe to repeat, from wherever it was stopped."""
        if not (record := read_if_there(self._store, self._handover)):
            return
        stale, files, seals = Handover.decoded(record, self.out)
        if not {f"{self._incoming}/{name}" for name in (*files, *seals)} <= {*self._store.objects(self._incoming)}:
            raise CkptlabError(f"{self.place(INCOMING)} has lost files. Remove it, and run the job again.")
        try:
            for names in (seals, [*stale, *files]):
                self._store.remove(map(self._path, names))
            for names in (files, *([seal] for seal in seals)):
                at_once(lambda name: self._copy_in(name, self._incoming), names)
            self._store.remove([self._handover])
        except CkptlabError as error:
            raise unfinished(self.out, error) from None


def _size(store: Store, path: str) -> int | None:
    with contextlib.suppress(PathNotFoundError):
        return entry.size if (entry := store.stat(path)) else None
    return None


def require_stored(store: Store, path: str, size: int) -> None:
    require_size(store.name(path), _size(store, path), size)


def _require_same_store(store: Store, lease: str, token: bytes, out: str) -> None:
    if not read_if_there(store, lease).startswith(token):
        raise CkptlabError(f"{out} is not the same place there.", out)
