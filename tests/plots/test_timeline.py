"""The timeline of a run, at sizes and with values that the sample does not have."""

import json

import numpy as np
import pandas as pd
import pytest

import ckptlab
from ckptlab import bundled, plots
from ckptlab.errors import CkptlabError


def frames(layers=3, steps=6, experts=0, logged=10):
    """A run whose layer 1 grows a thousandfold with each step of its second half, and ends as NaN."""
    numbers, labels = [100 * (at + 1) for at in range(steps)], ["<b>embedding", *map(str, range(layers))]
    rows = [(step, label, expert) for step in numbers for label in labels for expert in (None, *range(experts))]
    history = pd.DataFrame(rows, columns=["step", "layer", "expert"]).astype({"expert": "Int64"})
    history["layer"] = pd.Categorical(history["layer"], labels, ordered=True)
    since = (history["step"] // 100 - steps // 2).clip(0, 11) * (history["layer"] == "1")
    history["relative_update"] = (0.01 * 1000.0**since).where(history["step"] > 100)
    history["non_finite"] = 7 * ((history["step"] == numbers[-1]) & (history["layer"] == "1"))
    losses = pd.DataFrame({"step": np.linspace(1, numbers[-1], logged).astype(int), "loss": 2.0})
    findings = pd.DataFrame({"step": [numbers[steps // 2]], "layer": ["1"], "expert": pd.array([None], "Int64")})
    findings.attrs = {"suspect_step": numbers[steps // 2], "suspect_layer": "1"}
    findings.attrs["newest_good_step"] = numbers[steps // 2 - 1]
    return history, pd.DataFrame({"step": numbers}), losses, findings


def heat_maps(figure):
    return [trace for trace in figure.data if trace.type == "heatmap"]


def test_the_first_rise_stands_out_beside_values_thirty_orders_higher():
    figure = plots.timeline(*frames(layers=100, steps=200))
    kinds, colours = heat_maps(figure)
    calm, first = colours.z[2][99], colours.z[2][100]
    assert (first - calm) / (colours.zmax - colours.zmin) > 0.3
    assert (kinds.customdata[2][199], colours.z[2][199]) == ([20_000, "1", "7 NaN or infinite"], None)
    assert figure.layout.height < 1000
    assert "<b>1</b>" in figure.layout.yaxis.ticktext
    assert json.loads(figure.to_json(), parse_constant=pytest.fail)


def test_a_long_log_keeps_its_one_spike_and_its_nan():
    history, steps, losses, findings = frames(steps=200, logged=20_000)
    losses.loc[12_345, "loss"], losses.loc[19_999, "loss"] = 9.0, np.nan
    line, crosses = plots.timeline(history, steps, losses, findings).data[:2]
    assert len(line.y) <= 2000
    assert (max(filter(None, line.y)), crosses.text) == (9.0, ("20,000",))


def test_a_layers_experts_are_its_rows():
    kinds, _ = heat_maps(plots.timeline(*frames(experts=12), layer="2"))
    assert [row[0][1] for row in kinds.customdata] == [str(expert) for expert in range(12)]
    with pytest.raises(CkptlabError, match="no layer '2' with experts"):
        plots.timeline(*frames(), layer="2")


def test_it_draws_what_is_known_so_far():
    history, steps, losses, _ = frames()
    part = plots.timeline(history[history["step"] <= 200], steps, losses[:0])
    assert "2 of 6 steps" in part.layout.title.subtitle.text
    assert "<b>embedding" not in part.to_json().replace("\\u003c", "<").replace("\\u003e", ">")
    assert [trace.type for trace in plots.timeline(history[:0], steps, losses).data] == ["scatter"]
    assert not plots.timeline(history[:0], steps, losses[:0]).data


def test_the_sample_run_has_its_verdict_flagged_and_says_when_it_is_sampled():
    run = ckptlab.open_run(bundled.run())
    figure, verdict = run.plot.timeline("max_abs", sample=True, progress=False), run.check(True).attrs
    flags = " ".join(one.text for one in figure.layout.annotations)
    assert f"Go back to step {verdict['newest_good_step']}" in flags
    assert f"Went wrong: step {verdict['suspect_step']}, layer {verdict['suspect_layer']}" in flags
    assert figure.layout.title.subtitle.text.startswith("Sampled: 1")
    with pytest.raises(CkptlabError, match="no measure"):
        run.plot.timeline("loss")
