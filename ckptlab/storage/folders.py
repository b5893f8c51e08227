"""Listing folders. Several per-node folders can stand as one."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ckptlab.errors import CkptlabError, DamagedError, PathNotFoundError, unless_unreadable
from ckptlab.storage.files import File, reading_errors
from ckptlab.storage.remote.drivers import store_at
from ckptlab.storage.remote.hub import HubModel
from ckptlab.storage.remote.store import Listing, ObjectInfo, Store
from ckptlab.storage.urls import is_url, local_path, protocol_of, without_secrets

PathLike = str | os.PathLike[str]
LITTER = re.compile(
    r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX|__pycache__|\.ipynb_checkpoints|\.git|\.cache|\.ckptlab-partial"
)


def natural_key(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts `step9` before `step10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)([0-9]{0,30})", name)]


class Folder:
    def __init__(
        self, store: Store | None, paths: Sequence[str], known: Mapping[str, Listing | None] | None = None
    ) -> None:
        """`known` has the paths that were reached from above, with what an earlier listing told of them."""
        self.store, self.paths, self._known = store, tuple(paths), known or {}

    @property
    def name(self) -> str:
        return posixpath.basename(self.paths[0])

    @property
    def is_local(self) -> bool:
        return self.store is None

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(map(self.store.address, self.paths)) if self.store else self.paths

    @cached_property
    def parent(self) -> Folder:
        return Folder(self.store, list(dict.fromkeys(posixpath.dirname(path) for path in self.paths)))

    @property
    def files(self) -> Mapping[str, File]:
        return self._listing[0]

    @property
    def folders(self) -> Mapping[str, Folder]:
        return self._listing[1]

    @property
    def siblings(self) -> Mapping[str, File]:
        """The files beside this folder; none if its parent is closed to us."""
        with unless_unreadable():
            if self.is_local or "/" in self.paths[0].strip("/"):  # above a bucket there are only buckets
                return self.parent.files
        return {}

    def __str__(self) -> str:
        return self.store.name(self.paths[0]) if self.store else self.paths[0]

    def matching(self, pattern: re.Pattern[str]) -> list[tuple[re.Match[str], File]]:
        return [(match, file) for name, file in self.files.items() if (match := pattern.fullmatch(name))]

    def find(self, relative: str, named_in: File | None = None) -> File | None:
        """Return the file at a path that `named_in` gives. A path that leaves this folder is refused."""
        *parents, name = parts = posixpath.normpath(relative).split("/")
        if ".." in parts or relative.startswith("/"):
            raise DamagedError(
                f"{named_in or self} names {relative!r}, which is outside the checkpoint's folder. "
                "Put that file in the folder and name it there."
            )
        folder = self
        for part in parents:
            if part not in folder.folders:
                return None
            folder = folder.folders[part]
        return folder.files.get(name)

    def walk(self, depth: int = 4, *, listed_only: bool = False) -> Iterator[File]:
        """Yield every file below, or those that cost no more listing. The depth is bounded, as links can loop."""
        if listed_only and "_listing" not in vars(self) and not any(self._known.values()):
            return
        yield from self.files.values()
        for folder in self.folders.values() if depth else ():
            yield from folder.walk(depth - 1, listed_only=listed_only)

    def without(self, paths: Collection[str]) -> Folder:
        """Return this folder as it would be listed once these files, and the folders that they empty, are gone."""
        rest, folders = Folder(self.store, self.paths), dict(self.folders)
        for name in folders.keys() & {path.partition("/")[0] for path in paths}:
            child = folders[name].without({path.partition("/")[2] for path in paths if path.startswith(f"{name}/")})
            folders[name], child.parent = child, rest
            if not any(child._listing):
                del folders[name]
        rest._listing = {name: file for name, file in self.files.items() if name not in paths}, folders
        return rest

    def relative(self, file: File) -> str | None:
        inside = (path.rstrip("/") + "/" for path in self.paths)
        return next((file.path.removeprefix(prefix) for prefix in inside if file.path.startswith(prefix)), None)

    @cached_property
    def _listing(self) -> tuple[dict[str, File], dict[str, Folder]]:
        files: dict[str, File] = {}
        folders: dict[str, dict[str, Listing | None]] = {}
        for path in self.paths:
            for name, found in self._entries(path):
                if LITTER.fullmatch(name):
                    continue
                if isinstance(found, File):
                    files.setdefault(name, found)
                else:
                    folders.setdefault(name, {})[posixpath.join(path, name)] = found
        return (
            {name: files[name] for name in sorted(files, key=natural_key)},
            {name: self._child(folders[name]) for name in sorted(folders, key=natural_key)},
        )

    def _child(self, listings: Mapping[str, Listing | None]) -> Folder:
        child = Folder(self.store, list(listings), listings)
        if len(listings) == len(self.paths):
            child.parent = self
        return child

    def _entries(self, path: str) -> list[tuple[str, File | Listing | None]]:
        """List each child's name, with its file; or for a folder, what is known of its contents."""
        if self.store is None:
            with reading_errors(path), os.scandir(path) as entries:
                usable = (entry for entry in entries if entry.is_dir() or entry.is_file())
                return [(one.name, None if one.is_dir() else File.local(one.path, one.stat())) for one in usable]
        if (listing := self._known.get(path)) is None:
            listing = self.store.listing(path, deep=path in self._known)
        return [
            (name, File(self.store, posixpath.join(path, name), *found) if isinstance(found, ObjectInfo) else found)
            for name, found in listing.items()
        ]


def locate(
    path: PathLike | Sequence[PathLike], storage_options: Mapping[str, Any] | None = None
) -> tuple[Folder, File | None]:
    """Return the folder that `path` names, or the file that it names and its folder."""
    given = list(path) if isinstance(path, list | tuple) else [path]
    if not given or not all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in given):
        shown = without_secrets(repr(path))
        raise CkptlabError(f"{shown} is not a path. Give a checkpoint's folder or file, or a list of folders.", shown)
    paths = [os.fspath(one) for one in given]  # type: ignore[arg-type]
    if len({protocol_of(one) if is_url(one) else None for one in paths}) > 1:
        raise CkptlabError(f"{without_secrets(repr(paths))} are not all in one store. Copy them to one place.")
    return _remote(paths, storage_options) if is_url(paths[0]) else _local(paths)


def _local(given: Sequence[str]) -> tuple[Folder, File | None]:
    paths = [local_path(one) for one in given]
    for one, path in zip(given, paths, strict=True):
        if not os.path.exists(path):
            advice = "Give a checkpoint's folder or one of its files."
            advice += f" For a model on the Hugging Face Hub, write hf://{one}." * bool(
                "/" in one and HubModel.named(one)
            )
            raise PathNotFoundError(f"{one} does not exist. {advice}", one)
    if len(paths) > 1 or os.path.isdir(paths[0]):
        return Folder(None, paths), None
    with reading_errors(paths[0]):
        return Folder(None, [posixpath.dirname(paths[0])]), File.local(paths[0], os.stat(paths[0]))


def _remote(urls: Sequence[str], options: Mapping[str, Any] | None) -> tuple[Folder, File | None]:
    stores = [store_at(url, options) for url in urls]
    store, found = stores[0], {one.path: stores[0].look_up(one.path) for one in stores}
    if len(found) == 1 and isinstance(entry := found[store.path], ObjectInfo):
        return Folder(store, [posixpath.dirname(store.path)]), File(store, store.path, *entry)
    return Folder(
        store, list(found), {path: one if isinstance(one, dict) else None for path, one in found.items()}
    ), None
