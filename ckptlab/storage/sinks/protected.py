"""Keeping output away from its source."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.storage.urls import is_url


@dataclass(frozen=True)
class Protected:
    """The addresses of a source. No output may be one of them, hold one, or lie inside one of the folders."""

    folders: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    @classmethod
    def union(cls, sources: Iterable[Protected]) -> Protected:
        sources = list(sources)
        return cls(sum((one.folders for one in sources), ()), sum((one.files for one in sources), ()))

    def guard(self, out: str) -> None:
        real = _spellings(out)[-1]
        for folder in self.folders:
            if _is_within(real, _spellings(folder)[-1]):
                raise CkptlabError(
                    f"{out} is inside the source {folder}, which is never changed. Choose a place outside it."
                )
        for path in (*self.folders, *self.files) if is_url(out) or os.path.lexists(out) else ():
            if any(_is_within(spelling, real) for spelling in _spellings(path)):
                raise CkptlabError(
                    f"{out} is or holds the source {path}, which is never changed. Choose another place."
                )


def _spellings(path: str) -> list[str]:
    """A link and, last, its target: the Hugging Face cache keeps them apart."""
    if is_url(path):
        return [path]
    return [str(Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))), os.path.realpath(path)]


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
