"""A store: a file system that fsspec reaches, with only the calls that we make, each tried again if it fails."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import secrets
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ckptlab.errors import StoreError
from ckptlab.storage.remote.faults import ShortReadError, attempt
from ckptlab.storage.remote.ranges import Ranges
from ckptlab.storage.urls import address, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
R = TypeVar("R")
REQUESTS_AT_ONCE = 16
EXACT_READS = {"hf": {"cache_type": "none"}}  # by protocol; the Hub's driver would read 5 MiB ahead
VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created")  # the best first


class ObjectInfo(NamedTuple):
    size: int
    version: str | None  # changes when the object does


Listing = dict[str, "ObjectInfo | Listing | None"]  # by name; None is a folder that is not listed yet


def at_once(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `call` of each item, with several requests in flight."""
    items = list(items)
    if len(items) < 2:
        return list(map(call, items))
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "ckptlab-request")
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Store:
    """For any driver. With no multipart calls, an upload's parts are objects of their own until they are joined."""

    checks_reads = False  # whether a read fails if the object has changed
    joins_parts = False  # whether the server does, so that no bytes pass through the caller

    def __init__(self, fs: AbstractFileSystem, url: str, path: str, options: Mapping[str, Any]) -> None:
        """`path` is the driver's spelling of `url`."""
        self.fs, self.url, self.path, self.options = fs, url, path, options
        self.cache, self._token = Ranges(), secrets.token_hex(8)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (type(self), self._token, _Ignored((self.fs, self.url, self.path, self.options)))

    def __repr__(self) -> str:
        return f"<store of {self.name(self.path)}>"

    def name(self, path: str) -> str:
        """Return a path as the user spells it, without credentials."""
        url, root = without_secrets(self.url).rstrip("/"), without_secrets(self.path)
        if root and url.endswith(root):
            return url.removesuffix(root) + without_secrets(path)
        return without_secrets(self.fs.unstrip_protocol(path))

    def address(self, path: str) -> str:
        return address(self.url if "::" in self.url else self.name(path))

    def call(self, path: str, verb: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return attempt(lambda: function(*args, **kwargs), self.name(path), verb, self.options)

    # Reading

    def look_up(self, path: str) -> ObjectInfo | Listing | None:
        """Return what stands at `path`, as a listing gives it."""
        return self.stat(path)

    def stat(self, path: str) -> ObjectInfo | None:
        self.fs.invalidate_cache(path)
        return _entry(self.call(path, "read", self.fs.info, path))

    def listing(self, path: str, deep: bool) -> Listing:
        """List a folder. `deep` says that subfolders will be wanted too, if they come at no cost."""
        self.fs.invalidate_cache(path)
        infos = self.call(path, "listed", self.fs.ls, path, detail=True)
        named = {info["name"].rstrip("/"): info for info in infos}
        return {posixpath.basename(child): _entry(info) for child, info in named.items() if child != path}

    def fetch(self, path: str, version: str | None, start: int, buffer: memoryview) -> None:
        """Make one ranged request."""

        def read() -> None:
            if (count := self._read(path, version, start, buffer)) != len(buffer):
                raise ShortReadError(f"{count:,} bytes came of the {len(buffer):,} from byte {start:,}")

        self.call(path, "read", read)

    def _read(self, path: str, version: str | None, start: int, buffer: memoryview) -> int:
        options = EXACT_READS.get(self.url.partition("://")[0], {})
        data = self.fs.cat_file(path, start=start, end=start + len(buffer), **options)
        if len(data) == len(buffer):
            buffer[:] = data
        return len(data)

    # Writing

    def objects(self, path: str) -> list[str]:
        """List every object at or below `path`."""
        self.fs.invalidate_cache()
        return self.call(path, "listed", self.fs.find, path)

    def get(self, path: str) -> bytes:
        self.fs.invalidate_cache(path)
        return self.call(path, "read", self.fs.cat_file, path)

    def put(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self.call(path, "written", self.fs.pipe_file, path, data)

    def stream(self, path: str, chunks: Callable[[], Iterable[bytes]]) -> None:
        """Write an object, which appears only once it is whole. `chunks` is called for each try."""

        def write() -> None:
            file = self.fs.open(path, "wb", autocommit=False)
            try:
                for chunk in chunks():
                    file.write(chunk)
                file.close()
            except BaseException:
                file.discard()
                raise
            file.commit()

        self._make_parent(path)
        self.call(path, "written", write)

    def copy(self, source: str, path: str) -> None:
        self._make_parent(path)
        self.call(path, "written", self.fs.cp_file, source, path)

    def remove(self, paths: Iterable[str]) -> None:
        at_once(lambda path: self.call(path, "removed", self._remove, path), paths)

    def _remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # `exists` would take any fault for absence
            self.fs.rm_file(path)

    def remove_folder(self, path: str) -> None:
        self.remove(self.objects(path))
        if self.call(path, "removed", self.fs.isdir, path):  # some stores have real folders
            self.call(path, "removed", self.fs.rm, path, recursive=True)

    def _make_parent(self, path: str) -> None:
        if not self.fs.async_impl:  # those that are asynchronous are flat, and might make a bucket
            self.call(path, "written", self.fs.makedirs, posixpath.dirname(path), exist_ok=True)

    # Uploads

    def begin_upload(self, path: str, scratch: str) -> str:
        """Start an upload, and return its id. What it leaves under the folder `scratch` is the caller's to remove."""
        return f"{scratch}/{secrets.token_hex(8)}"

    def has_upload(self, path: str, upload: str) -> bool:
        return True

    def put_part(self, path: str, upload: str, number: int, data: memoryview) -> str:
        """Upload a part, and return its receipt. Parts are numbered from 1."""
        self.put(f"{upload}/{number}", bytes(data))
        return str(zlib.crc32(data))

    def complete(self, path: str, upload: str, receipts: Sequence[str]) -> None:
        def part(number: int, receipt: str) -> bytes:
            if str(zlib.crc32(data := self.get(f"{upload}/{number}"))) != receipt:
                raise StoreError(f"A part of {self.name(path)} has changed since it was written. Run the job again.")
            return data

        self.stream(path, lambda: (part(*numbered) for numbered in enumerate(receipts, 1)))

    def abort(self, folder: str, known: Iterable[tuple[str, str]], paths: Collection[str]) -> None:
        """Drop these unfinished uploads, each a (path, id), and any others to `paths`, which lie below `folder`."""


def _entry(info: Mapping[str, Any]) -> ObjectInfo | None:
    if info["type"] == "directory":
        return None
    if info.get("size") is None:
        raise StoreError(f"The server does not give the size of {without_secrets(info['name'])}. Download it first.")
    version = next((info[key] for key in VERSION_KEYS if info.get(key) is not None), None)
    version = version.timestamp() if isinstance(version, datetime) else version
    return ObjectInfo(int(info["size"]), None if version is None else str(version).strip('"'))


class _Ignored:
    """An argument that takes no part in a cache's key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


@functools.lru_cache(4)
def _revived(kind: type[Store], token: str, arguments: _Ignored) -> Store:
    """Unpickle a store. On a worker, the tasks of one job share one, and so its cache."""
    return kind(*arguments.value)
