"""Finding the run that a path belongs to, from listings alone."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckptlab.api.scanning import STEP_NAME, folder_of, place_of
from ckptlab.errors import CkptlabError
from ckptlab.storage.containers.sniffing import TENSOR_SUFFIXES
from ckptlab.storage.folders import Folder, locate


def run_around(path: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """Return what `open_run` takes for the run that `path` is, or is a step of; None unless it has several steps."""
    with contextlib.suppress(CkptlabError):
        folder, file = locate(folder_of(path), storage_options)
        if file is None and _numbered_alike(folder):
            return path
        own = str(file or folder)
        top = folder_of(run := place_of(own)["run"])
        step = own.removeprefix(f"{top}/").partition("/")[0]
        if STEP_NAME.fullmatch(step) and step in _numbered_alike(locate(top, storage_options)[0]):
            return run
    return None


def _numbered_alike(folder: Folder) -> list[str]:
    """List what is named like a step, where another name differs from it only in its numbers."""
    names = [*folder.folders, *(name for name in folder.files if name.endswith(TENSOR_SUFFIXES))]
    patterns = {name: re.sub("[0-9]+", "", name) for name in names if STEP_NAME.fullmatch(name)}
    counts = Counter(patterns.values())
    return [name for name, pattern in patterns.items() if counts[pattern] > 1]
