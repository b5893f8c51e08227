"""Holding a written checkpoint to its source."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, TensorInfo
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.errors import CkptlabError
from ckptlab.formats import detect
from ckptlab.formats.writers import WRITERS
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import vocabularies, whole_shapes
from ckptlab.storage.folders import Folder
from ckptlab.view.expressions import sharded, stored
from ckptlab.view.lowering import require_whole
from ckptlab.view.view import View


def verify(view: View, plan: ShardingPlan, format: str, deep: bool, options: JobOptions, folder: Folder) -> None:
    """Open what was written to `folder`, and require every tensor of `view` to be whole in it.

    With `deep` each must be equal to the byte. Only a vocabulary may differ in its rows. Those checks go by name, so
    the format also says what a loader that goes by position would get wrong.
    """
    source, written = view.index, detect.read_at(folder, None, None, _hints(view.index, plan, format))
    repadded = vocabularies(source, whole_shapes(source))

    def fail(cause: str) -> CkptlabError:
        return CkptlabError(f"The reshape of {source.path} failed its own check, and was removed: {cause}", source.path)

    if written.faults:
        raise fail(written.faults[0].message)
    if cause := WRITERS[format].misplaced(view, plan, written):
        raise fail(f"{cause}. Write format='universal', which loads by name.")
    written.find_whole()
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
            common = Shard.entire(tuple(map(min, info.shape, found.shape)))
            inputs = sharded(view.tensor(info.name, info.state), common), sharded(stored(written, theirs), common)
            pairs.append((info, Scan(np.array_equal, inputs, raw=True) if inputs[0].is_copy else Scan(_equal, inputs)))
    quiet = replace(options, progress=deep and options.progress is True)  # a function has been told that all is done
    chunks = run_scans("Verifying", [scan for _, scan in pairs], [*view.files, *written.sources], quiet)
    if differing := [chunk.scan for chunk in chunks if not chunk.result]:
        info = pairs[differing[0]][0]
        raise fail(f"the {info.state} of {info.name!r} differs from the source's. Check the disk, and try again.")


def _equal(ours: Any, theirs: Any) -> Any:
    return ours.isclose(theirs, rtol=0, atol=0, equal_nan=True).all()


def _hints(index: CheckpointIndex, plan: ShardingPlan, format: str) -> dict[str, Any]:
    """Return the source's hints, and the cuts that were made, since most formats do not record them."""
    axes = {name: cut.axis for name, cut in plan.cuts.items()}
    known = {"heads": index.model.heads, "kv_heads": index.model.kv_heads, "dp": plan.grid.dp}
    key = index.hints.weights_key if format == index.format else None
    return vars(index.hints) | known | {"split_axis": axes, "optimizer_groups": None, "weights_key": key}
