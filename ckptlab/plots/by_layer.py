"""Heat maps with a column for each layer and a row for each kind of tensor: of a statistic, and of a diff."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import plural
from ckptlab.errors import CkptlabError
from ckptlab.models.layers import BLOCK_NAME
from ckptlab.plots import style
from ckptlab.plots.matrix import FADE

STATISTICS = {"std": "Standard deviation", "norm": "Norm", "mean": "Mean", "min": "Minimum", "max": "Maximum"}
STATISTICS |= {"zeros": "Zeros", "nans": "NaN", "infs": "Infinities"}
SIGNED = [[0, style.KINDS[1]], [0.5, "rgba(128, 128, 128, 0.1)"], [1, style.AMOUNT]]
ROW_HEIGHT, FRAME_HEIGHT = 20, 170  # pixels
MOST_ROWS, MOST_LABELS, LONGEST_LABEL = 48, 16, 44
LOG_FROM = 30  # the ratio of the largest value to the smallest


def stats_by_layer(stats: pd.DataFrame, statistic: str = "std") -> go.Figure:
    """`stats` has the rows of `Checkpoint.stats` for one state of each name."""
    title = f"{statistic_name(statistic)} by layer"
    if stats.empty:
        return style.empty_figure(title, "There is no tensor to draw.")
    broken = stats["nans"] + stats["infs"] > 0
    hover = [
        f"{row.state}, {statistic} {value:.4g}" + f"<br>{row.nans:,} NaN, {row.infs:,} infinite" * bad
        for row, value, bad in zip(stats.itertuples(), stats[statistic], broken, strict=True)
    ]
    subtitle = f"{plural(len(stats), 'tensor')}: {', '.join(stats['state'].unique())}"
    cells = stats[["name", "layer"]].assign(value=stats[statistic].astype(float), hover=hover, marked=broken)
    return _heat_map(style.new_figure(title, subtitle), cells, statistic, "holds NaN or infinity")


def statistic_name(statistic: str) -> str:
    if statistic not in STATISTICS:
        raise CkptlabError(f"There is no statistic {statistic!r} to plot. Give one of {', '.join(STATISTICS)}.")
    return STATISTICS[statistic]


def diff_by_layer(diff: pd.DataFrame) -> go.Figure:
    """The relative change of each tensor, from what `ckptlab.diff` returns."""
    title, kinds = "Change by layer", diff["kind"].value_counts()
    if set(kinds.index) <= {"equal"}:
        return style.empty_figure(title, f"No difference in {plural(len(diff), 'tensor')}.")
    sizes = diff["relative_diff"]
    hover = [
        style.literal(f"{kind}: {detail}" if detail else kind) + f"<br>relative change {size:.3g}" * (size > 0)
        for kind, detail, size in zip(diff["kind"], diff["detail"], sizes, strict=True)
    ]
    marked = ~diff["kind"].isin(["equal", "rounding", "padding", "changed"]) | ~np.isfinite(sizes)
    marked |= (diff["kind"] == "changed") & (diff["shape_a"] != diff["shape_b"])
    cells = diff[["name", "layer"]].assign(value=sizes, hover=hover, marked=marked)
    figure = style.new_figure(title, ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()))
    mark = "is moved, scaled, zeroed, resized or on one side only, or differs in NaN or infinity"
    return _heat_map(figure, cells, "|b - a| / |a|", mark)


def _role(name: str, layer: str) -> str:
    """What a tensor is within its layer."""
    block = BLOCK_NAME.match(name)
    return name[block.end() :] if block and layer.endswith(str(int(block[2]))) else name


def _heat_map(figure: go.Figure, cells: pd.DataFrame, unit: str, mark: str) -> go.Figure:
    """`cells` has name, layer, value, hover and marked."""
    cells, roles, notes = _placed(cells.sort_values("layer", kind="stable"))
    layers = [str(layer) for layer in cells["layer"].unique()]
    colours, scale = _colours(cells["value"].to_numpy(), unit)
    z, hover = np.full((len(roles), len(layers)), None), np.full((len(roles), len(layers)), "", object)
    z[cells["y"], cells["x"]] = colours
    hover[cells["y"], cells["x"]] = [f"<b>{style.literal(name)}</b><br>" for name in cells["name"]] + cells["hover"]
    shared = {"text": hover.tolist(), "hoverinfo": "text", "hoverongaps": False, "xgap": 1, "ygap": 1}
    blank = np.where((hover != "") & pd.isna(z), 0, np.array(None))
    figure.add_heatmap(z=blank.tolist(), colorscale=[[0, style.GRID], [1, style.GRID]], showscale=False, **shared)
    figure.add_heatmap(z=z.tolist(), **scale, **shared)
    if (blank == 0).any():
        notes.append("A grey cell is zero, or has no value.")
    if len(marked := cells[cells["marked"]]):
        marker = {"symbol": "x", "size": 8, "color": style.ALARM, "line": {"color": style.SEAM, "width": 0.5}}
        figure.add_scatter(
            x=marked["x"].tolist(), y=marked["y"].tolist(), mode="markers", marker=marker, hoverinfo="skip"
        )
        notes.append(f"A crossed tensor {mark}.")
    rows = _axis(roles, range(len(roles))) | {"range": [len(roles) - 0.5, -0.5]}
    columns = _axis(layers, _ticks(layers)) | {"range": [-0.5, len(layers) - 0.5], "title_text": "Layer"}
    figure.update_layout(height=FRAME_HEIGHT + ROW_HEIGHT * max(len(roles), 5), xaxis=columns, yaxis=rows)
    return style.add_notes(figure, notes)


def _placed(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The cells with their x and y, the rows' labels, and notes. Many experts share a row, which shows the worst."""
    roles = pd.Series(list(map(_role, cells["name"], cells["layer"])), cells.index)
    if roles.nunique() > MOST_ROWS:
        roles = roles.str.replace(r"(?:(?<=\.)|(?<=weight)|(?<=bias))[0-9]+(?=\.|$)", "*", regex=True)
    y, labels = pd.factorize(roles)
    cells = cells.assign(x=pd.factorize(cells["layer"])[0], y=y, size=cells["value"].abs())
    kept = cells.sort_values(["marked", "size"], ascending=False).drop_duplicates(["x", "y"]).sort_values(["x", "y"])
    notes = ["Where tensors share a cell, it shows the largest, or one that is crossed."] * (len(kept) < len(cells))
    return kept, list(labels), notes


def _colours(values: Any, unit: str) -> tuple[list[float | None], dict[str, Any]]:
    """Each value's place on the colour scale, and that scale."""
    drawn = np.isfinite(values) & (values != 0)
    bar: dict[str, Any] = {"title": {"text": unit, "side": "right"}, "thickness": 10, "outlinewidth": 0}
    scale: dict[str, Any] = {"colorscale": FADE, "colorbar": bar, "zmin": 0, "zmax": values[drawn].max(initial=0) or 1}
    bar["tickformat"] = ".3~g"
    if not drawn.any():
        scale["showscale"] = False
    elif (low := values[drawn].min()) < 0:
        reach = abs(values[drawn]).max()
        scale |= {"colorscale": SIGNED, "zmin": -reach, "zmax": reach}
    elif scale["zmax"] >= LOG_FROM * low:
        values, first, last = np.log10(np.where(drawn, values, 1)), math.log10(low), math.log10(scale["zmax"])
        powers = list(range(math.floor(first), math.ceil(last) + 1, int(last - first) // 6 + 1))
        bar |= {"tickvals": powers, "ticktext": [f"{float(f'1e{power}'):g}" for power in powers]}
        scale |= {"zmin": powers[0], "zmax": max(last, powers[-1])}
    return [float(value) if shown else None for value, shown in zip(values, drawn, strict=True)], scale


def _ticks(layers: Sequence[str]) -> Sequence[int]:
    """Every layer of a small model; of a large one, blocks at even steps. The rows name the other modules."""
    if len(layers) <= MOST_LABELS:
        return range(len(layers))
    blocks = [at for at, label in enumerate(layers) if label[-1:].isdigit()] or list(range(len(layers)))
    return blocks[:: 1 << ((len(blocks) - 1) // MOST_LABELS).bit_length()]


def _axis(labels: Sequence[str], ticks: Sequence[int]) -> dict[str, Any]:
    short = [label if len(label) <= LONGEST_LABEL else f"…{label[1 - LONGEST_LABEL :]}" for label in labels]
    return {"tickvals": list(ticks), "ticktext": [style.literal(short[at]) for at in ticks], "showgrid": False}
