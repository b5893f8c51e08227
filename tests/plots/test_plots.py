import html

import pandas as pd
import pytest

from ckptlab import plots


def ranks_frame(ranks, **states):
    frame = pd.DataFrame({"rank": pd.array(ranks, "Int64"), "dp_rank": pd.array(ranks, "Int64")})
    frame = frame.assign(**{f"{state}_bytes": sizes for state, sizes in states.items()})
    return frame.assign(bytes=frame.filter(like="_bytes").sum(axis=1))


def traffic_frame(rows, notes=()):
    frame = pd.DataFrame(rows, columns=["rank", "op", "payload_bytes", "wire_bytes"])
    frame.attrs["notes"] = list(notes)
    return frame


def transfers_frame(rows):
    return pd.DataFrame(rows, columns=["source_rank", "target_rank", "bytes"], dtype="Int64")


def heights(figure):
    return {bar.name: list(bar.y) for bar in figure.data}


def test_sizes_stack_by_state_in_a_unit_that_the_axis_names():
    figure = plots.rank_sizes(ranks_frame([0, 1], master=[4e9, 6e9], weight=[2e9, 0], unnamed=[0, 0]))
    assert list(heights(figure).items()) == [("weight", [2, 0]), ("master", [4, 6])]
    assert figure.layout.barmode == "stack"
    assert figure.layout.yaxis.title.text == "Size, in gigabytes"
    assert figure.data[1].hovertext[1] == "<b>Rank 1</b> (dp 1): 6 GB<br>master: 6 GB"


def test_a_state_keeps_its_colour_and_no_two_states_look_alike():
    alone = plots.rank_sizes(ranks_frame([0], master=[1]))
    crowd = plots.rank_sizes(ranks_frame([0], weight=[1], master=[1], **{f"extra{n}": [1] for n in range(8)}))
    assert alone.data[0].marker.color == crowd.data[1].marker.color
    assert len({(bar.marker.color, bar.marker.pattern.shape or "") for bar in crowd.data}) == 10


def test_bytes_of_an_unknown_writer_have_a_bar_of_their_own():
    figure = plots.rank_sizes(ranks_frame([0, 1, None], weight=[1, 2, 7]))
    assert dict(zip(figure.data[0].x, figure.data[0].y, strict=True)) == {"0": 1, "1": 2, "unknown": 7}


def test_the_largest_of_a_thousand_ranks_is_named():
    sizes = [1000] * 1024
    sizes[777] = 5000
    figure = plots.rank_sizes(ranks_frame(range(1024), weight=sizes))
    assert "from 1 kB to 5 kB (rank 777)" in figure.layout.title.subtitle.text
    assert len(figure.data[0].y) == 1024
    assert figure.layout.xaxis.tickvals == tuple(str(rank) for rank in range(0, 1024, 128))


@pytest.mark.parametrize("name", ["<b>state</b>", "$x^2$", "%{y}", "a&amp;b"])
def test_names_stay_text(name):
    figure = plots.rank_sizes(ranks_frame([0], **{name: [1]}), title=name)
    for text in (figure.data[0].name, figure.layout.title.text):
        assert html.unescape(text) == name
        assert not set(text) & set("<$%")


def test_traffic_sums_what_is_sent_by_op():
    rows = [(0, "all_gather", 999, 100), (0, "all_gather", 999, 50), (1, "all_reduce", 999, 30)]
    assert heights(plots.traffic(traffic_frame(rows))) == {"all_reduce": [0, 30], "all_gather": [150, 0]}


@pytest.mark.parametrize("rows", [[], [(0, "all_reduce", 8, 4)]])
def test_traffic_says_what_is_not_modelled(rows):
    figure = plots.traffic(traffic_frame(rows, ["The <tp> axis is not modelled."]))
    assert "The &lt;tp&gt; axis is not modelled." in figure.layout.annotations[0].text
    assert len(figure.data) == len(rows)


def test_transfers_have_sources_as_rows_and_blanks_where_nothing_moves():
    matrix = plots.transfers(transfers_frame([(0, 0, 5), (0, 2, 7), (1, 1, 9), (None, 0, 3)])).data[0]
    assert matrix.y == ("0", "1", "unknown")
    assert [list(row) for row in matrix.z] == [[5, None, 7], [None, 9, None], [3, None, None]]


def test_transfers_among_many_ranks_are_grouped_and_lose_no_byte():
    figure = plots.transfers(transfers_frame([(rank, rank // 2, 1) for rank in range(1000)]))
    assert sum(size or 0 for row in figure.data[0].z for size in row) == 1000
    assert figure.data[0].y[-1] == "992 to 999"
    assert "a cell sums 16 old by 8 new ranks" in figure.layout.title.subtitle.text


def test_an_empty_plot_says_why():
    assert "No rank" in plots.rank_sizes(ranks_frame([], weight=[])).layout.title.subtitle.text
    assert "nothing" in plots.transfers(transfers_frame([])).layout.title.subtitle.text


def test_before_and_after_share_a_scale_and_a_legend():
    figure = plots.before_after(ranks_frame([0, 1], master=[500, 500]), ranks_frame([0], master=[1000], weight=[500]))
    bars = [(bar.xaxis, bar.name, list(bar.y), bar.showlegend) for bar in figure.data]
    assert bars == [("x", "master", [0.5, 0.5], True), ("x2", "weight", [0.5], True), ("x2", "master", [1], False)]
    assert "from 500 B to 1.5 kB" in figure.layout.title.subtitle.text


def test_layers_stack_on_their_stages_in_model_order():
    columns = {"layer": ["embedding", "0", "1", "2", "head"], "bytes": [5, 2, 2, 2, 4], "pp_rank": [0, 0, 0, 1, 1]}
    figure = plots.layers(pd.DataFrame(columns).assign(parameters=1))
    bars = {bar.name: list(zip(bar.x, bar.base, strict=True)) for bar in figure.data}
    assert bars == {"embedding": [("0", 0)], "block": [("0", 5), ("0", 7), ("1", 0)], "head": [("1", 2)]}
    assert [note.text for note in figure.layout.annotations] == ["0 to 1", "2"]


def test_traffic_stacks_by_axis_too():
    frame = traffic_frame([(0, "send", 9, 5), (0, "all_reduce", 9, 2), (0, "all_gather", 9, 1)])
    assert heights(plots.traffic(frame.assign(axis=["pp", "dp", "dp"]), by="axis")) == {"dp": [3], "pp": [5]}


def test_only_what_stays_on_the_gpu_counts_against_its_limit():
    frame = ranks_frame([0, 1], weight=[2e9, 2e9], moment=[8e9, 8e9]).assign(offloaded_bytes=[8e9, 0])
    figure = plots.memory(frame, 5 * 10**9)
    assert [bar.name for bar in figure.data if bar.type == "bar"] == ["weight", "moment"]
    assert heights(figure)["on the GPU, after offload"] == [2, 10]
    assert figure.layout.shapes[0].y0 == 5
    assert "1 over the limit" in figure.layout.title.subtitle.text


def test_layouts_that_do_not_fit_are_hollow_and_the_first_is_named():
    degrees = {"tp": [2, 1], "pp": 1, "dp": [1, 2], "ep": 1, "zero_stage": 1, "bubble": 0.0}
    frame = pd.DataFrame(degrees | {"memory_bytes": [4000, 9000], "traffic_bytes": [7, 3]})
    frame.attrs["gpu_memory"] = 5000
    figure = plots.layouts(frame)
    assert figure.data[0].marker.symbol == ("square", "square-open")
    assert figure.layout.title.subtitle.text.endswith("tp=2 pp=1 dp=1 ZeRO-1")
