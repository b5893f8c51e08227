"""The first view, the search box, and input as people type it."""

import pandas as pd
import pytest

import ckptlab
from ckptlab import bundled
from ckptlab.plots.style import STATE_COLOURS
from ckptlab.widgets import explore
from ckptlab.widgets.code import Code
from ckptlab.widgets.search import matches

SAMPLES = bundled.samples()
ROWS = pd.DataFrame(
    {
        "name": ["layers.17.mlp", "layers.1.mlp", "layers.170.attn", "head"],
        "state": pd.Categorical(["exp_avg", "exp_avg", "exp_avg_sq", "weight"]),
        "rank": pd.array([1, 17, 17, None], "Int64"),
        "shape": [(4, 8), (8, 4), (4,), ()],
        "bytes": [17, 1024, 2 * 10**6, 5],
        "fits": pd.array([True, False, None, True], "boolean"),
    }
)


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("exp_avg 17", [1]),
        ("exp_a", [0, 1, 2]),
        ("rank 1", [0]),
        ("rank = 17 attn", [2]),
        ("rank=", [0, 1, 2, 3]),
        ("name:17", [0]),
        ("170", [2]),
        ("1,024", [1]),
        ("bytes>1MB", [2]),
        ("bytes <= 17", [0, 3]),
        ("bytes>many", []),
        ("fits", [0, 3]),
        ("fits=false", [1]),
        ("shape=4x8", [0]),
    ],
)
def test_search(query, rows):
    assert ROWS.index[matches(ROWS, query)].tolist() == rows


def test_the_first_view_is_clean_and_typical():
    checkpoint = explore().checkpoint
    assert (checkpoint.assumptions, len(checkpoint.check())) == ([], 0)
    bars = checkpoint.plot.disk().data[0]
    assert bars.marker.color[bars.x.index(max(bars.x))] in STATE_COLOURS.values()
    assert checkpoint.settings["setting"][0] == "config.architectures"
    assert checkpoint.settings["value"].iloc[-1] in ("{}", "None")


def test_the_colour_of_a_state_means_nothing_else():
    checkpoint = ckptlab.open(SAMPLES["deepspeed-zero2"])
    plot, name = checkpoint.plot, checkpoint.tensors["name"][0]
    colours = [STATE_COLOURS[state] for state in ("weight", "master", "exp_avg", "exp_avg_sq")]
    assert list(plot.disk().data[0].marker.color[:4]) == colours
    assert [key.marker.color for key in plot.treemap().data[1:]] == colours
    assert [bars.marker.color for bars in plot.rank_sizes().data] == colours
    for figure in (plot.cut(name), plot.histogram(name), plot.traffic(), checkpoint.reshape(dp=2).plot.transfers()):
        assert not [colour for colour in STATE_COLOURS.values() if colour in figure.to_json()]


def test_python_displays_every_expression():
    (code := Code()).show("a = 1", "a + 1", "a + 2", "# a + 3")
    assert code.source.splitlines()[2:] == ["a = 1", "display(a + 1)", "a + 2", "# a + 3"]


def test_a_path_in_quotes_and_up_from_a_mistyped_folder(tmp_path):
    explorer = explore()
    header = explorer.header
    header.path.value = f" '{SAMPLES['hf-sharded']}' "
    header.button.click()
    explorer.wait()
    assert explorer.checkpoint.path == str(SAMPLES["hf-sharded"])
    header.toggles["Browse"].value = True
    explorer.wait()
    header.browser.go(str(tmp_path / "mistyped"))
    explorer.wait()
    header.browser.buttons["Up"].click()
    explorer.wait()
    assert header.browser.folder.path == str(tmp_path)
