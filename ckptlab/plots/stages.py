"""A bar for each pipeline stage, made of its layers."""

import pandas as pd
import plotly.graph_objects as go

from ckptlab.basics.units import format_bytes, format_count, plural
from ckptlab.plots import style

COLOURS = {"embedding": style.KINDS[1], "block": style.KINDS[0], "other": style.GREY, "head": style.KINDS[2]}
MOST_LEVEL_LABELS, MOST_LABELLED_STAGES = 8, 32


def layers(layers: pd.DataFrame) -> go.Figure:
    """The layers of a `layers` frame, stacked in model order on their stages."""
    title = "Layers in each pipeline stage"
    staged = layers[layers["pp_rank"].notna() & (layers["bytes"] > 0)]
    if staged.empty:
        return style.empty_figure(title, "No layer has a stage.")
    names = staged["layer"].astype(str)
    kinds = names.where(names.isin(["embedding", "head"]), "other").mask(names.str.contains(r"(?:^|\.)\d+$"), "block")
    staged = staged.assign(name=names.map(style.literal), kind=kinds, top=staged.groupby("pp_rank")["bytes"].cumsum())
    totals = staged.groupby("pp_rank")["bytes"].sum()
    unit, unit_name = style.unit_for(totals.max())
    subtitle = f"{plural(len(totals), 'stage')}, all states, before tensor and data ranks share them"
    figure = style.new_figure(title, f"{subtitle}; the largest has {format_bytes(totals.max())}")
    for kind in (kind for kind in COLOURS if kind in set(kinds)):
        rows = staged[staged["kind"] == kind]
        figure.add_bar(
            name=kind,
            x=rows["pp_rank"].astype(str).tolist(),
            y=(rows["bytes"] / unit).tolist(),
            base=((rows["top"] - rows["bytes"]) / unit).tolist(),
            marker={"color": COLOURS[kind], "line": {"color": style.SEAM, "width": 0.5}},
            hovertext=[
                f"<b>Layer {name}</b><br>{format_count(count)} parameters, {format_bytes(size)}"
                for name, count, size in zip(rows["name"], rows["parameters"], rows["bytes"], strict=True)
            ],
            hoverinfo="text",
        )
    if len(totals) <= MOST_LABELLED_STAGES:
        for stage, blocks in staged[kinds == "block"].groupby("pp_rank")["name"]:
            text = " to ".join(dict.fromkeys((blocks.iloc[0], blocks.iloc[-1])))
            place = {"x": totals.index.get_loc(stage), "y": totals[stage] / unit, "yanchor": "bottom"}
            angle = 0 if len(totals) <= MOST_LEVEL_LABELS else -90
            figure.add_annotation(text=text, showarrow=False, font_size=11, textangle=angle, **place)
    return figure.update_layout(
        barmode="overlay",
        showlegend=True,
        legend={"traceorder": "reversed"},
        xaxis=style.bar_axis("Stage", [str(stage) for stage in totals.index]),
        yaxis={"title_text": f"Size, in {unit_name}"},
    )
