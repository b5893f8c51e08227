"""What the names of files and folders say: which step a path is, and of which run."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckptlab.errors import CkptlabError
from ckptlab.formats import detect
from ckptlab.storage.containers.sniffing import TENSOR_SUFFIXES
from ckptlab.storage.folders import Folder, locate

STEP_NAME = re.compile(r"(?:.*(?:step|iter|epoch|checkpoint|ckpt)\D{0,6})?([0-9]{1,18})\D*", re.IGNORECASE)
# As people's own loops name their files: `run2-epoch=3-loss=0.41.pt`, and `model_0004999.pth`.
LOOSE_STEP_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r".*(?:step|iter|epoch)[-_= ]?([0-9]{1,18})", r"(?:model|weights|snapshot)[-_]([0-9]{1,18})\D*$")
]


def number_in(path: str) -> int | None:
    """Return the step's number that the last names of a path give, if any."""
    names = (STEP_NAME.fullmatch(name) for name in path.split("/")[:-4:-1])
    loose = (pattern.match(path.rpartition("/")[2]) for pattern in LOOSE_STEP_NAMES)
    return next((int(match[1]) for match in (*names, *loose) if match), None)


def run_of(path: str) -> str:
    """Return a path's run: the folder above the parts that name a step, such as `checkpoint-3/global_step3`."""
    *above, parent, name = ["", *path.split("/")]
    if STEP_NAME.fullmatch(parent) and not parent[0].isdigit():
        part = "" if STEP_NAME.fullmatch(name) or "." in name else f"/*/{name}"  # an actor and a critic are two runs
        return "/".join(above[1:]) + part
    step = detect.NAMES_A_STEP.fullmatch(above[-1]) if above else None
    if step and step[1] and not STEP_NAME.fullmatch(name):  # one model of a step, as in checkpoint-3/unet/model.pt
        return "/".join([*above[1:-1], "*", parent, name])
    return "/".join([*above[1:], parent])


def folder_of(run: str) -> str:
    """Return the folder that holds a run's steps. The run of one model among several is named as in `out/*/actor`."""
    return run.partition("/*/")[0]


def run_around(path: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """Return what `open_run` takes for the run that `path` is, or is a step of; None unless it has several steps."""
    with contextlib.suppress(CkptlabError):
        folder, file = locate(folder_of(path), storage_options)
        if file is None and _numbered_alike(folder):
            return path
        own = str(file or folder)
        top = folder_of(run := run_of(own))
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
