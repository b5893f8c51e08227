"""From what a user names as the output to its sink; and small outputs, such as reports, written whole."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptlab.basics.options import FLAG, check_fields, kind, option
from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import PathLike
from ckptlab.storage.remote.drivers import store_at
from ckptlab.storage.remote.store import Store
from ckptlab.storage.sinks.base import FindStale, OutputLayout, Sink, already_exists, unlike
from ckptlab.storage.sinks.local import LocalSink
from ckptlab.storage.sinks.objects import LEAST_PART_BYTES, ObjectSink, require_stored
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import is_url, protocol_of, without_secrets

Content = bytes | Iterable[bytes]
READ_ONLY = ("hf", "http", "https")  # on the Hub each part would be a commit, kept for ever
# The driver checks these, since our own refusal would print them.
SECRETS = kind("a dict", lambda _: True, "json", action="append", type=str, metavar="KEY=VALUE")


@dataclass(frozen=True, repr=False)
class Output:
    """As a user names it."""

    path: PathLike
    overwrite: bool = option(FLAG, "Replace an earlier output. Other files stay.", False)
    sync: bool = option(
        FLAG, "Wait until the output is on the disk.", True, flag="--no-sync", label="Wait for the disk", rare=True
    )
    storage_options: Mapping[str, Any] | None = option(
        SECRETS, "Settings for a URL's driver, such as `endpoint_url`.", flag="--storage-option", rare=True
    )
    source_store: Store | None = None  # lends its options to a URL of its own protocol

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise CkptlabError(f"{self.path!r} is not a path. Give a place on a disk, or a URL.", self.path)
        check_fields(self, without_secrets(str(self.path)))

    def sink(self, protect: Protected) -> Sink:
        if is_url(self.path):
            return ObjectSink(self._store(), protect, overwrite=self.overwrite)
        return LocalSink(self.path, protect, overwrite=self.overwrite, sync=self.sync)

    def _store(self) -> Store:
        url = str(self.path)
        shown, parts = without_secrets(url), url.partition("://")[2].strip("/").split("/")
        if protocol_of(url) in READ_ONLY or "::" in url:
            raise CkptlabError(f"{shown} cannot be written to. Write to a disk or an object store, and upload that.")
        if {"", ".", ".."}.intersection(parts) or (len(parts) < 2 and protocol_of(url) != "memory"):
            raise CkptlabError(f"{shown} is no plain path inside a bucket. Give one such as s3://bucket/merged.", shown)
        return store_at(url, self.options_for(url))

    def options_for(self, path: PathLike) -> Mapping[str, Any] | None:
        """Return the storage options for the output, or for another path that its job names."""
        url, source = str(path), self.source_store
        if self.storage_options is not None and (not is_url(self.path) or _same_driver(url, str(self.path))):
            return self.storage_options
        return source.options if source and _same_driver(url, source.url) else None

    def require_room_for_file(self, protect: Protected) -> None:
        """Refuse a place that is taken, or that belongs to a source."""
        if not is_url(self.path):
            LocalSink(self.path, protect, overwrite=self.overwrite, is_file=True)
            return
        store = self._store()
        out, there = store.name(store.path), store.objects(store.path)
        protect.guard(store.address(store.path))
        if there and there != [store.path]:
            raise unlike(out, "folder")
        if there and not self.overwrite:
            raise already_exists(out)

    def write_file(self, content: Content, protect: Protected) -> Path | str:
        if not is_url(self.path):
            return _write(LocalSink(self.path, protect, overwrite=self.overwrite, is_file=True), {"file": content})
        self.require_room_for_file(protect)
        store = self._store()
        with tempfile.SpooledTemporaryFile(LEAST_PART_BYTES) as held:  # a further try needs the bytes again

            def chunks() -> Iterator[bytes]:
                held.seek(0)
                return iter(functools.partial(held.read, LEAST_PART_BYTES), b"")

            size = sum(map(held.write, _parts(content)))
            store.stream(store.path, chunks)
        require_stored(store, store.path, size)
        return store.name(store.path)

    def write_folder(self, files: Mapping[str, Content], protect: Protected, find_stale: FindStale) -> Path | str:
        """Write small files as one folder, which the last of them seals."""
        return _write(self.sink(protect), files, find_stale)


def _same_driver(a: str, b: str) -> bool:
    return protocol_of(a) == protocol_of(b) and "::" not in a + b


def _write(sink: Sink, files: Mapping[str, Content], find_stale: FindStale | None = None) -> Path | str:
    sizes = dict.fromkeys(files, 0)  # they grow as the files are made
    receipts: dict[str, list[str]] = {name: [] for name in files}
    with sink.claimed():
        sink.admit(OutputLayout(sizes, list(files)[-1:], find_stale=find_stale))
        sink.begin()
        for name, content in files.items():
            for number, data in enumerate(_parts(content), 1):
                with sink.target(name).open(number, sizes[name], len(data)) as part:
                    part.write(data)
                sizes[name] += len(data)
                receipts[name].append(part.receipt)
        sink.flush()
        sink.assemble(receipts, lambda calls: [call() for call in calls])
        sink.commit()
    return sink.out


def _parts(content: Content) -> Iterator[bytes]:
    """Group the chunks into parts. Each but the last is large enough for a multipart upload."""
    held = bytearray()
    for chunk in [content] if isinstance(content, bytes) else content:
        held += chunk
        if len(held) >= LEAST_PART_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)
