"""The bytes that go from each rank to each other, as a heatmap."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes
from ckptlab.plots import style

MOST_CELLS = 64  # along a side; more ranks are summed in groups, so that a cell stays large enough to see
# Small values fade into the page, be it light or dark.
FADE = [[0, "rgba(118, 96, 200, 0.15)"], [1, style.AMOUNT]]


def transfers(transfers: pd.DataFrame) -> go.Figure:
    """What each rank of a new layout takes from each rank of the old one."""
    title = "Bytes from each old rank to each new rank"
    if transfers.empty or not transfers["bytes"].any():
        return style.empty_figure(title, "There is nothing to transfer.")
    return _matrix(transfers, title, "old", "new")


def traffic_matrix(pairs: pd.DataFrame) -> go.Figure:
    """What each rank sends to each other in a step. The columns are those of `transfers`."""
    title = "Bytes from rank to rank in one optimizer step"
    if pairs.empty or not pairs["bytes"].any():
        figure = style.empty_figure(title, "There is no modelled traffic to draw.")
    else:
        figure = _matrix(pairs, title, "sending", "receiving")
    return style.add_notes(figure, pairs.attrs.get("notes", ()))


def _matrix(transfers: pd.DataFrame, title: str, source: str, target: str) -> go.Figure:
    rows, sources, source_group = _cells(transfers["source_rank"])
    columns, targets, target_group = _cells(transfers["target_rank"])
    moved = np.bincount(
        rows * len(targets) + columns, transfers["bytes"].to_numpy(float), len(sources) * len(targets)
    ).reshape(len(sources), len(targets))
    unit, unit_name = style.unit_for(moved.max())
    subtitle = f"{format_bytes(moved.sum())} in all"
    if source_group * target_group > 1:
        subtitle += f"; a cell sums {source_group} {source} by {target_group} {target} ranks"
    gap = 1 if max(moved.shape) <= MOST_CELLS // 2 else 0
    figure = style.new_figure(title, subtitle).add_heatmap(
        x=targets,
        y=sources,
        z=[[size / unit or None for size in row] for row in moved.tolist()],
        zmin=0,
        zmax=moved.max() / unit,
        xgap=gap,
        ygap=gap,
        colorscale=FADE,
        colorbar={"title": {"text": unit_name, "side": "right"}, "thickness": 10, "outlinewidth": 0},
        hoverongaps=False,
        hovertemplate=f"Rank %{{y}} to rank %{{x}}<br>%{{z:.3~r}} {unit_name}<extra></extra>",
    )
    return figure.update_layout(
        xaxis=_axis(f"{target.capitalize()} rank", targets),
        yaxis=_axis(f"{source.capitalize()} rank", sources)
        | {"autorange": "reversed", "showgrid": False, "showline": True},
    )


def _cells(ranks: pd.Series) -> tuple[npt.NDArray[np.int64], list[str], int]:
    """The cell of each of `ranks` along one side, the cells' labels, and the number of ranks in a cell."""
    numbers = ranks.to_numpy(np.int64, na_value=-1)
    count = int(numbers.max()) + 1
    group = max(-(-count // MOST_CELLS), 1)
    spans = [(first, min(first + group, count) - 1) for first in range(0, count, group)]
    labels = [str(first) if first == last else f"{first} to {last}" for first, last in spans]
    cells = np.where(numbers < 0, len(labels), numbers // group)
    return cells, [*labels, style.UNKNOWN] if ranks.hasnans else labels, group


def _axis(title: str, labels: list[str]) -> dict[str, Any]:
    """A group of ranks is ticked with its first."""
    axis = style.rank_axis(title, labels)
    return axis | {"ticktext": [label.split()[0] for label in axis["tickvals"]]}
