"""Statistics of tensors, streamed: by tensor, by the rank that saved them, and as a histogram."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ckptlab.analysis.checks.pieces import Piece, pieces_of
from ckptlab.analysis.frames import TEXT, frame_of, in_order, nullable
from ckptlab.analysis.stats_moments import Binning, Moments, error_scale, moments
from ckptlab.basics.units import is_whole
from ckptlab.core.table import NO_RANK, state_order
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.models.quantised import model_layers, quantised_weights
from ckptlab.transforms.dequantize import real_values
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View, unknown_name

MEASURES: dict[str, Any] = {"numel": "int64"} | dict.fromkeys(("min", "max", "mean", "std", "norm"), "float64")
MEASURES |= dict.fromkeys(("zeros", "nans", "infs"), "int64")
MOST_BINS = 10_000


def stats(
    view: View, names: str | Iterable[str] | None, state: str | None, by: str, options: JobOptions
) -> pd.DataFrame:
    if by not in ("tensor", "rank"):
        cause = f"The statistics of {view.path} cannot be by {by!r}"
        raise CkptlabError(f"{cause}. Give 'tensor' or 'rank'.", view.path, "by")
    names = [names] if isinstance(names, str) else names if names is None else list(dict.fromkeys(names))
    view = _real(view, names or ())
    chosen = _chosen(view, names, state)
    warn_of_assumptions(view, (state for _, state in chosen))
    return (_by_tensor if by == "tensor" else _by_rank)(view, chosen, options)


def stats_of_state(view: View, state: str | None, options: JobOptions) -> pd.DataFrame:
    """Return a row per name. No state means the most precise copy of the weight."""
    return stats(view.in_state(state), None, None, "tensor", options)


def warn_of_assumptions(view: View, states: Iterable[str]) -> None:
    for text in view.assumed(states):
        warnings.warn(f"This result rests on an assumption: {text}", CkptlabWarning, stacklevel=4)


def _real(view: View, asked: Iterable[str]) -> View:
    """Return the view of the real values. Codes that are asked for by name stand for them, and scales are as stored."""
    if (real := real_values(view)) is view:
        return view
    weights, own = quantised_weights(view.index), {name for name in asked if name in view.states} - real.states.keys()

    def expression(name: str, state: str) -> Expression:
        if name in own and name not in weights:
            return view.expression(name, state)
        return real.expression(weights[name].name if name in own else name, state)

    return replace(real, states={**real.states, **{name: view.states[name] for name in own}}, expression=expression)


def _chosen(view: View, names: Sequence[str] | None, state: str | None) -> list[tuple[str, str]]:
    """List names and states, in model order. Unless it is asked for, an alias is left to its owner."""
    table, layers = view.index.table, model_layers(view.index)
    view.require_state(state)
    if names is None:
        order = {label: position for position, label in enumerate(layers.labels)}
        wanted = sorted((n for n in view.states if n not in table.ties), key=lambda name: order[layers.of[name]])
    else:
        wanted = list(names)
    if unknown := [name for name in wanted if name not in view.states]:
        raise unknown_name(view.path, unknown[0], view.states)
    return [(name, held) for name in wanted for held in view.states[name] if state in (None, held)]


def _measured(view: View, parts: Sequence[Expression], options: JobOptions) -> list[Moments]:
    found = [Moments()] * len(parts)
    scans = [Scan(moments, (part,), error_scale=error_scale) for part in parts]
    for chunk in run_scans("Measuring", scans, view.files, options):
        found[chunk.scan] = found[chunk.scan].merged(Moments(*chunk.result.tolist()))
    return found


def _by_tensor(view: View, chosen: Sequence[tuple[str, str]], options: JobOptions) -> pd.DataFrame:
    tensors, layers = [view.tensor(*key) for key in chosen], model_layers(view.index)
    rows = [
        (name, state, layers.of[name], tensor.dtype, *measured.cells())
        for (name, state), tensor, measured in zip(chosen, tensors, _measured(view, tensors, options), strict=True)
    ]
    return frame_of(rows, {"name": TEXT, "state": TEXT, "layer": in_order(layers.labels), "dtype": TEXT} | MEASURES)


def _by_rank(view: View, chosen: Sequence[tuple[str, str]], options: JobOptions) -> pd.DataFrame:
    """Measure each piece from its own bytes, even if it is a replica."""
    table, totals = view.index.table, dict[tuple[int, str], Moments]()
    codes = {weight.name: name for name, weight in quantised_weights(view.index).items()}
    stored = {table.by_name[name if name in table.by_name else codes[name]][state]: name for name, state in chosen}
    rows = np.flatnonzero(np.isin(table.tensor, list(stored)))
    pieces = list(pieces_of(view.index, rows))
    values = [_values_of(piece, view.tensor(stored[piece.tensor], piece.info.state)) for piece in pieces]
    for piece, found in zip(pieces, _measured(view, values, options), strict=True):
        key = piece.rank, piece.info.state
        totals[key] = totals.get(key, Moments()).merged(found)
    keys = sorted(totals, key=lambda key: (key[0] == NO_RANK, key[0], state_order(key[1])))
    frame = frame_of(((*key, *totals[key].cells()) for key in keys), {"rank": "int64", "state": TEXT} | MEASURES)
    return frame.assign(rank=nullable([rank for rank, _ in keys]))


def _values_of(piece: Piece, whole: Expression) -> Expression:
    """Return a piece's own elements, or the real values of its codes. Packed codes are decoded only if it has all."""
    if whole.is_copy or piece.info.name not in quantised_weights(piece.index):
        return piece.own()
    if whole.shape == piece.info.shape:
        return piece.within(whole)
    return whole if piece.own().numel == piece.info.numel else piece.own()


def histogram(view: View, name: str, state: str | None, bins: int, options: JobOptions) -> pd.DataFrame:
    """Return a row per bin: left, right and count. `attrs` has the tensor's name, state and statistics."""
    view = _real(view, [name])
    tensor, state = view.tensor(name, state), str(view.state_of(name, state))
    if not is_whole(bins, 1) or bins > MOST_BINS:
        advice = f"Give from 1 to {MOST_BINS:,}."
        raise CkptlabError(f"A histogram of {view.path} cannot have {bins!r} bins. {advice}", view.path, "bins")
    warn_of_assumptions(view, [state])
    (found,) = _measured(view, [tensor], options)
    edges = _edges(found, bins, whole="int" in tensor.dtype or tensor.dtype == "bool")
    counts = np.zeros(len(edges[1:]), np.int64)
    scans = [Scan(Binning(tuple(edges)), (tensor,))] if found.finite else []
    for chunk in run_scans("Counting", scans, view.files, options):
        counts += chunk.result.numpy()
    frame = pd.DataFrame({"left": edges[:-1], "right": edges[1:], "count": counts})
    frame.attrs = {"name": tensor.name, "state": state, **dict(zip(MEASURES, found.cells(), strict=True))}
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
