"""A job that would be refused is not offered, and a job's warnings are in the page and nowhere else."""

import shutil
import uuid
import warnings
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import ckptlab
from ckptlab import bundled
from ckptlab.widgets import HealthTab, MergeTab, ReshapeTab, explore
from ckptlab.widgets.panel import quiet_warnings, wait_for

SAMPLES = bundled.samples()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(writer):
    wait_for(writer)
    assert writer.button.disabled == bool(writer.refusal.notice.value)
    return unescape(writer.refusal.notice.value)


def run(writer):
    assert not refusal(writer)
    writer.button.click()
    writer.idle.wait()
    return unescape(writer.notice.value)


def marked(form):
    return [name for name, box in form.fields.items() if "ckptlab-marked" in box._dom_classes]


def test_merge_is_offered_only_while_its_options_fit(tmp_path):
    save_file({"w": torch.ones(2)}, "a.safetensors")
    save_file({"v": torch.ones(2)}, "b.safetensors")
    tab = MergeTab("a.safetensors")
    tab.form.show({"format": "hf"})
    assert "Config" in refusal(tab.writer) and marked(tab.form) == ["config"]
    tab.form.show({"device": "cuda"})
    assert bool(refusal(tab.writer)) != torch.cuda.is_available()
    tab.form.show()
    tab.others.value = "b.safetensors"
    assert "cannot be averaged" in refusal(tab.writer)
    tab.others.value = ""
    assert not refusal(tab.writer) and not marked(tab.form)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]


@pytest.mark.parametrize("kind", [MergeTab, ReshapeTab])
def test_a_place_that_is_taken_is_not_offered(kind):
    tab = kind(SAMPLES["deepspeed-zero2"])
    assert "ckptlab-success" in run(tab.writer)
    assert "already exists" in (said := refusal(tab.writer)) and "ckptlab-error" not in said
    assert marked(tab.form) == ["overwrite"]
    tab.overwrite.value = True
    assert "ckptlab-success" in run(tab.writer) and not refusal(tab.writer)
    tab.out.value = f"{tab.checkpoint.path}/inner"
    assert "inside the source" in refusal(tab.writer)


@pytest.mark.parametrize("kind", [MergeTab, ReshapeTab])
def test_a_place_that_cannot_take_the_output_is_not_offered(kind, monkeypatch):
    tab, taken = kind(SAMPLES["deepspeed-zero2"]), f"memory://bucket/{uuid.uuid4().hex}"
    tab.checkpoint.merge(taken, progress=False)
    Path("file").touch()
    for out, cause in (
        ("hf://org/model", "cannot be written to"),
        ("s4://bucket/out", "unknown protocol"),
        (taken, "already exists"),
        ("file/out", "Not a directory"),
    ):
        tab.out.value = out
        assert cause in refusal(tab.writer)
        assert tab.out.continuous_update == ("://" not in out)  # or each key would cost a listing
    tab.out.value = f"{taken}-free"
    assert not refusal(tab.writer)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    tab.out.value = "out"
    assert "1 kB free" in refusal(tab.writer)
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_replacing_is_not_offered_among_files_that_would_be_read_with_the_output():
    Path("out").mkdir()
    Path("out/optimizer.pt").touch()
    tab = MergeTab(SAMPLES["hf-sharded"])
    tab.out.value, tab.overwrite.value = "out", True
    assert "holds optimizer.pt" in refusal(tab.writer)


def test_a_report_is_not_offered_onto_an_earlier_one():
    header = explore(SAMPLES["hf-sharded"]).header
    header.toggles["Report"].value = True
    for kind in ("JSON", "folder of CSV"):
        header.report.format.label = kind
        assert "Wrote" in run(header.report.writer)
        assert "already exists" in refusal(header.report.writer)


def test_the_warnings_of_jobs_are_in_the_page_alone(recwarn):
    save_file({"w": torch.tensor([torch.nan])}, "model.safetensors")
    merge = MergeTab("model.safetensors")
    merge.form.show({"dtype": "bf16"})
    assert "NaN or infinity in w" in run(merge.writer)
    health = HealthTab(SAMPLES["hf-sharded"])
    other = ckptlab.open(SAMPLES["deepspeed-3d-gpt"])
    health.other.value = other.path
    assert f"Assumed of b: {other.assumptions[0]}" in run(health.comparer)
    assert not [one for one in recwarn if one.category is ckptlab.CkptlabWarning]


def test_the_users_own_cells_still_warn(recwarn):
    with quiet_warnings():
        warnings.warn("of the page", ckptlab.CkptlabWarning, stacklevel=1)
    warnings.warn("of a cell", ckptlab.CkptlabWarning, stacklevel=1)
    assert [str(one.message) for one in recwarn] == ["of a cell"]
