"""The histogram of one tensor."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import plural
from ckptlab.plots import style

LOG_FROM = 1000  # the ratio of the tallest bar to the shortest at which outliers would not be seen


def value_histogram(bins: pd.DataFrame) -> go.Figure:
    """Draw a histogram. `bins` has left, right and count; and in `attrs`, the tensor's row of statistics."""
    facts = bins.attrs
    title = f"{facts['name']} ({facts['state']})"
    left_out = [f"{int(facts[key]):,} {word}" for key, word in (("nans", "NaN"), ("infs", "infinite")) if facts[key]]
    notes = [f"Left out: {' and '.join(left_out)}."] if left_out else []
    if bins.empty:
        return style.add_notes(style.empty_figure(title, "It has no finite element."), notes)
    spread = f"from {facts['min']:.4g} to {facts['max']:.4g}, mean {facts['mean']:.4g}, deviation {facts['std']:.4g}"
    counts = bins["count"]
    logarithmic = counts.max() >= LOG_FROM * counts[counts > 0].min()
    figure = style.new_figure(title, f"{plural(int(facts['numel']), 'element')} {spread}").add_bar(
        x=(bins["left"] / 2 + bins["right"] / 2).tolist(),
        y=counts.tolist(),
        width=(bins["right"] - bins["left"]).tolist(),
        marker={"color": style.AMOUNT, "line": {"color": style.SEAM, "width": 0.5}},
        hovertext=[f"{left:.5g} to {right:.5g}<br>{count:,}" for left, right, count in bins.itertuples(index=False)],
        hoverinfo="text",
    )
    height = {"title_text": "Elements, on a log scale", "type": "log", "dtick": 1}
    figure.update_layout(
        xaxis={"title_text": "Value", "ticks": "outside", "exponentformat": "e"},
        yaxis=height if logarithmic else {"title_text": "Elements", "dtick": 1 if counts.max() < 6 else None},
    )
    return style.add_notes(figure, notes)
