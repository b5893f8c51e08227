"""How many messages there are of each size."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, plural
from ckptlab.plots import style
from ckptlab.plots.bars import OP_COLOURS

BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
MOST_LABELS = 12


def message_sizes(ops: pd.DataFrame) -> go.Figure:
    """A bar for each doubling of size, stacked by op. `ops` has a row per call, with its rank, op and bytes."""
    title, known = "Collectives by message size", ops[ops["bytes"].fillna(0) > 0]
    left_out = len(ops) - len(known)
    notes = [f"Left out: {plural(left_out, 'collective')} whose size is unknown or zero."] * bool(left_out)
    if known.empty:
        return style.add_notes(style.empty_figure(title, "There is no message to draw."), notes)
    powers = known["bytes"].map(lambda size: int(size).bit_length() - 1)
    bins = range(powers.min(), powers.max() + 1)
    counts = pd.crosstab(powers, known["op"]).reindex(bins, fill_value=0)
    median = known["bytes"].quantile(0.5, interpolation="higher")
    overall = f"{plural(len(known), 'collective')} on {plural(known['rank'].nunique(), 'rank')}"
    sizes = f"the median is {format_bytes(median)} and the largest {format_bytes(known['bytes'].max())}"
    figure = style.new_figure(title, f"{overall}: {sizes}")
    for op in [op for op in OP_COLOURS if op in counts]:
        hover = [f"<b>{_edge(at)} to under {_edge(at + 1)}</b><br>{op}: {count:,}" for at, count in counts[op].items()]
        middles, marker = [at + 0.5 for at in bins], {"color": OP_COLOURS[op]}
        figure.add_bar(name=op, x=middles, y=counts[op].tolist(), marker=marker, hovertext=hover, hoverinfo="text")
    edges = list(range(bins.start, bins.stop + 1, len(bins) // MOST_LABELS + 1))
    axis = {"tickvals": edges, "ticktext": list(map(_edge, edges)), "range": [bins.start - 0.2, bins.stop + 0.2]}
    figure.update_layout(
        barmode="stack",
        bargap=0.08,
        showlegend=True,
        legend={"traceorder": "reversed"},
        xaxis=axis | {"title_text": "Size, doubling with each bar", "ticks": "outside"},
        yaxis={"title_text": "Collectives", "tickformat": ",d", "dtick": 1 if counts.sum(axis=1).max() < 6 else None},
    )
    return style.add_notes(figure, notes)


def _edge(power: int) -> str:
    unit = min(power // 10, len(BINARY_UNITS) - 1)
    return f"{2 ** (power - 10 * unit)} {BINARY_UNITS[unit]}"
