"""The explorer's Python side, driven through its controls. tests/browser checks what is drawn."""

import json
import shutil
import threading

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import bundled, plots
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.widgets import HealthTab, MergeTab, RanksTab, ReshapeTab, TensorsTab, TrafficTab, explore
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Panel, wait_for
from ckptlab.widgets.parts import descendants
from ckptlab.widgets.table import PAGE_ROWS, TableWidget

SAMPLES = bundled.samples()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def visible(widget):
    return widget.layout.display != "none"


def cells(table, name):
    return next(column["cells"] for column in table.view["columns"] if column["name"] == name)


def messages(widget):
    return "".join(one.value for one in descendants(widget) if isinstance(one, Notice))


def traces(plot):
    return json.loads(plot.chart.spec)["data"]


def reproduced(tab):
    """The value of the last line of the tab's Python."""
    *lines, last = [line for line in tab.code.source.splitlines() if not line.startswith("#")]
    exec("\n".join(lines), names := {})
    return eval(last, names)


def run(panel):
    panel.button.click()
    panel.idle.wait()
    return panel.notice.value


def type_path(explorer, path):
    explorer.header.path.value = str(path)
    explorer.header.button.click()
    explorer.wait()
    return messages(explorer.header)


@pytest.fixture
def table():
    table = TableWidget()
    names = [f"layers.{n}.{'attn' if n % 2 else 'mlp'}" for n in range(40)]
    sizes = pd.array([None, *(n * 999**3 for n in range(1, 40))], "Int64")
    table.show(
        pd.DataFrame({"name": names, "rank": range(40), "shape": [(n % 11, 2) for n in range(40)], "bytes": sizes})
    )
    return table


def test_a_table_sends_one_page(table):
    assert len(cells(table, "name")) == PAGE_ROWS
    table.page = 99
    assert table.view["status"] == "37 to 40 of 40"
    assert cells(table, "bytes")[-1] == "38.9 GB"


def test_a_table_searches_every_row_for_every_word(table):
    table.page = 2
    table.query = "ATTN s.3"
    assert cells(table, "rank") == ["3", "31", "33", "35", "37", "39"]
    table.query = "(["
    assert table.view["status"] == "No rows (filtered from 40)"


def test_a_table_finds_a_rank_by_its_number():
    table = TableWidget()
    table.show(pd.DataFrame({"rank": pd.array([7, 17, None], "Int64"), "bytes": 7}))
    table.query = "7"
    assert cells(table, "rank") == ["7"]


@pytest.mark.parametrize(
    ("column", "descending", "first"),
    [("bytes", False, "1"), ("bytes", True, "39"), ("name", True, "39"), ("shape", True, "10")],
)
def test_a_table_sorts_by_value_not_by_text(table, column, descending, first):
    table.sort_by, table.descending = column, descending
    assert cells(table, "rank")[0] == first


def test_a_click_on_a_replaced_table_is_dropped(table):
    picked = []
    table.on_pick(lambda row: picked.append(row["name"]))
    table.query = "attn"
    clicked = table.view["rows"][1], table.view["edition"]
    table.pick(*clicked)
    table.show(table.frame[::-1])
    table.pick(*clicked)
    assert picked == ["layers.3.attn"]


@pytest.mark.parametrize("late", [lambda: "old", lambda: 1 / 0])
def test_a_stale_answer_never_replaces_a_newer_one(late):
    panel, shown, started = Panel(), [], threading.Event()
    finish, answered = threading.Event(), threading.Event()
    panel.ask(lambda superseded: (started.set(), superseded.wait(), finish.wait(), late()), shown.append)
    started.wait()
    panel.ask(lambda _: "new", lambda answer: (shown.append(answer), answered.set()))
    answered.wait()
    finish.set()
    wait_for(panel)
    assert (shown, panel.notice.value) == (["new"], "")


def test_every_tab_shows_each_sample_in_turn_with_python_that_runs():
    explorer = explore()
    for name in ("deepspeed-3d-gpt", "hf-sharded", "dcp-fsdp2"):
        explorer.header.sample.label = name
        explorer.wait()
        assert explorer.checkpoint.path.startswith(str(SAMPLES[name]))
        for title in explorer.tabs:
            tab = explorer.select(title)
            assert ('role="alert"' in messages(tab), visible(tab.body)) == (False, True), title
            assert explorer.checkpoint.path in tab.code.source
            if name == "dcp-fsdp2":
                assert reproduced(tab) is not None
        assert explorer.tabs["Tensors"].rows.table.frame is explorer.checkpoint.tensors
        drawn = {column["name"] for column in explorer.tabs["Tensors"].rows.table.view["columns"]}
        assert drawn == set(explorer.checkpoint.tensors.dropna(axis=1, how="all").columns)
        assert "no faults" in explorer.header.verdict.value


def test_a_tab_is_computed_only_when_shown(monkeypatch):
    monkeypatch.setattr(Checkpoint, "ranks", property(lambda _: 1 / 0))
    explorer = explore(ckptlab.open(SAMPLES["deepspeed-zero3"]))
    assert messages(explorer) == ""
    assert "ZeroDivisionError" in messages(explorer.select("Ranks"))


def test_a_wrong_path_is_a_message_and_nothing_stale_stays(tmp_path):
    explorer = explore()
    message = type_path(explorer, tmp_path / "<b>nowhere")
    assert 'role="alert"' in message
    assert "&lt;b&gt;nowhere" in message
    assert (explorer.checkpoint, explorer.plan, explorer.header.facts.value) == (None, None, "")
    assert type_path(explorer, SAMPLES["hf-sharded"]) == ""
    assert explorer.header.sample.label == "hf-sharded"


def test_damage_is_listed_and_the_browser_gives_verdicts(tmp_path):
    shutil.copytree(SAMPLES["deepspeed-zero3"], tmp_path / "good")
    lost = next(shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "bad").rglob("*pp_rank_1_*optim_states.pt"))
    lost.unlink()
    explorer = explore(tmp_path / "bad")
    header = explorer.header
    assert lost.name in messages(header)
    assert "error" in cells(header.faults.table, "severity")
    header.toggles["Browse"].value = True
    header.browser.buttons["Up"].click()
    explorer.wait()
    assert cells(header.browser.folders.table, "folder") == ["bad", "good"]
    assert cells(header.browser.found.table, "verdict") == ["error", "good"]
    header.browser.found.table.pick(1)
    explorer.wait()
    assert (explorer.checkpoint.topology.zero_stage, visible(header.drawer)) == (3, False)


def test_the_python_of_a_rescued_checkpoint_rescues_it_too(tmp_path):
    next(shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "bad").rglob("*pp_rank_1_*optim_states.pt")).unlink()
    tab = TensorsTab(ckptlab.open("bad", rescue=True))
    assert reproduced(tab).equals(tab.checkpoint.tensors)


def test_a_needed_hint_is_asked_for_and_then_used(tmp_path):
    torch.save({"first": {"w": torch.ones(2)}, "second": {"w": torch.zeros(2)}}, tmp_path / "two.pt")
    explorer = explore(SAMPLES["hf-sharded"])
    explorer.load(tmp_path / "two.pt", {"weights_key": "third"})
    form = explorer.header.hints.form
    assert [name for name, text in form.fields.items() if "ckptlab-marked" in text._dom_classes] == ["weights_key"]
    form.fields["weights_key"].value = "second"
    explorer.header.hints.button.click()
    explorer.wait()
    assert explorer.checkpoint.tensor("w").tolist() == [0, 0]
    assert "hints={'weights_key': 'second'}" in explorer.tabs["Overview"].code.source


def test_a_name_stays_text_in_the_page_and_in_the_python(tmp_path):
    name = "<img src=x>'\")\nimport os"
    save_file({name: torch.tensor([1.0, 3.0])}, tmp_path / "model.safetensors")
    tab = TensorsTab(tmp_path / "model.safetensors")
    tab.rows.table.pick(0)
    tab.wait()
    assert "<img" not in tab.code.value + tab.cut.title.value + tab.histogram.title.value + tab.cut.chart.spec
    assert cells(tab.stats.table, "mean") == ["2"]
    assert reproduced(tab)["name"].tolist() == [name]


@pytest.mark.parametrize(
    ("shape", "box", "offsets"),
    [((6, 4), (6, 2), [(0, 0), (0, 2)]), ((2, 3, 4), (2, 3, 2), [(0, 0, 0), (0, 0, 2)]), ((24,), (12,), [(0,), (12,)])],
)
def test_the_picture_of_a_cut_gives_each_element_to_its_rank(shape, box, offsets):
    rows = [(offset, start, stop) for offset in offsets for start, stop in ((0, 5), (5, 12))]
    shards = pd.DataFrame(rows, columns=["offset", "start", "stop"]).assign(name="w", state="master", role="primary")
    owners = torch.full(shape, -1)
    for rank, (offset, start, stop) in enumerate(rows):
        region = tuple(slice(at, at + size) for at, size in zip(offset, box, strict=True))
        owners.view(-1)[torch.arange(24).view(shape)[region].flatten()[start:stop]] = rank
    bars = plots.cut(shards.assign(rank=range(4), bytes=4, shape=[box] * 4), shape).data[0]
    drawn = torch.full_like(owners, -1).view(-1, shape[-1])
    for x, width, top, height, hover in zip(bars.x, bars.width, bars.base, bars.y, bars.hovertext, strict=True):
        drawn[top : top + height, int(x - width / 2) : int(x + width / 2)] = int(hover[len("<b>Rank ")])
    assert torch.equal(drawn.view(shape), owners)


def test_the_treemap_holds_every_byte_once():
    checkpoint = ckptlab.open(SAMPLES["deepspeed-3d-gpt"])
    tiles = checkpoint.plot.treemap().data[0]
    leaves = [size for tile, size in zip(tiles.ids, tiles.values, strict=True) if tile not in tiles.parents]
    assert sum(leaves) == checkpoint.tensors["bytes"].sum()


def test_a_rank_shows_its_own_pieces_and_files():
    tab = RanksTab(SAMPLES["deepspeed-zero3"])
    tab.rows.table.pick(2)
    tab.wait()
    assert all("rank_2_" in file for file in cells(tab.files.table, "file"))
    assert tab.pieces.table.frame["bytes"].sum() == reproduced(tab)["bytes"].sum() == tab.checkpoint.ranks["bytes"][2]
    tab.which.value = "Held in training"
    assert "gradient" in [trace["name"] for trace in traces(tab.wait().sizes)]


def test_traffic_follows_its_settings_and_opens_programs():
    tab = TrafficTab(SAMPLES["deepspeed-zero3"])
    tab.form.show({"dp": 8, "zero_stage": 2, "accumulation": 3})
    expected = tab.checkpoint.reshape(dp=8, zero_stage=2).traffic(accumulation=3, partial=True)
    assert tab.wait().rows.table.frame.equals(expected)
    assert reproduced(tab).equals(expected)
    tab.form.fields["seq_len"].value = "long"
    assert "Sequence length" in messages(tab.wait())
    assert not visible(tab.volume)
    tab.which.value = "Paddle programs"
    tab.programs.button.click()
    assert tab.wait().programs.rows.table.frame.equals(ckptlab.open_programs(bundled.programs()).ops)


def test_a_slider_redraws_the_preview_and_the_plan_is_written():
    explorer = explore(SAMPLES["deepspeed-zero3"])
    tab = explorer.select("Reshape")
    tab.form.fields["dp"].value, tab.out.value = "6", "six"
    assert traces(tab.wait().sizes)[-1]["x"] == list("012345")
    assert explorer.plan.topology.dp == 6
    assert "ckptlab-success" in run(tab.writer)
    assert ckptlab.open(explorer.job.result().path).topology.dp == 6


def test_an_impossible_degree_is_a_message_until_a_suggested_layout_is_picked():
    tab = ReshapeTab(SAMPLES["deepspeed-3d-gpt"])
    tab.form.fields["pp"].value = "32"
    assert 'role="alert"' in messages(tab.wait())
    tab.advisor.gpus.value = "10"
    tab.advisor.button.click()
    tab.wait().advisor.rows.table.pick(0)
    assert 'role="alert"' not in messages(tab.wait())
    assert len(tab.plan.ranks) == 10


def test_merge_writes_the_chosen_dtype_and_replaces_only_when_asked(tmp_path, recwarn):
    tab = MergeTab(SAMPLES["deepspeed-3d-gpt"])
    tab.out.value, tab.form.fields["dtype"].label = "merged", "bfloat16"
    outcome = run(tab.writer)
    assert "ckptlab-success" in outcome
    assert outcome.count("Assumed:") == len(tab.checkpoint.assumptions)
    assert not recwarn.list
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    assert merged
    assert all(torch.equal(tensor, tab.checkpoint.tensor(name).bfloat16()) for name, tensor in merged.items())
    assert "already exists" in run(tab.writer)
    tab.overwrite.value = True
    assert "ckptlab-success" in run(tab.writer)


def test_steps_are_averaged_and_compared(tmp_path):
    for name, value in (("a", 1.0), ("b", 5.0)):
        save_file({"w": torch.full((2,), value)}, tmp_path / f"{name}.safetensors")
    tab = MergeTab("a.safetensors")
    tab.out.value, tab.others.value, tab.weights.value, tab.overwrite.value = "mean", "b.safetensors\n", "3, 1", True
    assert "ckptlab-success" in run(tab.writer)
    assert load_file("mean/model.safetensors")["w"].tolist() == [2, 2]
    assert ckptlab.open(reproduced(tab).path).tensor("w").tolist() == [2, 2]
    health = HealthTab("a.safetensors")
    health.other.value = "mean"
    assert "1 tensor" in run(health.comparer)
    assert cells(health.wait().differences.table, "name") == ["w"]
    assert reproduced(health).data


def test_only_the_deep_check_finds_a_nan():
    save_file({"w": torch.tensor([1, torch.nan])}, "model.safetensors")
    tab = HealthTab("model.safetensors")
    assert visible(tab.findings.none) and "no optimizer state" in tab.findings.resume.value
    assert "1 error" in run(tab.checker)
    assert cells(tab.wait().findings.table, "name")[0] == "w"


def test_cancel_stops_a_merge_and_leaves_no_output(tmp_path, monkeypatch):
    merge = Checkpoint.merge
    monkeypatch.setattr(Checkpoint, "merge", lambda *args, **job: job["cancel"].wait() and merge(*args, **job))
    writer = MergeTab(SAMPLES["deepspeed-zero3"]).writer
    writer.button.click()
    assert writer.job.status == "running"
    writer.status.cancel_button.click()
    writer.idle.wait()
    assert "Cancelled" in writer.notice.value
    assert not list(tmp_path.iterdir())


def test_the_report_is_exported_in_the_chosen_format(tmp_path):
    header = explore(SAMPLES["deepspeed-zero2"]).header
    header.toggles["Report"].value = True
    form, report = header.report, tmp_path / "ckptlab-output" / "deepspeed-zero2-global_step3-report"
    assert f"{report}.html" in run(form.writer)
    form.format.label = "folder of CSV"
    run(form.writer)
    assert len(pd.read_csv(f"{report}.csv/ranks.csv")) == 4
    form.out.value = " "
    assert "Type a path" in run(form.writer)
