"""Holding a written checkpoint to its source."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, TensorInfo
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import Input, Values
from ckptlab.view.reads import require_whole


def verify(
    source: CheckpointIndex,
    written: CheckpointIndex,
    repadded: Collection[str],
    misplaced: Callable[[CheckpointIndex], str | None],
    deep: bool,
    options: JobOptions,
) -> None:
    """Every tensor of `source` must be whole in `written`; with `deep`, equal to the byte.

    Only the `repadded` names may differ in their rows. Those checks go by name, so `misplaced` says what a loader that
    goes by position would get wrong.
    """

    def fail(cause: str) -> CkptlabError:
        return CkptlabError(f"The reshape of {source.path} failed its own check, and was removed: {cause}")

    if written.faults:
        raise fail(written.faults[0].message)
    if cause := misplaced(written):
        raise fail(f"{cause}. Write format='universal', which loads by name.")
    for tensor in range(len(written.table.tensors)):
        require_whole(written, tensor)
    pairs: list[tuple[TensorInfo, Scan]] = []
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
        if deep and comparable:
            common = Values.of(source, ours, Shard.entire(tuple(map(min, info.shape, found.shape))))
            inputs = Input(common), Input(common._replace(tensor=theirs), written)
            pairs.append((info, Scan(np.array_equal, inputs, raw=True)))
    quiet = replace(options, progress=deep and options.progress is True)  # a function has been told that all is done
    if differing := [
        chunk.scan for chunk in run_scans("Verifying", source, [s for _, s in pairs], quiet) if not chunk.result
    ]:
        info = pairs[differing[0]][0]
        raise fail(f"the {info.state} of {info.name!r} differs from the source's. Check the disk, and try again.")
