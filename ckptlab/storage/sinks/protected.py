"""Keeping output away from its source."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckptlab.errors import CkptlabError
from ckptlab.storage.urls import is_url

Identity = tuple[int, int] | str


@dataclass(frozen=True)
class Protected:
    """The addresses of a source. No output may be one of them, hold one, or lie inside one of the folders."""

    folders: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    @classmethod
    def union(cls, sources: Iterable[Protected]) -> Protected:
        sources = list(sources)
        return cls(sum((one.folders for one in sources), ()), sum((one.files for one in sources), ()))

    def folder_outside(self) -> str:
        """Return the working folder; or, if that is read-only or inside a source, the home folder or a new one."""
        for folder in (os.getcwd(), os.path.expanduser("~")):
            with contextlib.suppress(CkptlabError):
                Protected(self.folders).guard(os.path.join(folder, "ckptlab-output"))
                if os.access(folder, os.W_OK):
                    return folder
        return tempfile.mkdtemp(prefix="ckptlab-")

    def guard(self, *outs: str) -> None:
        """Refuse to write or remove any of these files and folders if a source would change."""
        folders = {_identity(_real(folder)): folder for folder in self.folders}
        for place, out in _with_parents((_real(out), out) for out in outs):
            if folder := folders.get(_identity(place)):
                cause = f"{out} is inside the source {folder}, which is never changed"
                raise CkptlabError(f"{cause}. Choose a place outside it.", out)
        there = {_identity(_real(out)): out for out in outs if is_url(out) or os.path.lexists(out)}
        sources = (*self.folders, *self.files) if there else ()
        for place, source in _with_parents((spelling, one) for one in sources for spelling in _spellings(one)):
            if holder := there.get(_identity(place)):
                cause = f"{holder} is or holds the source {source}, which is never changed"
                raise CkptlabError(f"{cause}. Choose another place.", holder)


def _real(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _spellings(path: str) -> list[str]:
    """Return a link and its target: the Hugging Face cache keeps them apart."""
    return [path] if is_url(path) else [os.path.join(_real(os.path.dirname(path)), os.path.basename(path)), _real(path)]


def _with_parents(paths: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yield each path and each folder above it, once, with the label that came with the path."""
    seen = set()
    for path, label in paths:
        while path and path not in seen:
            seen.add(path)
            yield path, label
            path = os.path.dirname(path)


def _identity(path: str) -> Identity:
    """Return what is the same for a place however it is reached, as through a second mount."""
    try:
        stat = None if is_url(path) else os.lstat(path)
    except OSError:
        return path
    return (stat.st_dev, stat.st_ino) if stat and stat.st_ino else path  # some file systems number nothing
