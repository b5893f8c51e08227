"""A run's timeline: its loss, above a heat map of its layers by its steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import plural
from ckptlab.errors import CkptlabError
from ckptlab.plots import style
from ckptlab.plots.wide_scale import colour_scale, places_of, short, usual_value

# The columns of a history that can be drawn, each with its name for people.
MEASURES = {
    "relative_update": "Update relative to the weights",
    "update": "Size of the update",
    "norm": "Norm of the weights",
    "max_abs": "Largest weight",
    "adam_step": "Adam's step",
    "adam_ratio": "Adam's ratio",
}
SAFE = "#009E73"  # the step to go back to
# What a cell is when it has no place on the colour scale.
COLOURED, EMPTY, NOT_FINITE = 0, 1, 2
BACKGROUNDS = [[0, "rgba(0, 0, 0, 0)"], [0.5, "rgba(128, 128, 128, 0.14)"], [1, "#F2D024"]]
LOSS_HEIGHT, GAP, MAP_HEIGHT, LEAST_ROW, MOST_ROW, LABEL_HEIGHT = 130, 18, 520, 3, 34, 15  # pixels
MOST_LOSSES, MOST_STEP_LABELS, MOST_COLUMNS_WITH_TEXT, LONGEST_LABEL = 2000, 14, 14, 28
LOG_FROM = 30  # the ratio of the highest loss to the lowest


def timeline(
    history: pd.DataFrame,
    steps: pd.DataFrame,
    losses: pd.DataFrame,
    findings: pd.DataFrame | None = None,
    measure: str = "relative_update",
    layer: str | None = None,
) -> go.Figure:
    """Draw a run's frames. With a `layer`, its experts are the rows.

    `history` may lack the steps that are not read yet. `losses` has the rows of the log that saved a loss, be it NaN.
    """
    title, numbers = measure_name(measure), [int(step) for step in steps["step"]]
    cells = _cells(history, layer)
    rows = list(dict.fromkeys(cells["row"]))
    if cells.empty and losses.empty:
        return style.empty_figure("Timeline", "The steps have saved no loss, and their values have not been read.")
    title += ", by layer" if layer is None else f", by expert of layer {layer}"
    figure = style.new_figure(title if rows else "Loss", _subtitle(history, len(numbers)))
    row_height = min(max(MAP_HEIGHT // max(len(rows), 1), LEAST_ROW), MOST_ROW)
    _lay_out(figure, numbers, LOSS_HEIGHT * (not losses.empty), row_height * len(rows))

    notes = _add_loss(figure, losses, numbers) if len(losses) else ["The steps have saved no loss."]
    marked = _marked_cells(findings, layer, numbers, rows)
    if rows:
        notes += _add_map(figure, cells, measure, numbers, rows, row_height)
        wanted = {y for _, y, _ in marked[:1]}
        figure.update_layout(yaxis=_row_axis(rows, row_height, wanted, "Layer" if layer is None else "Expert"))
        notes += _add_marks(figure, marked, row_height)
    if findings is not None:
        _add_verdict(figure, findings.attrs, numbers)
    if rows and len(set(np.diff(numbers))) > 1 and "update" in measure:
        notes.append("The steps are unevenly spaced, and a longer interval has a larger update.")
    return style.add_notes(figure, notes)


def measure_name(measure: str) -> str:
    if measure not in MEASURES:
        raise CkptlabError(f"There is no measure {measure!r} to plot. Give one of {', '.join(MEASURES)}.")
    return MEASURES[measure]


def _cells(history: pd.DataFrame, layer: str | None) -> pd.DataFrame:
    """Return the rows of `history` to draw, in order, each with the label of its `row`."""
    is_expert = history["expert"].notna()
    if layer is None:
        cells = history[~is_expert].sort_values("layer", kind="stable")
        return cells.assign(row=cells["layer"].astype(str))
    cells = history[is_expert & (history["layer"].astype(str) == str(layer))].sort_values("expert", kind="stable")
    if cells.empty and len(history):
        raise CkptlabError(f"There is no layer {layer!r} with experts. Leave `layer` out to draw every layer.")
    return cells.assign(row=cells["expert"].astype(str))


def _subtitle(history: pd.DataFrame, count: int) -> str:
    if history.empty:
        return f"{plural(count, 'saved step')}. Their values have not been read."
    share, read = history.attrs.get("share", 1), history["step"].nunique()
    extent = f"Sampled: {100 * share:g}% of each tensor" if share < 1 else "Every value"
    return f"{extent}, in " + f"{read:,} of " * (read < count) + plural(count, "step")


def _lay_out(figure: go.Figure, numbers: Sequence[int], loss_height: int, map_height: int) -> None:
    """Stack the two panels on one axis, which has a column for each saved step."""
    both, margin = loss_height + GAP * bool(loss_height and map_height) + map_height, figure.layout.margin
    ticks = _round_columns(numbers)
    columns = {"tickvals": list(ticks), "ticktext": [f"{numbers[at]:,}" for at in ticks], "title_text": "Saved step"}
    columns |= {"range": [-0.5, len(numbers) - 0.5], "anchor": "y" if map_height else "y2"}
    top = figure.layout.yaxis.to_plotly_json() | {"domain": [1 - loss_height / both if loss_height else 0, 1]}
    figure.update_layout(
        height=both + margin.t + margin.b,
        showlegend=False,
        xaxis=columns,
        yaxis={"domain": [0, map_height / both or 1], "visible": bool(map_height)},
        yaxis2=top | {"title": {**top["title"], "text": "Loss"}, "nticks": 5, "visible": bool(loss_height)},
    )


def _round_columns(numbers: Sequence[int]) -> range:
    """Return the columns to label: evenly spaced, and starting at the roundest step that will do."""
    strides = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    stride = next(one for one in strides if len(numbers) <= one * MOST_STEP_LABELS)
    return range(max(range(stride), key=lambda at: math.gcd(numbers[at], 10**9)), len(numbers), stride)


def _add_loss(figure: go.Figure, losses: pd.DataFrame, numbers: Sequence[int]) -> list[str]:
    """Draw the loss. Steps between two saves lie between their columns, and those before the first in its left half."""
    if len(losses) > MOST_LOSSES:  # the highest of each stretch, so that no spike is lost
        stretch = np.arange(len(losses)) * MOST_LOSSES // len(losses)
        losses = losses.loc[losses["loss"].fillna(math.inf).groupby(stretch).idxmax()]
    steps, values = losses["step"].to_numpy(float), losses["loss"].to_numpy(float)
    x = np.interp(steps, [min(steps[0], numbers[0] - 1), *numbers], [-0.5, *range(len(numbers))]).round(4)
    finite, hover = values[is_finite := np.isfinite(values)], "Step %{text}<br>loss %{y:.4g}<extra></extra>"
    labels, line = np.array([f"{step:,.0f}" for step in steps]), {"color": style.AMOUNT, "width": 2}
    figure.add_scatter(
        x=x.tolist(),
        y=np.where(is_finite, values, np.array(None)).tolist(),
        text=labels.tolist(),
        mode="lines+markers" if len(steps) <= len(numbers) else "lines",
        line=line,
        yaxis="y2",
        hovertemplate=hover,
    )
    if len(finite) and 0 < LOG_FROM * finite.min() <= finite.max():
        figure.update_layout(yaxis2={"type": "log", "exponentformat": "e", "minorloglabels": "none"})
    if is_finite.all():
        return []
    figure.add_scatter(
        x=x[~is_finite].tolist(),
        y=[finite.max(initial=1e-30)] * int((~is_finite).sum()),
        text=labels[~is_finite].tolist(),
        mode="markers",
        marker={"symbol": "x-thin", "size": 6, "line": {"color": style.ALARM, "width": 1.5}},
        yaxis="y2",
        hovertemplate="Step %{text}<br>the loss is NaN or infinite<extra></extra>",
    )
    return ["Crosses mark a loss that is NaN or infinite."]


def _add_map(
    figure: go.Figure, cells: pd.DataFrame, measure: str, numbers: Sequence[int], rows: Sequence[str], row_height: int
) -> list[str]:
    """Draw the heat map. Its lower trace takes hovers and clicks, and has each cell's step and row as `customdata`."""
    y, x = pd.Index(rows).get_indexer(cells["row"]), pd.Index(numbers).get_indexer(cells["step"])
    values, bad = cells[measure].to_numpy(float), cells["non_finite"].to_numpy()
    kinds = np.where((bad > 0) | np.isinf(values), NOT_FINITE, np.where(values > 0, COLOURED, EMPTY))
    words = [_words(value, count) for value, count in zip(values, bad, strict=True)]

    def grid(items: Any) -> list[list[Any]]:
        placed = np.full((len(rows), len(numbers)), None)
        placed[y, x] = np.fromiter(items, object, len(x))
        return placed.tolist()

    gaps = {"xgap": int(len(numbers) <= 100), "ygap": int(row_height > 2 * LEAST_ROW), "hoverongaps": False}
    figure.add_heatmap(
        z=grid(kinds.tolist()),
        customdata=grid(zip(cells["step"].tolist(), map(style.literal, cells["row"]), words, strict=True)),
        hovertemplate="Step %{customdata[0]:,}<br><b>%{customdata[1]}</b>: %{customdata[2]}<extra></extra>",
        colorscale=BACKGROUNDS,
        zmin=COLOURED,
        zmax=NOT_FINITE,
        showscale=False,
        **gaps,
    )
    notes = ["Yellow cells hold NaN or infinity."] * bool((kinds == NOT_FINITE).any())
    is_first = (x == x.min()) & ("update" in measure)
    notes += ["The first step has no update."] * bool(is_first.any())
    notes += ["Grey cells are zero, or have no such figure."] * bool((kinds == EMPTY)[~is_first].any())
    notes += ["Blank columns are steps that have not been read, or cannot be."] * (len(set(x)) < len(numbers))
    is_dark, is_yellow = np.zeros(len(kinds), bool), kinds == NOT_FINITE
    if (is_coloured := kinds == COLOURED).any():
        usual = usual_value(values[is_coloured], x[is_coloured])
        places = places_of(np.where(is_coloured, values, usual), usual)
        z = grid(round(float(place), 3) if shown else None for place, shown in zip(places, is_coloured, strict=True))
        figure.add_heatmap(z=z, hoverinfo="skip", **colour_scale(places, usual, figure.layout.yaxis.domain[1]), **gaps)
        is_dark = is_coloured & (values > 5 * usual)
    if len(numbers) <= MOST_COLUMNS_WITH_TEXT and row_height >= LABEL_HEIGHT:
        texts = np.array(
            ["NaN/inf" if kind == NOT_FINITE else short(one) for one, kind in zip(values, kinds, strict=True)]
        )
        # No text is empty, as plotly would leave that point's place empty in later figures too.
        is_plain = ~(is_dark | is_yellow | np.isnan(values))
        for shown, font in ((is_dark, {"color": "#fff"}), (is_yellow, {"color": "#000"}), (is_plain, {})):
            points = {"x": x[shown].tolist(), "y": y[shown].tolist(), "text": texts[shown].tolist()}
            figure.add_scatter(**points, mode="text", textfont={"size": 11, **font}, hoverinfo="skip")
    return notes


def _words(value: float, non_finite: int) -> str:
    if non_finite:
        return f"{non_finite:,} NaN or infinite"
    return "no such figure" if math.isnan(value) else f"{value:.3g}"


def _row_axis(rows: Sequence[str], row_height: int, wanted: set[int], title: str) -> dict[str, Any]:
    """Label as many rows as there is room for: first those that are wanted, then the ends, then evenly."""
    apart, ticks = math.ceil(LABEL_HEIGHT / row_height), list[int]()
    every = 1 << (apart - 1).bit_length()
    even = (at for at, row in enumerate(rows) if (int(row) if row.isdecimal() else at) % every == 0)
    for at in (*wanted, 0, len(rows) - 1, *even):
        if all(abs(at - other) >= apart for other in ticks):
            ticks.append(at)
    cut = (row if len(row) <= LONGEST_LABEL else f"…{row[1 - LONGEST_LABEL :]}" for row in (rows[at] for at in ticks))
    labels = [
        f"<b>{text}</b>" if at in wanted else text for at, text in zip(ticks, map(style.literal, cut), strict=True)
    ]
    return {
        "tickvals": ticks,
        "ticktext": labels,
        "range": [len(rows) - 0.5, -0.5],
        "showgrid": False,
        "title_text": title,
    }


def _marked_cells(
    findings: pd.DataFrame | None, layer: str | None, numbers: Sequence[int], rows: Sequence[str]
) -> list[tuple[int, int, bool]]:
    """Return the column and row of each finding that has a cell, and whether that is the suspect."""
    if findings is None:
        return []
    own = findings if layer is None else findings[findings["layer"] == str(layer)]
    places = zip(own["step"], own["layer"], own["layer" if layer is None else "expert"].astype(str), strict=True)
    suspect = findings.attrs.get("suspect_step"), findings.attrs.get("suspect_layer")
    cells = (
        (numbers.index(step), rows.index(row), (step, of) == suspect)
        for step, of, row in places
        if row in rows and pd.notna(step) and step in numbers
    )
    return list(dict.fromkeys(cells))


def _add_marks(figure: go.Figure, marked: Sequence[tuple[int, int, bool]], row_height: int) -> list[str]:
    """Frame the cells that findings name. A cell that is too small to see gets a ring."""
    is_small = row_height < LABEL_HEIGHT or figure.layout.xaxis.range[1] > 60
    for x, y, is_suspect in marked[: MOST_STEP_LABELS * 4]:
        line = {"color": style.ALARM, "width": 3 if is_suspect else 1.5, "dash": "solid" if is_suspect else "dot"}
        if is_small:
            reach = 9 if is_suspect else 6  # pixels
            place = {"xsizemode": "pixel", "ysizemode": "pixel", "xanchor": x, "yanchor": y}
            figure.add_shape(type="circle", x0=-reach, x1=reach, y0=-reach, y1=reach, line=line, **place)
        else:
            figure.add_shape(type="rect", x0=x - 0.5, x1=x + 0.5, y0=y - 0.5, y1=y + 0.5, line=line)
    return ["A dotted outline marks another finding."] * any(not is_suspect for *_, is_suspect in marked)


def _add_verdict(figure: go.Figure, verdict: dict[str, Any], numbers: Sequence[int]) -> None:
    """Flag the step that went wrong and the one to go back to, with a line down to the heat map."""
    suspect, layer, good = (verdict.get(key) for key in ("suspect_step", "suspect_layer", "newest_good_step"))
    wrong = f"Went wrong: step {suspect or 0:,}" + f", layer {style.literal(layer or '')}" * bool(layer)
    advice = f"{'Newest good:' if suspect is None else 'Go back to'} step {good or 0:,}"
    floor = figure.layout.yaxis.domain[1] * figure.layout.yaxis.visible
    for step, text, colour in ((good, advice, SAFE), (suspect, wrong, style.ALARM)):
        if step not in numbers:
            continue
        at = numbers.index(step)
        # The two flags point away from each other. One that would then leave the plot points back, a line lower.
        room = (at + 0.5) / len(numbers) if colour == SAFE else 1 - (at + 0.5) / len(numbers)
        is_left, is_lowered = (colour == SAFE) == (room > 0.25), room <= 0.25
        line = {"color": colour, "width": 1.5, "dash": "dash"}
        figure.add_shape(type="line", x0=at, x1=at, y0=floor, y1=1, yref="paper", line=line)
        figure.add_annotation(
            x=at,
            y=1,
            yref="paper",
            text=f"<b>{text}</b>",
            font={"color": "#fff"},
            bgcolor=colour,
            borderpad=2,
            showarrow=False,
            xanchor="right" if is_left else "left",
            yanchor="top" if is_lowered else "bottom",
        )
