"""Statistics of tensors, streamed: by tensor, by the rank that saved them, and as a histogram."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ckptlab.analysis.frames import TEXT, frame_of, in_order, nullable
from ckptlab.analysis.stats_moments import Binning, Moments, error_scale, moments
from ckptlab.basics.units import is_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints
from ckptlab.core.table import MASTER, NO_RANK, WEIGHT, Boxes, Role, state_order
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.engine.tensors import unknown_name
from ckptlab.errors import CkptlabError, CkptlabWarning, UnknownNameError
from ckptlab.formats.output import Input, Values

MEASURES: dict[str, Any] = {"numel": "int64"} | dict.fromkeys(("min", "max", "mean", "std", "norm"), "float64")
MEASURES |= dict.fromkeys(("zeros", "nans", "infs"), "int64")
MOST_BINS = 10_000


def stats(
    index: CheckpointIndex, names: str | Iterable[str] | None, state: str | None, by: str, options: JobOptions
) -> pd.DataFrame:
    if by not in ("tensor", "rank"):
        raise CkptlabError(f"The statistics of {index.path} cannot be by {by!r}. Give 'tensor' or 'rank'.")
    chosen = _chosen(index, names, state)
    warn_of_assumptions(index, {state for _, state in chosen})
    return (_by_tensor if by == "tensor" else _by_rank)(index, chosen, options)


def stats_of_state(index: CheckpointIndex, state: str | None, options: JobOptions) -> pd.DataFrame:
    """A row per name. No state means the most precise copy of the weight."""
    picked = set(index.table.select(state).values())
    chosen = {key: number for key, number in _chosen(index, None, state).items() if number in picked}
    warn_of_assumptions(index, {state for _, state in chosen})
    return _by_tensor(index, chosen, options)


def require_state(index: CheckpointIndex, state: str | None) -> None:
    if state is not None and state not in index.table.states:
        raise UnknownNameError(f"{index.path} has no state {state!r}. Use one of {index.table.states}.")


def warn_of_assumptions(index: CheckpointIndex, states: set[str]) -> None:
    for assumption in index.assumptions:
        if not assumption.optimizer_only or states - {WEIGHT, MASTER}:
            warnings.warn(f"This result rests on an assumption: {assumption.text}", CkptlabWarning, stacklevel=4)


def _chosen(index: CheckpointIndex, names: str | Iterable[str] | None, state: str | None) -> dict[tuple[str, str], int]:
    """Tensors by name and state, in model order. Unless it is asked for, an alias is left to its owner."""
    table, layers = index.table, index.layers
    require_state(index, state)
    if names is None:
        order = {label: position for position, label in enumerate(layers.labels)}
        wanted = sorted((n for n in table.by_name if n not in table.ties), key=lambda name: order[layers.of[name]])
    else:
        wanted = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in wanted if name not in table.by_name]:
        raise unknown_name(index.path, unknown[0], table.by_name)
    return {(n, held): number for n in wanted for held, number in table.by_name[n].items() if state in (None, held)}


def _measured(index: CheckpointIndex, parts: Sequence[Values], options: JobOptions) -> list[Moments]:
    found = [Moments()] * len(parts)
    scans = [Scan(moments, (Input(part),), error_scale=error_scale) for part in parts]
    for chunk in run_scans("Measuring", index, scans, options):
        found[chunk.scan] = found[chunk.scan].merged(Moments(*chunk.result.tolist()))
    return found


def _by_tensor(index: CheckpointIndex, chosen: dict[tuple[str, str], int], options: JobOptions) -> pd.DataFrame:
    found = _measured(index, [Values.of(index, number) for number in chosen.values()], options)
    rows = [
        (name, state, index.layers.of[name], index.table.tensors[number].dtype, *measured.cells())
        for ((name, state), number), measured in zip(chosen.items(), found, strict=True)
    ]
    return frame_of(
        rows, {"name": TEXT, "state": TEXT, "layer": in_order(index.layers.labels), "dtype": TEXT} | MEASURES
    )


def _by_rank(index: CheckpointIndex, chosen: dict[tuple[str, str], int], options: JobOptions) -> pd.DataFrame:
    rows = np.flatnonzero(np.isin(index.table.tensor, list(chosen.values())))
    apart = _pieces_apart(index, rows)
    table, totals = apart.table, dict[tuple[int, str], Moments]()
    spans = enumerate(zip(table.start.tolist(), table.stop.tolist(), strict=True))
    parts = [Values.of(apart, piece)._replace(start=start, stop=stop) for piece, (start, stop) in spans]
    for rank, info, found in zip(table.rank.tolist(), table.tensors, _measured(apart, parts, options), strict=True):
        totals[rank, info.state] = totals.get((rank, info.state), Moments()).merged(found)
    keys = sorted(totals, key=lambda key: (key[0] == NO_RANK, key[0], state_order(key[1])))
    frame = frame_of(((*key, *totals[key].cells()) for key in keys), {"rank": "int64", "state": TEXT} | MEASURES)
    return frame.assign(rank=nullable([rank for rank, _ in keys]))


def _pieces_apart(index: CheckpointIndex, rows: Ints) -> CheckpointIndex:
    """Each of these pieces as a tensor in the shape of its box, so that a replica is read from its own bytes."""
    table = index.table
    box, numbers = table.box[rows], np.arange(len(rows))
    owners = (table.tensors[tensor] for tensor in table.boxes.tensor.tolist())
    infos = [replace(i, shape=tuple(s[: len(i.shape)])) for i, s in zip(owners, table.boxes.size.tolist(), strict=True)]
    pieces = replace(
        table,
        tensors=[infos[one] for one in box.tolist()],
        ties={},
        boxes=Boxes(numbers, np.zeros_like(table.boxes.offset[box]), table.boxes.size[box], table.boxes.strides[box]),
        box=numbers.astype(np.int32),
        role=np.full(len(rows), Role.PRIMARY, np.int8),
        **{column: getattr(table, column)[rows] for column in ("start", "stop", "rank", "record", "origin")},
    )
    apart = replace(index, table=pieces)
    apart.found_whole.update(range(len(rows)))  # a piece may not fill its box, but only its own range is read
    return apart


def histogram(index: CheckpointIndex, tensor: int, bins: int, options: JobOptions) -> pd.DataFrame:
    """A row per bin: left, right and count. `attrs` has the tensor's name, state and statistics."""
    if not is_whole(bins, 1) or bins > MOST_BINS:
        raise CkptlabError(f"A histogram of {index.path} cannot have {bins!r} bins. Give from 1 to {MOST_BINS:,}.")
    info, values = index.table.tensors[tensor], Values.of(index, tensor)
    warn_of_assumptions(index, {info.state})
    (found,) = _measured(index, [values], options)
    edges = _edges(found, bins, whole="int" in info.dtype or info.dtype == "bool")
    counts = np.zeros(len(edges[1:]), np.int64)
    scans = [Scan(Binning(tuple(edges)), (Input(values),))] if found.finite else []
    for chunk in run_scans("Counting", index, scans, options):
        counts += chunk.result.numpy()
    frame = pd.DataFrame({"left": edges[:-1], "right": edges[1:], "count": counts})
    frame.attrs = {"name": info.name, "state": info.state, **dict(zip(MEASURES, found.cells(), strict=True))}
    return frame


def _edges(found: Moments, bins: int, whole: bool) -> list[float]:
    if not found.finite:
        return []
    if found.low == found.high and not whole:
        margin = abs(found.low) / 100 or 0.5
        return [found.low - margin, found.high + margin]
    if whole:  # every bin spans equally many integers
        width = math.ceil((found.high - found.low + 1) / bins)
        return [found.low - 0.5 + width * step for step in range(int((found.high - found.low) // width) + 2)]
    return sorted({found.low * (1 - step / bins) + found.high * (step / bins) for step in range(bins + 1)})
