"""What survives of a damaged checkpoint: the tensors that trusted files still hold whole."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ckptlab.basics.units import plural, some
from ckptlab.core.index import Assumption, CheckpointIndex, LostTensor
from ckptlab.core.overlap import coverage_fault, whole_tensors
from ckptlab.core.regions import ranges
from ckptlab.core.table import MASTER, WEIGHT, Role, Table
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import DamagedError

GONE, FROM_REPLICA = "gone", "from a replica"
NOTE_FILE = "rescue.json"


def rescued(index: CheckpointIndex) -> CheckpointIndex:
    """Return the index of what survives. A tensor with a gap is not filled in, but listed among the losses."""
    if not index.faults:
        return index
    if index.no_rescue:
        raise DamagedError(f"Nothing can be rescued, as {index.no_rescue}. {index.faults[0].message}")
    foreign_files = {fault.file for fault in index.faults if fault.code == "foreign-file"}
    if None in foreign_files:
        cause = next(f.message for f in index.faults if f.code == "foreign-file" and f.file is None)
        raise DamagedError(f"Nothing can be rescued, as it is not known which files to trust. {cause}")
    trusted = np.array([str(record.file) not in foreign_files for record in index.records], bool)
    table = index.table.held_by(np.append(trusted, False)[index.table.holders.record])  # a lost record is -1
    found_whole = set(whole_tensors(table))
    table = _with_single_replicas(table, ~np.isin(table.tensor, list(found_whole)))
    losses, whole = list(index.losses), np.ones(len(table.tensors), bool)
    hollow = any(fault.code == "placeholders" for fault in index.faults)
    for tensor, info in enumerate(table.tensors):
        if hollow and info.shape == (0,):
            whole[tensor] = False
            losses.append(LostTensor(info.name, info.state))
        elif tensor not in found_whole:
            _promote_replicas(table, tensor)
            whole[tensor] = not coverage_fault(table, tensor)
            names = [info.name, *(alias for alias, owner in table.ties.items() if owner == info.name)]
            losses += [LostTensor(name, info.state, FROM_REPLICA if whole[tensor] else GONE) for name in names]
    if not whole.any():
        raise DamagedError(f"No tensor of {index.path} is whole, so none can be rescued. {index.faults[0].message}")
    result = replace(index, table=table.with_tensors(whole), losses=losses, is_rescued=True)
    return replace(result, assumptions=[Assumption(_summary(result)), *index.assumptions])


def _with_single_replicas(table: Table, among: NDArray[np.bool_]) -> Table:
    """Return a copy in which the replicas among some rows have a row for each piece, to be promoted one by one."""
    is_cut = among & (table.role == Role.REPLICA)
    number, rows = ranges(np.zeros_like(table.counts), np.where(is_cut, table.counts, 1))
    return table.with_runs(rows, number, np.where(is_cut[rows], number + 1, table.counts[rows]))


def _promote_replicas(table: Table, tensor: int) -> None:
    """Make a primary of each replica that overlaps none. A copy is never promoted, since it may differ."""
    first, last = table.bounds[tensor : tensor + 2]
    for row in first + np.flatnonzero(table.role[first:last] == Role.REPLICA):
        primaries, replica = (table.runs(rows).regions() for rows in (table.primaries(tensor), np.array([row])))
        if not primaries.intersect(replica).count.any():
            table.role[row] = Role.PRIMARY


def _weights_lost(index: CheckpointIndex) -> tuple[list[str], list[str]]:
    """The names that have no weight left, and those whose weight stands in for a master."""
    left = index.table.select()
    gone = [loss for loss in index.losses if loss.outcome == GONE and loss.state in (WEIGHT, MASTER)]
    return (
        list(dict.fromkeys(loss.name for loss in gone if loss.name not in left)),
        [loss.name for loss in gone if loss.state == MASTER and loss.name in left],
    )


def _summary(index: CheckpointIndex) -> str:
    lacking, rounded = _weights_lost(index)
    parts = [f"It lacks {plural(len(lacking), 'weight')} ({some(lacking)})."] * bool(lacking)
    parts += [f"The rounded weight stands in for {plural(len(rounded), 'lost master')}."] * bool(rounded)
    parts += ["What only a lost file named is absent, and cannot be listed."]
    return " ".join([f"{index.path} is damaged, and only what survives is read; `lost` lists the rest.", *parts])


def rescue_note(index: CheckpointIndex) -> list[OutputFile]:
    """The file with which a rescued output says what it lacks."""
    if not index.is_rescued:
        return []
    lacking, rounded = _weights_lost(index)
    note = {
        "source": index.path,
        "faults": [fault.message for fault in index.faults],
        "lacks": lacking,
        "weight_in_place_of_master": rounded,
        "from_replica": list(dict.fromkeys(loss.name for loss in index.losses if loss.outcome == FROM_REPLICA)),
    }
    return [OutputFile(NOTE_FILE, [json.dumps(note, indent=1).encode()])]
