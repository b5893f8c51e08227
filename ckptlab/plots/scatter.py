"""Layouts as points: memory against traffic."""

import math

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.core.topology import AXES
from ckptlab.plots import style

SYMBOLS = {"ZeRO-0": "circle", "ZeRO-1": "square", "ZeRO-2": "diamond", "ZeRO-3": "triangle-up", "FSDP": "cross"}
LOGARITHMIC_FROM = 10  # the ratio of the largest value to the least


def layouts(layouts: pd.DataFrame) -> go.Figure:
    """The legal rows of a `layouts` frame. Those that do not fit are hollow, and the first is ringed."""
    title, limit = "Memory against traffic, for each layout", layouts.attrs.get("gpu_memory")
    rows = layouts[layouts["memory_bytes"].notna()]
    if rows.empty:
        return style.empty_figure(title, "No layout is legal.")
    stages = pd.Series(["FSDP" if pd.isna(stage) else f"ZeRO-{stage}" for stage in rows["zero_stage"]], rows.index)
    fits = rows["memory_bytes"] <= (limit or math.inf)
    memory, traffic = rows["memory_bytes"].astype(float), rows["traffic_bytes"].astype(float)
    (x_unit, x_name), (y_unit, y_name) = style.unit_for(traffic.median()), style.unit_for(memory.median())
    names = [f"{_degrees(row)} {stage}" for (_, row), stage in zip(rows.iterrows(), stages, strict=True)]
    hovers = pd.Series(names, rows.index).map("<b>{}</b><br>".format) + [
        f"{format_bytes(held)} held, {format_bytes(sent)} sent, bubble {bubble * 100:.0f}&#37;"
        for held, sent, bubble in zip(memory, traffic, rows["bubble"], strict=True)
    ]
    counted = plural(len(rows), "layout") + (f", of which {fits.sum()} fit (filled)" if limit else "")
    figure = style.new_figure(title, f"{counted}; ranked first, and ringed: {names[0]}")
    for (stage, symbol), colour in zip(SYMBOLS.items(), style.KINDS, strict=False):
        if (chosen := stages == stage).any():
            place = {"x": (traffic[chosen] / x_unit).tolist(), "y": (memory[chosen] / y_unit).tolist()}
            marker = {"color": colour, "size": 9, "symbol": [symbol + "-open" * (not fit) for fit in fits[chosen]]}
            figure.add_scatter(name=stage, mode="markers", marker=marker, hovertext=hovers[chosen].tolist(), **place)
    ring = {"symbol": "circle-open", "size": 22, "color": style.GREY, "line": {"width": 2}}
    figure.update_traces(hoverinfo="text").add_scatter(
        x=[traffic.iloc[0] / x_unit], y=[memory.iloc[0] / y_unit], marker=ring, showlegend=False, hoverinfo="skip"
    )
    if limit:
        style.add_limit(figure, limit, y_unit)
    figure.update_layout(
        showlegend=True,
        xaxis=_axis(f"Sent by the busiest rank in a step, in {x_name}", traffic),
        yaxis=_axis(f"Peak memory, in {y_name}", pd.Series([*memory, limit or memory.max()])),
    )
    return style.add_notes(figure, layouts.attrs.get("notes", ()))


def _degrees(row: pd.Series) -> str:
    return " ".join(f"{axis}={int(row[axis])}" for axis in AXES if axis != "ep" or row[axis] > 1)


def _axis(title: str, values: pd.Series) -> dict[str, object]:
    axis: dict[str, object] = {"title_text": title, "showgrid": True, "tickformat": ",~r"}
    if 0 < values.min() < values.max() / LOGARITHMIC_FROM:
        ticks = [digit * 10.0**power for power in range(-6, 7) for digit in (1, 3)]
        return axis | {"type": "log", "tickvals": ticks, "title_text": f"{title} (log)"}
    return axis | {"rangemode": "tozero"}
