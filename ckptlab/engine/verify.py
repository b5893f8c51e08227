"""Holding a written checkpoint to its source."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from ckptlab.engine import tasks
from ckptlab.engine.gather import gather, require_whole
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import Values
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.shards import Shard
from ckptlab.layout.table import MASTER, UNNAMED, WEIGHT


def verify(
    source: Snapshot, written: Snapshot, repadded: Collection[str], deep: bool, poll: Callable[[], None]
) -> None:
    """Every tensor of `source` must be whole in `written`; with `deep`, equal to the byte.

    Only the `repadded` names may differ in their rows. `poll` is called often, and may raise to stop.
    """

    def fail(cause: str) -> CkptlabError:
        return CkptlabError(f"The reshape of {source.path} failed its own check, and was removed: {cause}")

    if written.faults:
        raise fail(written.faults[0].message)
    for tensor in range(len(written.table.tensors)):
        require_whole(written, tensor)
    for ours, info in enumerate(source.table.tensors):
        states = written.table.by_name.get(info.name, {})
        # A format may keep the weight, its master or both.
        stand_in = {WEIGHT: MASTER, MASTER: WEIGHT}.get(info.state, info.state)
        theirs = states.get(info.state, states.get(stand_in))
        if theirs is None and info.state != UNNAMED:
            raise fail(f"it lacks the {info.state} of {info.name!r}. Write another format.")
        if theirs is None:
            continue
        found = written.table.tensors[theirs]
        free = info.name in repadded
        if found.shape[free:] != info.shape[free:]:
            raise fail(f"{info.name!r} has shape {found.shape}, not {info.shape}. Write another format.")
        # It was made from the source's tensor of its own state, if there is one of its dtype.
        twin = source.table.by_name[info.name].get(found.state, ours)
        comparable = found.dtype == info.dtype and (twin == ours or source.table.tensors[twin].dtype != found.dtype)
        if deep and comparable and not _equal(source, ours, written, theirs, poll):
            raise fail(f"the {info.state} of {info.name!r} differs from the source's. Check the disk, and try again.")


def _equal(a: Snapshot, ours: int, b: Snapshot, theirs: int, poll: Callable[[], None]) -> bool:
    info = a.table.tensors[ours]
    common = Shard.entire(tuple(map(min, info.shape, b.table.tensors[theirs].shape)))
    most, numel = tasks.TASK_BYTES // info.itemsize, math.prod(common.shape)
    for start in range(0, numel, most):
        poll()
        part = Values(ours, common, start, min(start + most, numel), info.dtype)
        if not np.array_equal(gather(a, part).read(), gather(b, part._replace(tensor=theirs)).read()):
            return False
    return True
