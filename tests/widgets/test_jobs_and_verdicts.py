"""Every job can be finished, no verdict claims more than it covers, and nothing typed or running is lost."""

import shutil
import threading
from html import unescape

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import bundled
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.pipeline.merge import merge_options
from ckptlab.widgets import HealthTab, MergeTab, RanksTab, explore
from ckptlab.widgets.verdicts import Verdict

SAMPLES = bundled.samples()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(panel, button=None):
    (button or panel.button).click()
    panel.idle.wait()
    return unescape(panel.notice.value)


def marked(form):
    return [name for name, box in form.fields.items() if "ckptlab-marked" in box._dom_classes]


def open_path(explorer, path, button=None):
    explorer.header.path.value = str(path)
    (button or explorer.header.button).click()
    explorer.wait()


def test_the_lora_sample_is_folded_from_the_screen():
    tab = MergeTab(SAMPLES["deepspeed-zero3-lora"])
    assert tab.form.fields.keys() >= {option.name for option in merge_options()}
    tab.out.value, tab.form.fields["lora"].label = "folded", "fold in"
    assert "“Adapter config: {'lora_alpha': 16}”" in run(tab.writer)
    assert marked(tab.form) == ["adapter_config"] and tab.form.more.value
    tab.form.fields["adapter_config"].value = "{'lora_alpha': 16}"
    assert "Assumed: The adapters are scaled" in run(tab.writer)
    assert not any("lora" in name for name in load_file("folded/model.safetensors"))
    assert "tick “Replace an earlier output”" in run(tab.writer)


def test_an_adapter_is_folded_into_the_base_that_is_typed(tmp_path):
    save_file({"fc.weight": torch.zeros(2, 2)}, "base.safetensors")
    factors = {"lora_A": torch.ones(1, 2), "lora_B": torch.ones(2, 1)}
    save_file({f"base_model.model.fc.{name}.weight": one for name, one in factors.items()}, "adapter.safetensors")
    tab = MergeTab("adapter.safetensors")
    tab.form.show({"lora": "fold", "adapter_config": {"lora_alpha": 3}})
    tab.out.value = "folded"
    assert "See “Base”" in run(tab.writer)
    tab.form.fields["base"].value = "base.safetensors"
    assert "ckptlab-success" in run(tab.writer)
    assert load_file("folded/model.safetensors")["fc.weight"].tolist() == [[3, 3], [3, 3]]
    assert "base='base.safetensors'" in tab.code.source


def test_a_merge_says_what_it_did_not_cast_and_what_is_not_finite():
    save_file({"w": torch.tensor([torch.nan]), "norm": torch.ones(1)}, "model.safetensors")
    tab = MergeTab("model.safetensors")
    tab.form.show({"dtype": "bf16", "keep_dtype": ["norm"]})
    said = run(tab.writer)
    assert "Not cast: norm" in said and "NaN or infinity in w" in said and "ckptlab-success" not in said


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
def test_a_merge_says_what_it_kept_of_an_earlier_output():
    tab = MergeTab(SAMPLES["hf-sharded"])
    tab.form.show({"format": "hf"})
    run(tab.writer)
    tab.form.show({"overwrite": True})
    assert "keeps config.json" in run(tab.writer)


def test_deep_errors_reach_the_header_outlast_reopening_and_make_writing_ask(tmp_path):
    save_file({"w": torch.tensor([1, torch.nan])}, "model.safetensors")
    explorer = explore("model.safetensors")
    assert "headers only" in explorer.header.verdict.value
    run(explorer.select("Health").checker)
    open_path(explorer, "model.safetensors")
    assert "Deep check" in explorer.header.verdict.value and '"error">1 error' in explorer.header.verdict.value
    assert "1 error" in explorer.select("Reshape").writer.objection()
    writer = explorer.select("Merge").writer
    assert "1 error" in run(writer) and explorer.job is None
    said = run(writer, writer.anyway_button)
    assert "Wrote" in said and "1 error" in said and "ckptlab-success" not in said
    save_file({"w": torch.ones(3)}, "model.safetensors")
    open_path(explorer, "model.safetensors")
    assert "headers only" in explorer.header.verdict.value and not writer.objection()


def test_warnings_are_not_green():
    verdict = Verdict(pd.DataFrame({"severity": ["warning", "warning", "info"]}), is_deep=True)
    assert (verdict.gravest, verdict.words) == ("warning", "2 warnings")


def test_compare_names_its_sides_and_its_state(tmp_path):
    other = shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "copy")
    tab = HealthTab(SAMPLES["deepspeed-zero2"])
    tab.other.value = str(other)
    said = run(tab.comparer)
    assert "only the most precise weights, not exp_avg" in said
    assert f"a is {tab.checkpoint.path}" in said and f"b is {other}" in said
    tab.state.value = "exp_avg"
    assert "only the exp_avg" in run(tab.comparer)
    assert "state='exp_avg'" in tab.code.source


def test_ranks_gives_the_bytes_of_files_too():
    tab = RanksTab(SAMPLES["megatron-dist"])
    assert f"The files take <b>{tab.checkpoint.summary['Size on disk']}" in tab.balance.value
    assert "file_bytes" in tab.rows.table.frame


def test_browse_lists_the_newest_first_marks_the_newest_good_and_keeps_assumptions(tmp_path):
    step = ckptlab.open(SAMPLES["deepspeed-3d-gpt"])
    for number in (9, 10, 11):
        shutil.copytree(step.path, tmp_path / "run" / f"global_step{number}")
    next((tmp_path / "run" / "global_step11").glob("*optim_states.pt")).unlink()
    explorer = explore(tmp_path / "run" / "global_step9")
    explorer.header.toggles["Browse"].value = True
    explorer.wait()
    rows = explorer.header.browser.found.table.frame
    assert rows["checkpoint"].tolist() == ["global_step11", "global_step10", "global_step9"]
    assert rows["newest good"].tolist() == ["", "yes", ""]
    assert rows["can resume"].tolist() == ["no", "yes", "yes"]
    assert "Assumed: " in rows["reason"].iloc[1]


def test_a_damaged_checkpoint_can_be_rescued_from_the_screen(tmp_path):
    next(shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "bad").rglob("*pp_rank_1_*optim_states.pt")).unlink()
    explorer = explore("bad")
    assert explorer.header.rescue.layout.display != "none"
    explorer.header.rescue.click()
    explorer.wait()
    assert len(explorer.checkpoint.lost) and 'data-mark="error"' in explorer.header.verdict.value


def test_a_job_outlasts_its_checkpoint_in_the_strip(monkeypatch):
    finish = threading.Event()
    monkeypatch.setattr(Checkpoint, "merge", lambda *_, **__: finish.wait() / 0)
    explorer = explore(SAMPLES["hf-sharded"])
    writer = explorer.select("Merge").writer
    writer.button.click()
    status = writer.status
    assert not explorer.strip.children
    open_path(explorer, "nowhere")
    finish.set()
    status.idle.wait()
    open_path(explorer, SAMPLES["deepspeed-zero2"])
    (line,) = explorer.strip.children
    assert status in line.children and "ZeroDivisionError" in status.notice.value
    assert (writer.notice.value, writer.button.disabled) == ("", False)
    line.children[-1].click()
    assert not explorer.strip.children


def test_hints_go_to_the_typed_path_and_to_its_run_alone(tmp_path):
    for name in ("a/step1.pt", "a/step2.pt", "b/step1.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"first": {"w": torch.ones(2)}, "second": {"w": torch.zeros(2)}}, name)
    explorer = explore(SAMPLES["hf-sharded"])
    header, fields = explorer.header, explorer.header.hints.form.fields
    fields["weights_key"].value, fields["ties"].value = "second", "{'a': "
    open_path(explorer, "a/step1.pt", header.hints.button)
    assert marked(header.hints.form) == ["ties"] and fields["ties"].value == "{'a': "
    fields["ties"].value = ""
    for path, is_hinted in (("a/step1.pt", True), ("b/step1.pt", False), ("a/step2.pt", True)):
        open_path(explorer, path)
        assert ("weights_key='second'" in unescape(header.facts.value)) == is_hinted, path
    assert explorer.checkpoint.tensor("w").tolist() == [0, 0]


@pytest.mark.parametrize("name", ["myreport", "llama-1.5b"])
def test_the_kind_decides_the_format_of_a_report(name, tmp_path):
    header = explore(SAMPLES["hf-sharded"]).header
    header.toggles["Report"].value = True
    header.report.out.value = name
    assert "ckptlab-success" in run(header.report.writer)
    assert (tmp_path / f"{name}.html").is_file()


def test_no_output_is_suggested_inside_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "run"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert f"to {tmp_path}/ckptlab-output/" in run(MergeTab("global_step3").writer)
