"""A stacked bar for each rank: its size by state, its memory by kind, and its traffic."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.core.topology import AXES
from ckptlab.errors import CkptlabError
from ckptlab.plots import style

STATE_COLOURS = style.STATE_COLOURS | {"unnamed": style.GREY}
OPS = ("all_reduce", "all_gather", "reduce_scatter", "reduce", "broadcast", "all_to_all", "send", "recv")
OP_COLOURS = dict(zip(OPS, style.KINDS, strict=True))
TRAFFIC_COLOURS = {
    "op": OP_COLOURS,
    "axis": dict(zip(("dp", "tp", "pp", "ep"), style.KINDS, strict=False)),
    "what": {f"{state}s": STATE_COLOURS[state] for state in ("gradient", "weight", "activation")},
}
HELD_COLOURS = {
    kind: STATE_COLOURS["exp_avg" if kind == "moment" else kind]
    for kind in ("weight", "gradient", "master", "moment", "activation")
}
FARTHEST_LIMIT = 20  # times the tallest bar; a line further up would flatten the bars
MOST_SPACED_BARS = 64  # beyond this, gaps between bars show as moiré


def rank_sizes(ranks: pd.DataFrame, title: str = "Bytes saved by each rank") -> go.Figure:
    """The bytes of each rank in a `ranks` frame, stacked by state."""
    sizes = _by_state(ranks)
    if not sizes.to_numpy().any():
        return style.empty_figure(title, "No rank has any tensor.")
    return _stacked(sizes, STATE_COLOURS, title, "Size", _places(ranks))


def before_after(before: pd.DataFrame, after: pd.DataFrame, old: str = "before", new: str = "after") -> go.Figure:
    """Two `ranks` frames side by side, on one scale. `old` and `new` name their layouts."""
    title, sizes = "Bytes saved by each rank, before and after", [_by_state(before), _by_state(after)]
    largest = [max(one.sum(axis=1), default=0) for one in sizes]
    if not any(largest):
        return style.empty_figure(title, "No rank has any tensor.")
    unit, unit_name = style.unit_for(max(largest))
    figure = style.new_figure(title, "The largest rank goes from {} to {}".format(*map(format_bytes, largest)))
    markers = _markers(list(dict.fromkeys(part for one in sizes for part in one if one[part].any())), STATE_COLOURS)
    frame = figure.layout.xaxis.to_plotly_json()
    for side, (ranks, name, domain) in enumerate(((before, old, [0, 0.48]), (after, new, [0.52, 1]))):
        labels = _add_bars(figure, sizes[side], markers, unit, _places(ranks), f"x{side + 1}")
        words = f"Rank, {style.literal(name)}".replace(" (", "<br>(")  # on one line, the two would meet
        axis = style.bar_axis(words, labels) | {"domain": domain, "anchor": "y"}
        if len(labels) > MOST_SPACED_BARS:  # half the width has no room for so many long numbers
            axis["tickvals"] = axis["tickvals"][::2]
        figure.update_layout({f"xaxis{side + 1}": frame}).update_layout({f"xaxis{side + 1}": axis})
    return _as_stacks(figure, max(map(len, sizes)), f"Size, in {unit_name}")


def _by_state(ranks: pd.DataFrame) -> pd.DataFrame:
    states = {column: column.removesuffix("_bytes") for column in ranks.columns if column.endswith("_bytes")}
    return ranks.set_index("rank")[list(states)].rename(columns=states).fillna(0)


def memory(memory: pd.DataFrame, gpu_memory: int | None = None) -> go.Figure:
    """What each rank holds, stacked by kind. Where some is offloaded, a line shows what stays on the GPU."""
    title, sizes = "Bytes held by each rank in training", _by_state(memory).drop(columns="offloaded")
    if not sizes.to_numpy().any():
        return style.empty_figure(title, "No rank has any tensor.")
    figure = _stacked(sizes, HELD_COLOURS, title, "Held", _places(memory))
    unit, on_gpu = style.unit_for(sizes.sum(axis=1).max())[0], memory["bytes"] - memory["offloaded_bytes"]
    if memory["offloaded_bytes"].any():
        figure.add_scatter(
            name="on the GPU, after offload",
            x=figure.data[0].x,
            y=(on_gpu / unit).tolist(),
            mode="lines+markers" if len(memory) <= MOST_SPACED_BARS else "lines",
            line={"color": style.ALARM, "shape": "hvh"},
            marker={"size": 9, "line": {"color": style.SEAM, "width": 1}},
            hovertext=[f"On the GPU: {format_bytes(size)}" for size in on_gpu],
            hoverinfo="text",
        )
    if gpu_memory:
        over = int((on_gpu > gpu_memory).sum())
        figure.layout.title.subtitle.text += (
            f"; {over:,} over the limit" if over else f"; all fit in {format_bytes(gpu_memory)}"
        )
        if gpu_memory <= FARTHEST_LIMIT * memory["bytes"].max():
            style.add_limit(figure, gpu_memory, unit)
    return style.add_notes(figure, memory.attrs.get("notes", ()))


def traffic(traffic: pd.DataFrame, by: str = "op") -> go.Figure:
    """The bytes that each rank sends in one optimizer step, stacked by a column, above the frame's notes."""
    title = "Bytes sent by each rank in one optimizer step"
    if by not in list(TRAFFIC_COLOURS):
        raise CkptlabError(f"Traffic cannot be stacked by={by!r}. Give 'op', 'axis' or 'what'.")
    if traffic.empty or not traffic["wire_bytes"].any():
        figure = style.empty_figure(title, "There is no modelled traffic to draw.")
    else:
        sent = traffic.groupby(["rank", by], observed=True)["wire_bytes"].sum().unstack(fill_value=0)
        figure = _stacked(sent, TRAFFIC_COLOURS[by], title, "Sent", [""] * len(sent))
    return style.add_notes(figure, traffic.attrs.get("notes", ()))


def _stacked(
    sizes: pd.DataFrame, colours: Mapping[str, str], title: str, measure: str, places: Sequence[str]
) -> go.Figure:
    """Draw stacked bars. `sizes` holds bytes, with a row for each rank and a column for each part of its bar."""
    totals = sizes.sum(axis=1)
    unit, unit_name = style.unit_for(totals.max())
    figure = style.new_figure(title, _balance(totals))
    markers = _markers([part for part in sizes.columns if sizes[part].any()], colours)
    labels = _add_bars(figure, sizes, markers, unit, places)
    return _as_stacks(figure, len(labels), f"{measure}, in {unit_name}").update_xaxes(style.bar_axis("Rank", labels))


def _add_bars(
    figure: go.Figure,
    sizes: pd.DataFrame,
    markers: Mapping[str, object],
    unit: int,
    places: Sequence[str],
    xaxis: str = "x",
) -> list[str]:
    """Add a trace for each part of `sizes`, and return the bars' labels."""
    labels, listed = [style.rank_label(rank) for rank in sizes.index], {bar.name for bar in figure.data}
    headings = [
        f"<b>Rank {label}</b>{place}: {format_bytes(total)}"
        for label, place, total in zip(labels, places, sizes.sum(axis=1), strict=True)
    ]
    for order, part in enumerate(markers):
        if part not in sizes or not sizes[part].any():
            continue
        name = style.literal(part)
        figure.add_bar(
            name=name,
            x=labels,
            y=(sizes[part] / unit).tolist(),
            xaxis=xaxis,
            marker=markers[part],
            legendgroup=name,
            legendrank=order,
            showlegend=name not in listed,
            hovertext=[f"{top}<br>{name}: {format_bytes(n)}" for top, n in zip(headings, sizes[part], strict=True)],
            hoverinfo="text",
        )
    return labels


def _as_stacks(figure: go.Figure, bars: int, measure: str) -> go.Figure:
    return figure.update_layout(
        barmode="stack",
        bargap=0.25 if bars <= MOST_SPACED_BARS else 0,
        showlegend=True,
        legend={"traceorder": "reversed"},
        yaxis={"title_text": measure},
    )


def state_colours(states: Sequence[str]) -> dict[str, str]:
    """Give each state the colour that it has in the bars."""
    return {state: str(marker["color"]) for state, marker in _markers(states, STATE_COLOURS).items()}


def _markers(parts: Sequence[str], colours: Mapping[str, str]) -> dict[str, dict[str, object]]:
    """Each part's look, in stacking order. A known part has the same colour in every figure."""
    markers: dict[str, dict[str, object]] = {part: {"color": colours[part]} for part in colours if part in parts}
    spares = cycle(product(style.SPARE_PATTERNS, style.KINDS[::-1]))
    for part, (pattern, colour) in zip([part for part in parts if part not in colours], spares, strict=False):
        markers[part] = {"color": colour, "pattern": {"shape": pattern}}
    return markers


def _places(ranks: pd.DataFrame) -> list[str]:
    """Each rank's coordinates, such as " (tp 1, dp 0)", on the axes where ranks differ."""
    axes = [axis for axis in AXES if f"{axis}_rank" in ranks and ranks[f"{axis}_rank"].nunique() > 1]
    rows = ranks[[f"{axis}_rank" for axis in axes]].astype(object).to_numpy()
    places = (", ".join(f"{axis} {at}" for axis, at in zip(axes, row, strict=True) if pd.notna(at)) for row in rows)
    return [f" ({place})" if place else "" for place in places]


def _balance(totals: pd.Series) -> str:
    """The plot in a sentence, since one tall bar among a thousand is easy to miss."""
    known = totals[totals.index.notna()]
    overall = f"{format_bytes(totals.sum())} in all"
    if known.empty:
        return f"{overall}; the files do not say which rank wrote them"
    overall += f" on {plural(len(known), 'rank')}"
    if len(known) == 1:
        return overall
    least, most = format_bytes(known.min()), format_bytes(known.max())
    return f"{overall}: {most} each" if least == most else f"{overall}: from {least} to {most} (rank {known.idxmax()})"
