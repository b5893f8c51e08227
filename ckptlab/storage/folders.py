"""Listing folders. Several per-node folders can stand as one."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptlab.errors import CkptlabError, DamagedError, PathNotFoundError
from ckptlab.storage.files import File, reading_errors

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

PathLike = str | os.PathLike[str]
LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX|__pycache__|\.ipynb_checkpoints|\.git|\.cache")


def natural_key(name: str) -> list[tuple[str, int]]:
    """Sorts `step9` before `step10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)([0-9]{0,30})", name)]


class Folder:
    def __init__(self, fs: AbstractFileSystem | None, paths: Sequence[str]) -> None:
        self.fs, self.paths = fs, tuple(paths)

    @property
    def name(self) -> str:
        return posixpath.basename(self.paths[0])

    @property
    def is_local(self) -> bool:
        return self.fs is None

    @cached_property
    def parent(self) -> Folder:
        return Folder(self.fs, list(dict.fromkeys(posixpath.dirname(path) for path in self.paths)))

    @property
    def files(self) -> Mapping[str, File]:
        return self._listing[0]

    @property
    def folders(self) -> Mapping[str, Folder]:
        return self._listing[1]

    @property
    def siblings(self) -> Mapping[str, File]:
        """The files beside this folder; none if its parent is closed to us."""
        try:
            return self.parent.files
        except CkptlabError:
            return {}

    def __str__(self) -> str:
        return self.paths[0] if self.fs is None else self.fs.unstrip_protocol(self.paths[0])

    def matching(self, pattern: re.Pattern[str]) -> list[tuple[re.Match[str], File]]:
        return [(match, file) for name, file in self.files.items() if (match := pattern.fullmatch(name))]

    def find(self, relative: str, named_in: File | None = None) -> File | None:
        """The file at a path that `named_in` gives. A path that leaves this folder is refused."""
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

    def walk(self, depth: int = 4) -> Iterator[File]:
        """Every file below. The depth is bounded because links can form a loop."""
        yield from self.files.values()
        for folder in self.folders.values() if depth else ():
            yield from folder.walk(depth - 1)

    def relative(self, file: File) -> str | None:
        inside = (path.rstrip("/") + "/" for path in self.paths)
        return next((file.path.removeprefix(prefix) for prefix in inside if file.path.startswith(prefix)), None)

    @cached_property
    def _listing(self) -> tuple[dict[str, File], dict[str, Folder]]:
        files: dict[str, File] = {}
        folders: dict[str, list[str]] = {}
        for path in self.paths:
            with reading_errors(path):
                entries = {posixpath.basename(child): (child, file) for child, file in _entries(self.fs, path)}
            for name, (child, file) in entries.items():
                if LITTER.fullmatch(name):
                    continue
                if file is None:
                    folders.setdefault(name, []).append(child)
                else:
                    files.setdefault(name, file)
        return (
            {name: files[name] for name in sorted(files, key=natural_key)},
            {name: Folder(self.fs, folders[name]) for name in sorted(folders, key=natural_key)},
        )


def _entries(fs: AbstractFileSystem | None, path: str) -> Iterator[tuple[str, File | None]]:
    """Each child's path, with its file unless it is a folder."""
    if fs is not None:
        for info in fs.ls(path, detail=True):
            child = info["name"].rstrip("/")
            if child != path:
                yield child, None if info["type"] == "directory" else File(fs, child, info["size"])
        return
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir():
                yield entry.path, None
            elif entry.is_file():
                yield entry.path, File.local(entry.path, entry.stat())


def locate(
    path: PathLike | Sequence[PathLike], storage_options: Mapping[str, Any] | None = None
) -> tuple[Folder, File | None]:
    """The folder that `path` names, or the file that it names and its folder."""
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in paths):
        raise CkptlabError(f"{path!r} is not a path. Give a checkpoint's folder or file, or a list of folders.")
    found = [_resolve(os.fspath(one), storage_options or {}) for one in paths]  # type: ignore[arg-type]
    fs, first = found[0]
    with reading_errors(first):
        if len(found) == 1 and not (fs or os.path).isdir(first):
            file = File(fs, first, fs.size(first)) if fs else File.local(first, os.stat(first))
            return Folder(fs, [posixpath.dirname(first)]), file
    return Folder(fs, [one for _, one in found]), None


def _resolve(path: str, options: Mapping[str, Any]) -> tuple[AbstractFileSystem | None, str]:
    if "://" not in path.removeprefix("file://"):
        fs, plain = None, os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    else:
        import fsspec

        try:
            fs, plain = fsspec.core.url_to_fs(path, **options)
        except (ImportError, ValueError) as error:
            raise CkptlabError(f"{path} cannot be opened: {error}. Install its fsspec driver.") from error
    with reading_errors(path):
        if not (fs or os.path).exists(plain):
            raise PathNotFoundError(f"{path} does not exist. Give a checkpoint's folder or one of its files.")
    return fs, plain.rstrip("/") or "/"
