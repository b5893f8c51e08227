"""Reports that read values, reports of damage, and what their headlines claim."""

import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file

import ckptlab
from ckptlab import bundled
from ckptlab.cli import main
from ckptlab.errors import CancelledError, CkptlabError
from ckptlab.widgets import explore

SAMPLES = bundled.samples()
QUIET = {"progress": False}


def loaded(path):
    return json.loads(path.read_bytes(), parse_constant=pytest.fail)


def model(folder, **tensors):
    folder.mkdir()
    save_file({"a.weight": torch.ones(4), **tensors}, folder / "model.safetensors")
    return ckptlab.open(folder)


@pytest.fixture(params=["lost", "cut", "emptied"])
def damaged(request, tmp_path):
    run = shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "run", copy_function=shutil.copyfile)
    pattern = "*/*model_states.pt" if request.param == "emptied" else "*/*rank_2*optim_states.pt"
    file = next(run.glob(pattern))
    if request.param == "lost":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: 5000 * (request.param == "cut")])
    return run, file.name


def test_the_headline_says_what_was_read(tmp_path):
    ck = model(tmp_path / "model", b=torch.tensor([1.0, torch.nan]))
    verdicts = [
        loaded(ck.report(tmp_path / "report.json", overwrite=True, **options, **QUIET))["verdict"]
        for options in ({}, {"stats": True}, {"deep": True}, {"deep": True, "stats": True})
    ]
    assert verdicts == [
        "No errors or warnings, from headers only",
        "1 error, from headers and statistics",
        "1 error, from every byte",
        "1 error, from every byte",
    ]
    for extension in (".html", ".md"):
        assert verdicts[0] in ck.report(tmp_path / f"report{extension}").read_text()


@pytest.mark.parametrize("extension", [".json", ".html", ".md", ".xlsx", ".parquet", ".csv"])
def test_a_report_holds_statistics_and_a_diff(tmp_path, extension):
    ours, theirs = model(tmp_path / "a"), model(tmp_path / "b", extra=torch.ones(1))
    path = ours.report(tmp_path / f"report{extension}", deep=True, stats=True, diff=theirs.path, **QUIET)
    assert path.exists()
    if extension == ".json":
        report = loaded(path)
        assert (report["version"], report["checked"], report["data"]["stats"][0]["norm"]) == (1, "every byte", 2)
        assert {row["name"]: row["kind"] for row in report["data"]["diff"]} == {"a.weight": "equal", "extra": "only_b"}
        assert theirs.path in report["tables"]["diff"]["notes"][0]


def test_a_bad_place_is_refused_before_any_data_is_read(tmp_path):
    ours, theirs = model(tmp_path / "a"), model(tmp_path / "b")
    (tmp_path / "taken.html").write_text("mine")
    for out, cause in (("taken.html", "exists"), ("report.pdf", "format"), ("b/report.csv", "source")):
        with pytest.raises(CkptlabError, match=cause):
            ours.report(tmp_path / out, deep=True, diff=theirs, progress=pytest.fail)


def test_a_cancelled_report_leaves_nothing(tmp_path):
    (cancel := threading.Event()).set()
    with pytest.raises(CancelledError):
        model(tmp_path / "a").report(tmp_path / "report.html", stats=True, cancel=cancel, **QUIET)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_checkpoint_too_damaged_to_open_has_a_report(damaged, tmp_path, capsys):
    run, name = damaged
    assert main(["report", str(run), str(tmp_path / "report.json"), "--deep", "--stats"]) == 1
    report = loaded(tmp_path / "report.json")
    assert any(name in row["message"] for row in report["data"]["findings"] if row["severity"] == "error")
    assert {"tensors", "stats"} <= report["left_out"].keys()
    assert report["facts"].keys() == {"path", "format", "step", "topology", "source_topology"}
    assert name in ckptlab.write_report(run, tmp_path / "report.html").read_text()
    with pytest.raises(CkptlabError, match="source"):
        ckptlab.write_report(run, run / "report.html")


def test_a_path_that_is_no_checkpoint_has_no_report(tmp_path):
    assert main(["report", str(tmp_path / "nowhere"), str(tmp_path / "report.html")]) == 2
    assert main(["report", str(SAMPLES["hf-sharded"]), str(tmp_path / "report.html"), "--dp", "2", "--deep"]) == 2
    assert not list(tmp_path.iterdir())


def exported(source, out, **options):
    explorer = explore(source)
    assert not explorer.header.toggles["Report"].disabled
    explorer.header.toggles["Report"].value = True
    drawer = explorer.header.report
    drawer.out.value = str(out)
    drawer.form.show(options)
    explorer.wait()
    drawer.writer.button.click()
    return loaded(drawer.writer.job.result()), drawer.code.source


def test_the_drawer_exports_a_deep_report_with_a_diff(tmp_path):
    ours, theirs = model(tmp_path / "a"), model(tmp_path / "b")
    report, code = exported(ours.path, tmp_path / "report.json", deep=True, diff=theirs.path)
    assert (report["checked"], report["data"]["diff"][0]["kind"]) == ("every byte", "equal")
    assert f"deep=True, diff=ckptlab.open({theirs.path!r})" in code


def test_the_drawer_exports_damage(damaged, tmp_path):
    report, code = exported(damaged[0], tmp_path / "report.json")
    assert "error" in report["verdict"]
    assert "ckptlab.write_report(" in code
