"""Where a checkpoint's disk space went."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.plots import style

KINDS = {"weight": "Weights", "master": "Masters", "unnamed": "Unnamed state"}
MOMENTS = "Moments"
NEEDED, SPARE = "Each tensor, once", "All else"
ROW_HEIGHT = 30  # pixels


def disk(files: pd.DataFrame, tensors: pd.DataFrame) -> go.Figure:
    """A bar for each use of the bytes in a `files` frame. `tensors` says which states its payload is."""
    title, total = "Where the disk went", int(files["bytes"].sum())
    if not total:
        return style.empty_figure(title, "The files are empty.")
    uses = {NEEDED: _payload(files, tensors), SPARE: _rest(files)}
    uses = {group: {use: size for use, size in sizes.items() if size > 0} for group, sizes in uses.items()}
    largest = max(size for sizes in uses.values() for size in sizes.values())
    unit, unit_name = style.unit_for(largest)
    figure = style.new_figure(title, f"{format_bytes(total)} in {plural(len(files), 'file')}")
    for (group, sizes), colour in zip(uses.items(), (style.BLUE, style.ORANGE), strict=True):
        figure.add_bar(
            name=group,
            orientation="h",
            y=list(sizes),
            x=[size / unit for size in sizes.values()],
            text=[f"{format_bytes(size)}, {size / total:.1%}" for size in sizes.values()],
            textposition="outside",
            cliponaxis=False,
            hoverinfo="y+text",
            marker_color=colour,
        )
    return figure.update_layout(
        barmode="overlay",
        height=140 + ROW_HEIGHT * sum(map(len, uses.values())),
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        xaxis={"title_text": f"Size, in {unit_name}", "showgrid": True, "range": [0, 1.5 * largest / unit]},
        yaxis={"autorange": "reversed", "showgrid": False},
    )


def _payload(files: pd.DataFrame, tensors: pd.DataFrame) -> dict[str, float]:
    """Shared out by the tensors' sizes, as views and compression can make them larger than their files."""
    sizes = tensors["bytes"].groupby([KINDS.get(state, MOMENTS) for state in tensors["state"]]).sum()
    scale = files["payload_bytes"].sum() / max(sizes.sum(), 1)
    return {kind: sizes.get(kind, 0) * scale for kind in ("Weights", "Masters", MOMENTS, "Unnamed state")}


def _rest(files: pd.DataFrame) -> dict[str, float]:
    unread = files["role"] == "other"
    return {
        "Replicas and copies": files["copy_bytes"].sum(),
        "Padding and dead storage": files["padding_bytes"].sum(),
        "Headers and trainer state": files["other_bytes"][~unread].sum(),
        "Other files": files["other_bytes"][unread].sum(),
    }
