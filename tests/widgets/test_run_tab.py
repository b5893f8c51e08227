"""The Run tab, and the incident report that it exports."""

import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file
from sweeps import sweep

import ckptlab
from ckptlab import bundled
from ckptlab.api.run import Run
from ckptlab.api.step_names import run_around
from ckptlab.cli import main
from ckptlab.errors import CkptlabError
from ckptlab.widgets import RunTab, explore
from ckptlab.widgets.tabs import run as run_tab

RUN = bundled.run()


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run", copy_function=shutil.copyfile)


def tick(tab, *steps):
    tab.steps.table.ticked = [list(tab.steps.table.frame["step"]).index(step) for step in steps]


@pytest.mark.parametrize(
    ("files", "path", "run"),
    [
        (["checkpoint-1/a", "checkpoint-2/a"], "", ""),
        (["iter_01/a.pt", "iter_02/a.pt"], "/iter_02/a.pt", ""),
        (["checkpoint-1/global_step1/a", "checkpoint-2/global_step2/a"], "/checkpoint-1/global_step1", ""),
        (["step_1/actor/a", "step_2/actor/a"], "/step_1/actor", "/*/actor"),
        (["step1.pt", "step2.pt"], "/step2.pt", ""),
        (["checkpoint-1/a", "checkpoint-2/a", "export/a"], "/export", None),
        (["checkpoint-1/a"], "", None),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], "", None),
        ([], "/nowhere", None),
    ],
)
def test_a_run_is_found_from_listings(tmp_path, files, path, run):
    top = tmp_path / "out"
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    assert run_around(f"{top}{path}", None) == (None if run is None else f"{top}{run}")


def test_a_click_opens_the_step_and_the_layer_and_the_tab_stays():
    explorer = explore(RUN)
    tab = explorer.select("Run")
    assert "Go back to step 50" in tab.verdict.value
    assert "ruled out" in explorer.header.verdict.value
    findings = tab.findings
    tab.open_cell(60, "2")
    explorer.wait()
    tensors = explorer.tabs["Tensors"]
    assert (explorer.checkpoint.step, tensors.rows.table.query) == (60, "layer=2")
    assert tensors.tensor == ("model.layers.2.mlp.down_proj.weight", "weight")
    assert "Run tab rules out" in explorer.select("Merge").writer.objection()
    assert explorer.select("Run").findings is findings
    exec(tab.code.source, names := {})
    assert names["run"].path == str(RUN)

    explorer.load(bundled.samples()["hf-sharded"])
    assert ("Run" in list(explorer.tabs), tab.run) == (False, None)
    with pytest.raises(CkptlabError, match="no run"):
        explorer.select("Run")


def test_ticked_steps_are_compared_or_averaged(tmp_path):
    explorer = explore(RUN / "checkpoint-30")
    tab = explorer.select("Run")
    assert (tab.compare.disabled, tab.average.disabled) == (True, True)
    tick(tab, 60, 50)
    tab.compare.click()
    explorer.wait()
    other, changes = explorer.tabs["Health"].comparer.job.result()
    assert (explorer.checkpoint.step, other.step, set(changes["kind"])) == (50, 60, {"changed"})

    tick(explorer.select("Run"), 30, 40, 50)
    tab.average.click()
    explorer.wait()
    merge = explorer.tabs["Merge"]
    merge.out.value = str(tmp_path / "mean")
    explorer.wait()
    merge.writer.button.click()
    mean = ckptlab.open(explorer.job.result().path).tensor("model.norm.weight")
    steps = [tab.run.open(step).tensor("model.norm.weight") for step in (30, 40, 50)]
    assert mean.allclose(sum(steps) / 3)


def test_the_tab_is_there_when_the_newest_step_does_not_open_and_sees_it_mended(copy):
    file = copy / "checkpoint-80/model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:3000])
    explorer = explore(copy)
    assert explorer.checkpoint is None
    assert "in 7 of 8 steps" in explorer.tabs["Run"].wait().verdict.value
    file.write_bytes(whole)
    explorer.load(copy)
    assert "in 8 of 8 steps" in explorer.tabs["Run"].wait().verdict.value


def test_a_large_run_waits_to_be_asked_and_then_is_sampled(monkeypatch):
    monkeypatch.setattr(run_tab, "MOST_UNASKED_BYTES", 0)
    tab = RunTab(RUN)
    assert (tab.reader.job, tab.findings, tab.timeline.title.value) == (None, None, "Loss")
    tab.reader.button.click()
    assert tab.wait().timeline.subtitle.value.startswith("Sampled: 1%")
    assert "run.check(sample=True)" in tab.code.source
    tab.reader.button.click()
    assert tab.wait().timeline.subtitle.value.startswith("Every value")
    tab.open_cell(50, "1")
    assert tab.wait().below.children[0].body.children[1].checkpoint.step == 50


def test_a_layers_experts_can_be_the_rows(tmp_path):
    experts = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))
    for step in (1, 2, 3):
        (folder := tmp_path / f"step-{step}").mkdir()
        save_file({"model.layers.0.mlp.experts.down_proj": experts + step / 100}, folder / "model.safetensors")
    tab = RunTab(tmp_path)
    tab.rows.label = "experts of layer 0"
    assert tab.wait().timeline.title.value.endswith("by expert of layer 0")
    assert "layer='0'" in tab.code.source
    tab.open_cell(2, "3")
    assert tab.wait().below.children[0].body.children[1].rows.table.query == "layer=0"


def test_a_cancel_keeps_what_was_read_and_gives_no_verdict(monkeypatch):
    reached, real = threading.Event(), Run.iter_history

    def pausing(run, sample, **job):
        for count, frame in enumerate(real(run, sample, **job), 1):
            yield frame
            if count == 3:
                reached.set()
                job["cancel"].wait()

    monkeypatch.setattr(Run, "iter_history", pausing)
    monkeypatch.setattr(run_tab, "MOST_UNASKED_BYTES", 0)
    tab = RunTab(RUN)
    tab.reader.button.click()
    reached.wait()
    tab.reader.status.cancel_button.click()
    assert "3 of 8 steps" in tab.wait().timeline.subtitle.value
    assert (tab.findings, tab.exporter.button.disabled, tab.reader.button.disabled) == (None, True, False)


def test_the_tab_exports_the_report(tmp_path):
    tab = RunTab(ckptlab.open_run(RUN))
    tab.out.value = str(tmp_path / "incident.json")
    tab.exporter.button.click()
    report = json.loads(tab.exporter.job.result().read_bytes(), parse_constant=pytest.fail)
    assert (report["kind"], report["checked"], len(report["data"]["steps"])) == ("run", "every value", 8)
    assert [report["facts"][key] for key in ("suspect_step", "suspect_layer", "newest_good_step")] == [60, "2", 50]


@pytest.mark.parametrize("extension", sweep([".html", ".md", ".xlsx", ".parquet", ".csv"], [".html", ".parquet"]))
def test_the_command_writes_the_report_outside_the_run(copy, tmp_path, extension):
    out = tmp_path / f"incident{extension}"
    assert main(["run", str(copy), "--report", str(copy / out.name)]) == 2
    assert main(["run", str(copy), "--sample", "--report", str(out)]) == 1
    assert (out.exists(), (copy / out.name).exists()) == (True, False)
    if extension in (".html", ".md"):
        assert all(text in out.read_text() for text in ("Go back to step 50", "from a 1% sample of 8 steps"))
