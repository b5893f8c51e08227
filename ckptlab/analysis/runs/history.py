"""A step's figures as rows: one for each layer, and one for each of its experts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ckptlab.analysis.frames import frame_of, in_order
from ckptlab.analysis.runs.kernels import Floats
from ckptlab.analysis.runs.measuring import Figures
from ckptlab.analysis.runs.parts import NO_EXPERT

SIZES = ("norm", "max_abs", "update", "relative_update", "adam_ratio", "adam_step")
COLUMNS: dict[str, Any] = {"step": "int64", "layer": object, "expert": "Int64", "parameters": "int64"}
COLUMNS |= dict.fromkeys(SIZES, "float64") | {"non_finite": "int64", "share_read": "float64"}


def step_rows(step: int, figures: Figures, before: Figures | None) -> pd.DataFrame:
    """Return the rows of one step. `before` is the last step that could be read."""
    with np.errstate(all="ignore"):
        rows = [(step, *cells) for cells in _cells(figures, before)]
    return joined([frame_of(rows, COLUMNS)])


def joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of several steps, with the layers in model order."""
    frame = pd.concat(frames or [frame_of([], COLUMNS)], ignore_index=True)
    return frame.astype({"layer": object}).astype({"layer": in_order(list(dict.fromkeys(frame["layer"])))})


def _cells(figures: Figures, before: Figures | None) -> Iterator[tuple[Any, ...]]:
    numel = np.array([part.numel for part in figures.parts], float)
    moved, earlier = np.full((2, len(numel)), np.nan)
    if before:
        moved, earlier = figures.moved_from(before), np.append(before.rms, np.nan)[figures.positions_in(before)]
    # A figure is of the finite values, and so is unknown where there are none.
    has_none = (figures.bad_weights > 0) & (figures.rms == 0)
    sizes, largest = np.where(has_none, np.nan, [figures.rms, figures.largest])
    ratios = np.where((figures.bad_state > 0) & (figures.adam_ratio == 0), np.nan, figures.adam_ratio)
    groups: dict[str, dict[int, list[int]]] = {}
    for row, part in enumerate(figures.parts):
        for expert in {NO_EXPERT, part.expert}:
            groups.setdefault(part.layer, {}).setdefault(expert, []).append(row)
    for layer, experts in groups.items():
        for expert, rows in sorted(experts.items()):
            counts, ratio, rms = numel[rows], ratios[rows], sizes[rows]
            update, base = _norm(moved[rows], counts), _norm(earlier[rows], counts)
            yield (
                layer,
                None if expert == NO_EXPERT else expert,
                int(counts[~np.isnan(figures.rms[rows])].sum()),
                _norm(rms, counts),
                np.fmax.reduce(largest[rows]),
                update,
                update / base if base else np.nan,
                _mean(ratio, counts),
                _mean(ratio * figures.rate[rows], counts),
                int((figures.bad_weights[rows] + figures.bad_state[rows]).sum()),
                np.average(figures.read[rows], weights=counts),
            )


def _norm(rms: Floats, counts: Floats) -> float:
    """Return the norm of the parts that have this figure, or NaN if none has."""
    known = ~np.isnan(rms)
    return np.hypot.reduce(rms[known] * np.sqrt(counts[known])) if known.any() else np.nan


def _mean(rms: Floats, counts: Floats) -> float:
    """Return the root mean square of the parts that have this figure."""
    return _norm(rms, counts) / np.sqrt(counts[~np.isnan(rms)].sum())
