"""Weights that no file holds as they are, and that are made from what the files do hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import MASTER, REMAINDER, WEIGHT, Role
from ckptlab.view.expressions import Expression, Map, cast, stored


def states_of(index: CheckpointIndex) -> dict[str, Any]:
    """Return the states of each name: those that are stored, and a master wherever a remainder completes one."""
    names = index.table.by_name
    if REMAINDER not in index.table.states:
        return names
    return {name: (*held, *[MASTER] * (held.keys() >= {WEIGHT, REMAINDER})) for name, held in names.items()}


def expressions_of(index: CheckpointIndex, ranks: int) -> Callable[[str, str], Expression]:
    """Return the function that gives the expression of a name and state. `ranks` share each summed weight equally."""
    names, holders = index.table.by_name, functools.cache(functools.partial(_by_tensor_rank, index))

    def expression(name: str, state: str) -> Expression:
        held = names[name]
        if state not in held:
            weight, remainder = stored(index, held[WEIGHT]), stored(index, held[REMAINDER])
            return Map(weight.shape, "float32", _completed, inputs=(weight, remainder))
        if name not in index.summed or state not in (WEIGHT, MASTER):  # each addend has the gradient of the sum
            return stored(index, held[state])
        # A sum of rounded weights would not be the sum of their masters, rounded.
        addends = tuple(stored(one, held.get(MASTER, held[state])) for one in holders())
        share = Map(addends[0].shape, addends[0].dtype, functools.partial(_share, ranks), inputs=addends)
        return cast(share, index.table.tensors[held[state]].dtype)

    return expression


def _by_tensor_rank(index: CheckpointIndex) -> list[CheckpointIndex]:
    """Return an index for each tensor rank, in which that rank's addends are the primaries."""
    table = index.table
    tp_rank = index.coordinates[table.holders.rank[table.holder], 0]  # only data ranks share a run
    addend = np.array([info.name in index.summed for info in table.tensors])[table.tensor] & (
        table.role != Role.REPLICA
    )
    roles = (np.where(tp_rank == rank, Role.PRIMARY, Role.COPY) for rank in range(index.topology.tp or 1))
    return [
        replace(index, table=replace(table, role=np.where(addend, role, table.role).astype(np.int8))) for role in roles
    ]


def _share(ranks: int, *addends: Any) -> Any:
    return sum(addend.double() for addend in addends) / ranks


def _completed(weight: Any, remainder: Any) -> Any:
    """Return the fp32 master of a bf16 weight. The remainder is the signed distance between their bits."""
    wide, distance = weight.float(), remainder.int()
    return (wide.view(distance.dtype) + distance).view(wide.dtype)
