"""Where a checkpoint's disk space went."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.plots import style
from ckptlab.plots.bars import state_colours

LABELS = {
    "weight": "Weights",
    "master": "Masters",
    "exp_avg": "First moments",
    "exp_avg_sq": "Second moments",
    "unnamed": "Unnamed state",
}
ROW_HEIGHT = 30  # pixels


def disk(files: pd.DataFrame, tensors: pd.DataFrame) -> go.Figure:
    """A bar for each use of the bytes in a `files` frame. `tensors` says which states its payload is."""
    title, total = "Where the disk went", int(files["bytes"].sum())
    if not total:
        return style.empty_figure(title, "The files are empty.")
    payload = _payload(files, tensors)
    bars = [
        (LABELS.get(state, state), payload[state], colour) for state, colour in state_colours(list(payload)).items()
    ]
    bars += [(use, size, style.GREY) for use, size in _rest(files).items()]
    uses, sizes, colours = zip(
        *((style.literal(use), size, colour) for use, size, colour in bars if size > 0), strict=True
    )
    unit, unit_name = style.unit_for(max(sizes))
    figure = style.new_figure(title, f"{format_bytes(total)} in {plural(len(files), 'file')}").add_bar(
        orientation="h",
        y=uses,
        x=[size / unit for size in sizes],
        text=[f"{format_bytes(size)}, {size / total:.1%}" for size in sizes],
        textposition="outside",
        cliponaxis=False,
        hoverinfo="y+text",
        marker_color=colours,
    )
    return figure.update_layout(
        height=140 + ROW_HEIGHT * len(uses),
        xaxis={"title_text": f"Size, in {unit_name}", "showgrid": True, "range": [0, 1.5 * max(sizes) / unit]},
        yaxis={"autorange": "reversed", "showgrid": False, "type": "category"},
    )


def _payload(files: pd.DataFrame, tensors: pd.DataFrame) -> dict[str, float]:
    """Share the payload out by the states' sizes, as views and compression can make them larger than their files."""
    sizes = tensors.groupby("state", observed=True, sort=False)["bytes"].sum()
    scale = files["payload_bytes"].sum() / max(sizes.sum(), 1)
    return {str(state): size * scale for state, size in sizes.items()}


def _rest(files: pd.DataFrame) -> dict[str, float]:
    unread = files["role"] == "other"
    return {
        "Replicas and copies": files["copy_bytes"].sum(),
        "Padding and dead storage": files["padding_bytes"].sum(),
        "Headers and trainer state": files["other_bytes"][~unread].sum(),
        "Other files": files["other_bytes"][unread].sum(),
    }
