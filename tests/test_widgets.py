"""The explorer's Python side, driven through its controls. tests/browser checks what is drawn."""

import json
import shutil
import threading

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import ckptlab
from ckptlab import bundled
from ckptlab.checkpoint import Checkpoint
from ckptlab.widgets import explore
from ckptlab.widgets.table import PAGE_ROWS, Table

SAMPLES = bundled.samples()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def visible(widget):
    return widget.layout.display != "none"


def cells(table, name):
    return next(column["cells"] for column in table.view["columns"] if column["name"] == name)


def run(job):
    job.button.click()
    job.thread.join()
    return job.notice.value


def type_path(explorer, path):
    explorer.header.path.value = str(path)
    explorer.header.button.click()
    return explorer.header.notice.value


@pytest.fixture
def table():
    table = Table()
    names = [f"layers.{n}.{'attn' if n % 2 else 'mlp'}" for n in range(40)]
    sizes = pd.array([None, *(n * 999**3 for n in range(1, 40))], "Int64")
    table.show(
        pd.DataFrame({"name": names, "rank": range(40), "shape": [(n % 11, 2) for n in range(40)], "bytes": sizes})
    )
    return table


def test_a_table_sends_one_page(table):
    assert len(cells(table, "name")) == PAGE_ROWS
    table.page = 99
    assert table.view["status"] == "31 to 40 of 40"
    assert cells(table, "bytes")[-1] == "38.9 GB"


def test_a_table_searches_every_row_for_every_word(table):
    table.page = 2
    table.query = "ATTN s.3"
    assert cells(table, "rank") == ["3", "31", "33", "35", "37", "39"]
    table.query = "(["
    assert table.view["status"] == "No rows (filtered from 40)"


def test_a_table_finds_a_rank_by_its_number():
    table = Table()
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


@pytest.mark.parametrize("name", SAMPLES)
def test_every_tab_shows_every_sample(name):
    explorer = explore()
    explorer.header.sample.label = name
    assert explorer.checkpoint.path.startswith(str(SAMPLES[name]))
    for title in explorer.tabs:
        tab = explorer.select(title)
        assert (tab.notice.value, visible(tab.body)) == ("", True), title
    assert explorer.tabs["Reshape"].status.value == ""
    assert cells(explorer.tabs["Tensors"].table, "name") == list(explorer.checkpoint.tensors["name"][:PAGE_ROWS])


def test_a_tab_is_computed_only_when_shown(monkeypatch):
    monkeypatch.setattr(Checkpoint, "shards", property(lambda _: 1 / 0))
    explorer = explore(ckptlab.open(SAMPLES["deepspeed-zero3"]))
    assert explorer.tabs["Shards"].notice.value == ""
    assert "ZeroDivisionError" in explorer.select("Shards").notice.value


def test_a_wrong_path_is_a_message_and_nothing_stale_stays(tmp_path):
    explorer = explore()
    message = type_path(explorer, tmp_path / "<b>nowhere")
    assert 'role="alert"' in message
    assert "&lt;b&gt;nowhere" in message
    assert (explorer.checkpoint, explorer.header.facts.value) == (None, "")
    assert type_path(explorer, SAMPLES["hf-sharded"]) == ""
    assert explorer.header.sample.label == "hf-sharded"


def test_a_missing_rank_file_is_named(tmp_path):
    run_folder = shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "run")
    lost = next(run_folder.rglob("*pp_rank_1_*optim_states.pt"))
    lost.unlink()
    assert lost.name in explore(run_folder).header.notice.value


def test_a_slider_redraws_the_preview():
    tab = explore(SAMPLES["deepspeed-zero3"]).select("Reshape")
    tab.sliders["dp"].value = 6
    assert tab.plan.topology.dp == 6
    assert json.loads(tab.sizes.spec)["data"][0]["x"] == list("012345")


def test_an_impossible_degree_is_a_message_until_it_is_put_right():
    tab = explore(SAMPLES["deepspeed-3d-gpt"]).select("Reshape")
    tab.sliders["pp"].value = 32
    assert 'role="alert"' in tab.status.value + tab.problems.value
    tab.sliders["pp"].value = 1
    assert 'role="alert"' not in tab.status.value + tab.problems.value
    assert visible(tab.preview)


def test_merge_writes_the_chosen_dtype_and_replaces_only_when_asked(tmp_path, recwarn):
    explorer = explore(SAMPLES["deepspeed-3d-gpt"])
    tab = explorer.select("Merge")
    tab.out.value, tab.dtype.value = "merged", "bfloat16"
    outcome = run(tab.job)
    assert "ckptlab-success" in outcome
    assert outcome.count("Assumed:") == len(explorer.checkpoint.assumptions)
    assert not recwarn.list
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    assert merged
    assert all(torch.equal(tensor, explorer.checkpoint.tensor(name).bfloat16()) for name, tensor in merged.items())
    assert "already exists" in run(tab.job)
    tab.overwrite.value = True
    assert "ckptlab-success" in run(tab.job)


def test_cancel_stops_a_merge_and_leaves_no_output(tmp_path, monkeypatch):
    merge, clicked = Checkpoint.merge, threading.Event()
    monkeypatch.setattr(Checkpoint, "merge", lambda *args, **options: clicked.wait() and merge(*args, **options))
    job = explore(SAMPLES["deepspeed-zero3"]).select("Merge").job
    job.button.click()
    was_running = job.running
    job.cancel_button.click()
    clicked.set()
    job.thread.join()
    assert (was_running, job.running) == (True, False)
    assert "Cancelled" in job.notice.value
    assert not list(tmp_path.iterdir())


def test_the_report_is_exported_in_the_chosen_format(tmp_path):
    tab = explore(SAMPLES["deepspeed-zero2"]).select("Report")
    report = tmp_path / "ckptlab-output" / "deepspeed-zero2-global_step3-report"
    assert f"{report}.html" in run(tab.job)
    tab.format.label = "a folder of CSV"
    run(tab.job)
    assert len(pd.read_csv(report / "ranks.csv")) == 4
    tab.out.value = " "
    tab.job.button.click()
    assert "Type where to write" in tab.notice.value
