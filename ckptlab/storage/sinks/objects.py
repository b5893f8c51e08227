"""Output in an object store. Each file is a multipart upload, and each task one part of it.

Nothing shows until an upload is completed. There is no rename, so the files that seal the output come last. What
must be whole before it may take its place is completed in the workspace, and copied from there by the server: the
seals of an output that will be checked, and every file of one that replaces another.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.units import format_bytes
from ckptlab.errors import CkptlabError
from ckptlab.storage.buffers import reused
from ckptlab.storage.folders import Folder
from ckptlab.storage.remote.store import Store, at_once
from ckptlab.storage.sinks.base import Bytes, Call, Layout, Log, Range, Receipts, already_exists, require_inside
from ckptlab.storage.sinks.lease import Lease, ObjectLog, read_if_there
from ckptlab.storage.sinks.protected import Protected

VERSION = 1
WORKSPACE = ".ckptlab-partial"  # inside the output, as a policy may allow no more than its prefix
# https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
LEAST_PART_BYTES, MOST_PART_BYTES, MOST_PARTS = 5 * 2**20, 5 * 2**30, 10_000


class _Part(Range):
    def __init__(self, offset: int, count: int) -> None:
        self.data, self._offset, self._filled = reused("output", count), offset, 0

    @contextlib.contextmanager
    def room(self, count: int) -> Iterator[Bytes]:
        yield self.data[self._filled : self._filled + count]
        self._filled += count

    def write(self, data: bytes | memoryview) -> None:
        with self.room(len(data)) as room:
            room.data[:] = data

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


class ObjectSink:
    is_seekable = syncs = False

    def __init__(self, store: Store, protect: Protected, *, overwrite: bool = False) -> None:
        self._store, self._root, self._overwrite = store, store.path, overwrite
        self.out, self._workspace = store.name(store.path), f"{store.path}/{WORKSPACE}"
        self._aside, self._record = f"{self._workspace}/output", f"{self._workspace}/uploads.json"
        log = ObjectLog(store, f"{self._workspace}/journal")
        self.journal: Log = log
        self._lease = Lease(store, f"{self._workspace}/lease", self.out, log)
        self._layout, self._is_replacing = Layout({}), False
        protect.guard(store.address(store.path))
        self._survey()

    def _survey(self) -> None:
        """Tell an earlier output from what a killed job had completed."""
        try:
            record = json.loads(read_if_there(self._store, self._record))
        except ValueError:
            record = {}
        left: dict[str, Any] = record["uploads"] if record.get("version") == VERSION else {}
        self._uploads = {name: Upload(self._store, path, id) for name, (_, path, id) in left.items()}
        self._sizes = {name: size for name, (size, _, _) in left.items()}
        there = {path for path in self._store.objects(self._root) if not path.startswith(f"{self._workspace}/")}
        if self._root in there:
            raise CkptlabError(f"{self.out} is a file, unlike the output. Choose another name.")
        there = {path for path in there if not path.endswith("/")}
        is_whole = all(self._path(name) in there for name in left)
        self._earlier = there if is_whole else there - {upload.path for upload in self._uploads.values()}
        if self._earlier and not self._overwrite:
            raise already_exists(self.out)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def place(self, name: str) -> str:
        return f"{self.out}/{name}"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleaning, self._lease.held():
            cleaning.callback(self._clear)
            self._survey()
            yield

    def _clear(self) -> None:
        """If the store is out of reach, the next job on this output finds what is left."""
        if self._is_replacing:
            return  # the earlier output is gone, and the only whole copy of the new one is in the workspace
        with contextlib.suppress(CkptlabError):
            self._lease.require()
            self._drop_uploads()
            self._store.remove([self._record])
            self._store.remove_folder(self._workspace)

    def _drop_uploads(self) -> None:
        uploads = self._uploads.values()
        self._store.abort(self._root, [(upload.path, upload.id) for upload in uploads])
        completed = {upload.path for upload in uploads}.intersection(self._store.objects(self._root))
        self._store.remove(completed - self._earlier)
        self._uploads = {}

    def _paths(self, layout: Layout) -> dict[str, str]:
        aside = layout.sizes if self._earlier else layout.seals if layout.is_checked else ()
        return {name: f"{self._aside}/{name}" if name in aside else self._path(name) for name in layout.sizes}

    def holds(self, layout: Layout) -> bool:
        self._layout, uploads = layout, self._uploads
        same = self._sizes == layout.sizes and {name: one.path for name, one in uploads.items()} == self._paths(layout)
        return same and all(at_once(lambda one: self._store.has_upload(one.path, one.id), uploads.values()))

    def begin(self, layout: Layout) -> None:
        require_inside(self.out, layout.sizes)
        for name, size in layout.sizes.items():
            if self.least_bytes(size) > MOST_PART_BYTES * 0.99:  # a task may overshoot the least
                raise CkptlabError(
                    f"{self.place(name)} would be {format_bytes(size)}, too much for one object. Shard it."
                )
        self._drop_uploads()
        self._store.remove_folder(self._aside)
        self._layout, paths = layout, self._paths(layout)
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

    def link(self, name: str, to: str) -> bool:
        raise TypeError("an object store has no links")

    def put(self, name: str, offset: int, data: bytes) -> None:
        raise TypeError("an object cannot be changed")

    def outlives_its_job(self, receipt: str) -> bool:
        return True

    def flush(self, names: Iterable[str] | None = None) -> None:
        """A part is safe once the store has taken it."""

    def assemble(self, receipts: Receipts, on_workers: Callable[[Sequence[Call]], None]) -> Folder:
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
        folders = dict.fromkeys(self._root if self._is_in_place(name) else self._aside for name in self._uploads)
        return Folder(self._store, sorted(folders), folders)

    def _is_in_place(self, name: str) -> bool:
        return self._uploads[name].path == self._path(name)

    def commit(self) -> None:
        """An earlier output loses its seals first, so that no mixture of the two passes for a checkpoint."""
        self._lease.require()
        seals = [name for name in self._layout.seals if not self._is_in_place(name)]
        rest = [name for name in self._uploads if name not in seals and not self._is_in_place(name)]
        self._is_replacing = bool(self._earlier)
        self._store.remove(self._earlier.intersection(map(self._path, seals)))
        self._store.remove(self._earlier)
        for names in (rest, *([seal] for seal in seals)):
            at_once(lambda name: self._store.copy(self._uploads[name].path, self._path(name)), names)
        self._uploads, self._is_replacing = {}, False


def _require_same_store(store: Store, lease: str, token: bytes, out: str) -> None:
    if not read_if_there(store, lease).startswith(token):
        raise CkptlabError(f"{out} is not the same place there.")
