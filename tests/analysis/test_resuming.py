"""Whether a step can resume, and which step `scan` recommends."""

import json
import shutil

import pytest
import torch
from cases import case

import ckptlab
from ckptlab.cli import main


def series(source, folder, stem="checkpoint-"):
    return [shutil.copytree(source, folder / f"{stem}{number}") for number in (3, 6)]


def recommended(folder):
    rows = ckptlab.scan(folder, progress=False)
    return rows[["can_resume", "newest_good"]].values.tolist()


@pytest.fixture
def steps(tmp_path):
    return series(case("hf-trainer").path, tmp_path)


def test_the_newest_whole_step_resumes(steps, tmp_path):
    (steps[0] / "eval_results.json").write_text("{}")
    assert recommended(tmp_path) == [[True, False], [True, True]]
    assert ckptlab.open(steps[1]).check().attrs["can_resume"]


@pytest.mark.parametrize("lost", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_a_trainers_step_shows_by_itself_what_it_lacks(steps, tmp_path, lost):
    (steps[1] / lost).unlink()
    found = ckptlab.check(steps[1])
    assert found[found["severity"] != "info"][["severity", "code"]].values.tolist() == [["warning", "cannot-resume"]]
    assert found.attrs["can_resume"] is False and lost.partition(".")[0] in found.attrs["resume"]
    assert recommended(tmp_path) == [[True, True], [False, False]]
    assert recommended(steps[1]) == [[False, False]]


@pytest.mark.parametrize(("name", "resumes"), [("rng_state.pth", False), ("generation_config.json", True)])
def test_a_step_that_lacks_a_file_of_the_earlier_ones_is_passed_over(steps, tmp_path, name, resumes):
    (steps[1] / name).unlink()
    assert recommended(tmp_path) == [[True, True], [resumes, False]]
    assert f"lacks {name}" in ckptlab.scan(tmp_path).loc[1, "reason"].replace("'", "")


def test_a_step_that_lost_its_weights_is_one_row(steps, tmp_path):
    (steps[1] / "model.safetensors").unlink()
    assert recommended(tmp_path) == [[True, True], [False, False]]


@pytest.mark.parametrize("lost", ["latest", "the end of latest", "global_step3"])
def test_under_deepspeed_the_trainer_needs_latest_and_its_tag(tmp_path, lost):
    plan = case("hf-trainer").open().reshape(zero_stage=2)
    with pytest.warns(ckptlab.CkptlabWarning, match="has no names"):
        newer = series(plan.write(tmp_path / "step", "deepspeed", progress=False).path, tmp_path / "run")[1]
    assert recommended(tmp_path / "run") == [[True, False], [True, True]]
    if lost == "the end of latest":
        (newer / "latest").write_text("global_")
    else:
        (newer / lost).rename(tmp_path / "gone")
    assert recommended(tmp_path / "run") == [[True, True], [False, False]]


def test_a_cut_random_state_stops_a_resume(steps, tmp_path):
    (steps[1] / "rng_state.pth").write_bytes((steps[0] / "rng_state.pth").read_bytes()[:99])
    assert recommended(tmp_path) == [[True, True], [False, False]]


def test_steps_saved_as_weights_alone_are_healthy(steps, tmp_path):
    for step in steps:
        torch.save({"save_only_model": True}, step / "training_args.bin")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            (step / name).unlink()
    assert ckptlab.check(steps[1]).empty
    assert recommended(tmp_path) == [[False, False], [False, True]]


def test_any_format_is_compared_with_its_earlier_steps(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save({"model": model.state_dict()}, tmp_path / "step_20.pt")
    optimizer = torch.optim.SGD(model.parameters())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "step_10.pt")
    assert recommended(tmp_path) == [[True, True], [False, False]]
    assert set(ckptlab.scan(tmp_path)["verdict"]) == {"good"}


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_stale_model_in_the_runs_folder_is_not_recommended(steps, tmp_path, is_stale):
    for name in ("model.safetensors", "config.json", "training_args.bin"):
        shutil.copy(steps[0] / name, tmp_path)
    if is_stale:
        weights = {name: weight + 1 for name, weight in case("hf-trainer").weights().items()}
        (steps[1] / "model.safetensors").unlink()
        torch.save(weights, steps[1] / "pytorch_model.bin")
    root = ckptlab.scan(tmp_path).set_index("path").loc[str(tmp_path)]
    assert root[["verdict", "can_resume", "newest_good"]].tolist() == ["good", False, not is_stale]


def test_the_commands(steps, tmp_path, capsys):
    (steps[1] / "scheduler.pt").unlink()
    assert main(["check", str(steps[1])]) == 0
    assert "It cannot resume: it lacks scheduler.pt." in capsys.readouterr().out
    main(["check", str(steps[0]), "--json"])
    assert json.loads(capsys.readouterr().out)["can_resume"] is True
    main(["scan", str(tmp_path)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    good, lacking = (row for row in rows if row and row[0].startswith("checkpoint-"))
    assert (good[-2:], lacking[-3:]) == (["yes", "*"], ["warning", "headers", "no"])
