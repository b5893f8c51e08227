"""The model as nested areas: its layers, and their states."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, format_count, plural
from ckptlab.plots import style
from ckptlab.plots.bars import STATE_COLOURS, state_colours

LEAST_HEIGHT, MOST_HEIGHT = 320, 560  # pixels; many layers need room for their labels
CLEAR = "rgba(0, 0, 0, 0)"
INKS = {style.GRID: "#858585", STATE_COLOURS["weight"]: "white"}  # by the fill under the text


def treemap(layers: pd.DataFrame) -> go.Figure:
    """A tile for each row of a `layers` frame, divided by state. Area is bytes."""
    title, layers = "The model, by layer and state", layers[layers["bytes"] > 0]
    if layers.empty:
        return style.empty_figure(title, "There is no tensor to draw.")
    states = [name.removesuffix("_bytes") for name in layers if name.endswith("_bytes") and layers[name].any()]
    colours = state_colours(states)
    total = int(layers["bytes"].sum())
    tiles = [("model", "", "", total, CLEAR, format_bytes(total))]
    for at, layer in enumerate(layers.to_dict("records")):
        label = style.literal(str(layer["layer"]))
        top = f"<b>Layer {label}</b>: {format_count(layer['parameters'])} parameters, {format_bytes(layer['bytes'])}"
        tiles.append((str(at), "model", label, layer["bytes"], style.GRID, top))
        for order, state in enumerate(states):
            if size := layer[f"{state}_bytes"]:
                hover = f"{top}<br>{style.literal(state)}: {format_bytes(size)}"
                tiles.append((f"{at}/{order}", str(at), format_bytes(size), size, colours[state], hover))
    ids, parents, labels, sizes, fills, hovers = map(list, zip(*tiles, strict=True))
    figure = style.new_figure(title, f"{format_bytes(total)} in {plural(len(layers), 'layer')}, each tensor once")
    figure.add_treemap(
        ids=ids,
        parents=parents,
        labels=labels,
        values=sizes,
        branchvalues="total",
        sort=False,
        marker={"colors": fills, "line": {"width": 0}, "pad": {"t": 17, "l": 1, "r": 1, "b": 1}},
        textfont={"size": 11, "color": [INKS.get(fill, "black") for fill in fills]},
        tiling={"pad": 1},
        pathbar={"visible": False},
        hovertext=hovers,
        hoverinfo="text",
    )
    for state, colour in colours.items():  # a treemap has no legend of its own
        marker = {"color": colour, "symbol": "square", "size": 12}
        figure.add_scatter(x=[None], y=[None], mode="markers", name=style.literal(state), marker=marker)
    return figure.update_layout(
        xaxis_visible=False,
        yaxis_visible=False,
        showlegend=True,
        legend={"orientation": "h", "y": 0, "yanchor": "top", "itemclick": False, "itemdoubleclick": False},
        margin={"l": 0, "r": 0, "b": 30},
        uniformtext={"minsize": 9, "mode": "hide"},
        height=min(LEAST_HEIGHT + 3 * len(layers), MOST_HEIGHT),
    )
