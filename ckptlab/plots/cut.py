"""A picture of one tensor, coloured by the rank that saved each part."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.plots import style

COLOURS = style.KINDS
MOST_TICKS = 6
MOST_OUTLINED = 128  # pieces; beyond this, the outlines would hide them


class Patch(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def cut(shards: pd.DataFrame, shape: tuple[int, ...]) -> go.Figure:
    """`shards` has the rows of one tensor in one state, and `shape` is that of the whole tensor."""
    pieces = shards[(shards["role"] == "primary") & (shards["stop"] > shards["start"])]
    if pieces.empty:
        return style.empty_figure("How the tensor is cut", "It has no saved elements.")
    title = f"How {pieces['name'].iloc[0]} ({pieces['state'].iloc[0]}) is cut"
    axes = {axis for box in set(pieces["shape"]) for axis, size in enumerate(box) if axis and size < shape[axis]}
    if len(axes) > 1:
        return style.empty_figure(title, "It is cut on more axes than a picture has. ck.shards lists its pieces.")
    fold = axes.pop() if axes else int(len(shape) > 1)  # axes before it run down the picture, and the rest across
    rows = pieces.sort_values("rank", kind="stable").to_dict("records")
    marks = [(row, patch, not at) for row in rows for at, patch in enumerate(_patches(row, shape, fold))]
    figure = style.new_figure(title, _in_words(pieces, len(shards[shards["role"] != "primary"])))
    figure.add_bar(
        x=[patch.left + patch.width / 2 for _, patch, _ in marks],
        width=[patch.width for _, patch, _ in marks],
        base=[patch.top for _, patch, _ in marks],
        y=[patch.height for _, patch, _ in marks],
        text=[f"rank {style.rank_label(row['rank'])}" * (big and len(rows) <= MOST_OUTLINED) for row, _, big in marks],
        textposition="inside",
        insidetextanchor="middle",
        marker=_fill([row["rank"] for row, _, _ in marks])
        | {"line": {"color": style.SEAM, "width": 0.5 * (len(COLOURS) < len(rows) <= MOST_OUTLINED)}},
        hovertext=[_hover(row) for row, _, _ in marks],
        hoverinfo="text",
    )
    whole = {"showgrid": False, "tickformat": ",d"}
    height, width = math.prod(shape[:fold]), math.prod(shape[fold:])
    return figure.update_layout(
        barmode="overlay",
        uniformtext={"minsize": 9, "mode": "hide"},
        xaxis=whole | _axis(shape, fold, len(shape)) | {"range": [0, width]},
        yaxis=whole | _axis(shape, 0, fold) | {"range": [height, 0], "visible": bool(fold)},
        height=style.HEIGHT if fold else 220,
    )


def _patches(piece: dict[str, Any], shape: tuple[int, ...], fold: int) -> list[Patch]:
    """The largest first."""
    box, offset = piece["shape"], piece["offset"]
    top = offset[0] * math.prod(shape[1:fold]) if fold else 0
    left = offset[fold] * math.prod(shape[fold + 1 :]) if shape else 0
    parts = _rows_of(piece["start"], piece["stop"], math.prod(box[fold:]))
    moved = (part._replace(top=top + part.top, left=left + part.left) for part in parts)
    return sorted(moved, key=lambda patch: -patch.height * patch.width)


def _rows_of(start: int, stop: int, width: int) -> Iterator[Patch]:
    """A flat range is the end of one row, some whole rows, and the start of another."""
    while start < stop:
        row, column = divmod(start, width)
        whole = 0 if column else (stop - start) // width
        patch = Patch(row, 0, whole, width) if whole else Patch(row, column, 1, min(width - column, stop - start))
        yield patch
        start += patch.height * patch.width


def _fill(ranks: list[Any]) -> dict[str, Any]:
    """A colour for each of a few ranks, and a scale for many."""
    distinct = list(dict.fromkeys(ranks))
    if len(distinct) > len(COLOURS) and not any(map(pd.isna, distinct)):
        bar = {"title": {"text": "Rank", "side": "right"}, "thickness": 10, "outlinewidth": 0}
        return {"color": ranks, "colorscale": "Viridis", "colorbar": bar}
    colours = {rank: style.GREY if pd.isna(rank) else COLOURS[at % len(COLOURS)] for at, rank in enumerate(distinct)}
    return {"color": [colours[rank] for rank in ranks]}


def _axis(shape: tuple[int, ...], first: int, end: int) -> dict[str, Any]:
    words = f"Axes {first} to {end - 1}, flattened" if end - first > 1 else f"Axis {first}" if shape else ""
    step = 1 << (math.prod(shape[first:end]) // MOST_TICKS).bit_length()
    return {"title_text": words, "tick0": 0, "dtick": step}


def _in_words(pieces: pd.DataFrame, repeats: int) -> str:
    words = f"{format_bytes(pieces['bytes'].sum())} in {plural(len(pieces), 'piece')}"
    if pieces["rank"].notna().all():
        words += f" on {plural(pieces['rank'].nunique(), 'rank')}"
    return words + (f"; not drawn: {plural(repeats, 'repeated piece')}" if repeats else "")


def _hover(piece: dict[str, Any]) -> str:
    text = f"<b>Rank {style.rank_label(piece['rank'])}</b>: {format_bytes(piece['bytes'])}"
    text += f"<br>box {list(piece['shape'])} at {list(piece['offset'])}"
    if piece["stop"] - piece["start"] < math.prod(piece["shape"]):
        text += f"<br>its elements from {piece['start']:,} up to {piece['stop']:,}"
    return text
