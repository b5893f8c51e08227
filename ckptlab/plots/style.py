"""What every figure shares: the palette, the frame around the marks, and units."""

import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, scale_of

# Most are from Okabe and Ito's palette. Each stands for one state of a tensor in every figure, and for nothing else.
STATE_COLOURS = {
    "weight": "#0072B2",
    "master": "#E69F00",
    "exp_avg": "#009E73",
    "exp_avg_sq": "#56B4E9",
    "gradient": "#CC79A7",
    "activation": "#F2C9A0",
}
ALARM = "#D55E00"  # a limit, or a value that is not finite
AMOUNT = "#7660C8"  # a plain quantity, as in a histogram or a heat map
GREY = "#999999"  # overhead, and what is unknown
# For ranks, operations and other kinds that a legend names. Most are from Paul Tol's muted palette.
KINDS = ("#CC6677", "#DDCC77", "#882255", "#999933", "#AA4499", "#44AA99", "#8C613C", "#C5B8F0")
SPARE_PATTERNS = ("", "/", ".", "x")
# Greys that read on a light page and on a dark one.
GRID, AXIS = "rgba(128, 128, 128, 0.2)", "rgba(128, 128, 128, 0.6)"
SEAM = "rgba(255, 255, 255, 0.7)"  # between marks of one colour

FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"
UNIT_WORDS = ("bytes", "kilobytes", "megabytes", "gigabytes", "terabytes", "petabytes")
HEIGHT, BOTTOM_MARGIN, NOTE_LINE_HEIGHT = 380, 52, 16  # pixels
NOTE_WIDTH = 100  # characters; plotly does not wrap text itself
MOST_TICKS = 10
FEWEST_SLOTS = 4  # so that a lone bar does not fill the plot
UNKNOWN = "unknown"

# Plotly reads tags, $LaTeX$ and %{templates} in any label.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"})


def literal(text: str) -> str:
    """`text`, such that plotly shows it as it is."""
    return text.translate(_ENTITIES)


def unit_for(largest: float) -> tuple[int, str]:
    """The bytes in the unit that suits `largest`, and its name."""
    power = scale_of(largest, len(UNIT_WORDS))
    return 1000**power, UNIT_WORDS[power]


def rank_label(rank: object) -> str:
    return UNKNOWN if pd.isna(rank) else str(rank)


def rank_axis(title: str, labels: Sequence[str]) -> dict[str, Any]:
    """An axis of ranks, ticked at a power of two since that is how jobs are laid out."""
    step = 1 << (max(len(labels) - 1, 0) // MOST_TICKS).bit_length()
    ticks = list(labels[::step])
    if labels and labels[-1] == UNKNOWN:
        ticks[-1] = UNKNOWN
    return {"title_text": title, "type": "category", "categoryarray": labels, "tickvals": ticks, "tickangle": 0}


def bar_axis(title: str, labels: Sequence[str]) -> dict[str, Any]:
    spare = max(FEWEST_SLOTS - len(labels), 0) / 2
    return rank_axis(title, labels) | {"range": [-0.5 - spare, len(labels) - 0.5 + spare]}


def new_figure(title: str, subtitle: str = "") -> go.Figure:
    axis = {
        "automargin": True,
        "gridcolor": GRID,
        "linecolor": AXIS,
        "zeroline": False,
        "ticks": "",
        "ticklabelstandoff": 4,
    }
    axis["title"] = {"standoff": 8, "font": {"size": 12}}
    heading = {
        "text": literal(title),
        "font": {"size": 15, "weight": 600},
        "subtitle": {"text": literal(subtitle), "font": {"size": 12}},
    }
    return go.Figure(
        layout={
            "template": {},
            "height": HEIGHT,
            "margin": {"l": 60, "r": 12, "t": 72, "b": BOTTOM_MARGIN},
            "font": {"family": FONT, "size": 12},
            "title": heading | {"x": 0, "xanchor": "left", "y": 1, "yanchor": "top", "pad": {"t": 10, "l": 2}},
            "xaxis": axis | {"showgrid": False, "showline": True},
            "yaxis": axis,
            "hoverlabel": {"namelength": -1},
        }
    )


def empty_figure(title: str, reason: str) -> go.Figure:
    """A heading that says why there is nothing to draw, in place of bare axes."""
    hidden = {"visible": False}
    return new_figure(title, reason).update_layout(xaxis=hidden, yaxis=hidden, height=90, margin={"b": 8})


def add_limit(figure: go.Figure, limit: int, unit: int) -> go.Figure:
    """A dashed line at the GPU's memory. An unseen point keeps it in view."""
    name, line = f"GPU limit, {format_bytes(limit)}", {"color": ALARM, "dash": "dash", "width": 2}
    figure.add_hline(y=limit / unit, line=line, name=name, showlegend=True)
    unseen = {"mode": "markers", "marker": {"opacity": 0}, "showlegend": False, "hoverinfo": "skip"}
    return figure.add_scatter(x=figure.data[0].x[:1], y=[limit / unit], **unseen)


def add_notes(figure: go.Figure, notes: Sequence[str]) -> go.Figure:
    """Write `notes` under the plot, which grows to hold them."""
    lines = [
        line for note in notes for line in textwrap.wrap(note, NOTE_WIDTH, initial_indent="• ", subsequent_indent="   ")
    ]
    if not lines:
        return figure
    margin, room = figure.layout.margin, NOTE_LINE_HEIGHT * len(lines) + 12
    figure.update_layout(meta={"notes": list(notes), "room": room}).add_annotation(
        name="notes",
        text="<br>".join(map(literal, lines)),
        showarrow=False,
        align="left",
        x=0,
        xref="paper",
        xanchor="left",
        xshift=-margin.l,
        y=0,
        yref="paper",
        yanchor="top",
        yshift=-margin.b - 4,
    )
    return figure.update_layout(height=figure.layout.height + room, margin={"b": margin.b + room})


def take_notes(figure: go.Figure) -> list[str]:
    """Undo `add_notes`, for a page that sets the notes itself."""
    layout = figure.layout
    if not layout.meta:
        return []
    notes, room = layout.meta["notes"], layout.meta["room"]
    layout.annotations = [one for one in layout.annotations if one.name != "notes"]
    layout.meta, layout.height, layout.margin.b = None, layout.height - room, layout.margin.b - room
    return list(notes)
