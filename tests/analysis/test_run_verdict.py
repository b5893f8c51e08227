"""Where a run went wrong, and which step to go back to. tests/peers/test_runs.py has the real Trainer's runs."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import bundled
from ckptlab.analysis.runs.logged import Entry
from ckptlab.analysis.runs.verdict import Judge
from ckptlab.cli import main

QUIET = {"progress": False}
CULPRIT = "model.layers.2.mlp.down_proj.weight"


@pytest.fixture
def healthy(tmp_path):
    """The sample run before it blows up."""
    return shutil.copytree(bundled.run(), tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-[6-8]0"))


def spoil(run, steps, change, name="model.layers.1.input_layernorm.weight"):
    for path in (run / f"checkpoint-{step}/model.safetensors" for step in steps):
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        change(tensors[name])
        save_file(tensors, path, {"format": "pt"})


def starred(rows):
    return rows["step"][rows["newest_good"]].tolist()


def walk(folder, steps=range(1, 11), pace=lambda step, layer: 1e-3, change=lambda step, weights: None, zero=()):
    """Save a run with no loss, in which each matrix takes random steps of the size that `pace` gives."""
    draw = torch.Generator().manual_seed(0)
    weights = [torch.randn(20, 20, generator=draw) * 0.02 * (layer not in zero) for layer in range(6)]
    for step in range(1, max(steps) + 1):
        for layer, weight in enumerate(weights):
            weight += torch.randn(20, 20, generator=draw) * pace(step, layer)
        change(step, weights)
        if step in steps:
            save_file(
                {f"layers.{at}.weight": one for at, one in enumerate(weights)}, folder / f"step{step}.safetensors"
            )
    return ckptlab.open_run(folder).check(**QUIET)


def test_the_sample_blows_up_in_layer_2_after_step_50():
    run = ckptlab.open_run(bundled.run())
    found = run.check(**QUIET)
    expected = [["left-trend", 60, "2", CULPRIT], ["diverged", 70, "2", CULPRIT]]  # the loss follows the weights
    assert found[["code", "step", "layer", "name"]].values.tolist() == expected
    size = load_file(bundled.run() / "checkpoint-60/model.safetensors")[CULPRIT].square().mean().sqrt()
    assert f"to {size:.3g} at step 60" in found.attrs["verdict"] and "Go back to step 50." in found.attrs["verdict"]
    assert run.newest_good.path == found.attrs["newest_good"] == str(bundled.run() / "checkpoint-50")
    assert set(run.steps["checked"]) == {"every value"}
    for rows in (run.steps, ckptlab.scan(bundled.run(), deep=True, **QUIET)):
        assert rows["verdict"].tolist() == ["good"] * 5 + ["error"] * 3 and starred(rows) == [50]


CHANGES = {
    "scaled": lambda weight: weight.mul_(20),
    "wiped": lambda weight: weight.zero_(),
    "one huge value": lambda weight: weight[3].fill_(3e38),
    "one NaN": lambda weight: weight[3].fill_(math.nan),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_lasting_fault_rules_out_the_rest_and_a_lone_one_only_its_step(healthy, change):
    spoil(healthy, [40], CHANGES[change])
    found = ckptlab.open_run(healthy).check(**QUIET)
    assert found[["step", "layer"]].values.tolist() == [[40, "1"]] and "went on soundly" in found["message"][0]
    assert (found.attrs["suspect_step"], found.attrs["newest_good_step"]) == (None, 50)
    spoil(healthy, [50], CHANGES[change])
    found = ckptlab.open_run(healthy).check(**QUIET).attrs
    assert (found["suspect_step"], found["suspect_layer"], found["newest_good_step"]) == (40, "1", 30)


def test_weights_that_are_all_nan_are_not_said_to_be_zero(healthy):
    spoil(healthy, [50], lambda weight: weight.fill_(math.nan), "model.embed_tokens.weight")
    run = ckptlab.open_run(healthy)
    found, row = run.check(**QUIET), run.history().query("step == 50 and layer == 'embedding'").iloc[0]
    assert found["code"].tolist() == ["not-finite"] and "768 in its weights" in found.attrs["verdict"]
    assert row[["norm", "max_abs"]].isna().all() and row["parameters"] == row["non_finite"] == 768
    spoil(healthy, [50], lambda weight: weight.fill_(math.nan), CULPRIT)
    assert "may have begun in another" in ckptlab.open_run(healthy).check(**QUIET).attrs["verdict"]


def test_nan_in_the_optimizer_alone_is_found(healthy):
    state = torch.load(path := healthy / "checkpoint-50/optimizer.pt")
    state["state"][3]["exp_avg_sq"][0, :2] = math.inf
    torch.save(state, path)
    found = ckptlab.open_run(healthy).check(**QUIET)
    assert "2 in its optimizer state" in found["message"][0] and found.attrs["newest_good_step"] == 40


def test_a_quick_scan_passes_over_steps_full_of_nan_and_says_what_it_checked(healthy):
    spoil(healthy, [40, 50], lambda weight: weight.fill_(math.nan))
    rows = ckptlab.scan(healthy)
    assert starred(rows) == [30] and rows["checked"].tolist() == ["headers"] * 2 + ["spot check"] * 3


def test_a_final_model_is_not_recommended_once_the_run_has_blown_up(healthy):
    spoil(healthy, [10, 20, 30, 40, 50], lambda weight: weight.fill_(math.nan))
    (healthy / "final").mkdir()
    shutil.copy(bundled.run() / "checkpoint-60/model.safetensors", healthy / "final")
    assert not ckptlab.scan(healthy, deep=True, **QUIET)["newest_good"].any()


def test_a_change_of_layout_and_format_in_mid_run_raises_nothing(healthy, tmp_path):
    for step, (format, layout) in {30: ("deepspeed", {"dp": 3, "zero_stage": 3}), 40: ("dcp", {"dp": 2})}.items():
        old = (healthy / f"checkpoint-{step}").rename(tmp_path / f"checkpoint-{step}")
        ckptlab.open(old).reshape(**layout).write(healthy / f"checkpoint-{step}", format, **QUIET)
    run = ckptlab.open_run(healthy)
    assert run.steps["format"].nunique() == 3 and "error" not in set(run.check(**QUIET)["severity"])
    unchanged = ckptlab.open_run(bundled.run()).history(**QUIET).query("step <= 50")
    assert run.history(**QUIET)["update"].tolist() == pytest.approx(unchanged["update"].tolist(), nan_ok=True)
    shutil.rmtree(healthy / "checkpoint-40")
    shutil.rmtree(healthy / "checkpoint-50")
    assert ckptlab.open_run(healthy).check(**QUIET).attrs["newest_good"] == str(healthy / "checkpoint-30")


HEALTHY = {
    "warm-up from zero": {"pace": lambda step, layer: 1e-3 * (step - 1) ** 2 / 10},
    "a matrix that starts at zero": {"pace": lambda step, layer: 2e-3 * (step > 1), "zero": (1, 3, 5)},
    "a higher rate": {"pace": lambda step, layer: 1e-2 if step > 6 else 1e-4},
    "a lower rate": {"pace": lambda step, layer: 1e-5 if step > 4 else 1e-2},
    "uneven saves": {"steps": [1, 2, 3, 300, 301, 600]},
    "unfreezing": {"pace": lambda step, layer: 5e-3 * (step > 6 or layer == 5)},
    "two steps": {"steps": [1, 500], "pace": lambda step, layer: 1e-2},
    "no training": {"pace": lambda step, layer: 0},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_nothing_even_with_no_loss_to_go_by(tmp_path, name):
    found = walk(tmp_path, **HEALTHY[name])
    assert found.empty and found.attrs["newest_good_step"] == max(HEALTHY[name].get("steps", [10]))


@pytest.mark.parametrize(
    ("first", "factor", "layers", "steps"),
    [(2, 50, [4], [1, 2]), (6, 1.2, [4], range(1, 11)), (10, 1.5, [4], range(1, 11)), (5, 10, range(6), range(1, 7))],
    ids=["two steps", "slowly", "a little", "every layer"],
)
def test_growth_dates_from_its_first_step(tmp_path, first, factor, layers, steps):
    def grow(step, weights):
        for layer in layers if step >= first else ():
            weights[layer] *= factor

    found = walk(tmp_path, steps, lambda step, layer: 3e-4, grow).attrs
    assert (found["suspect_step"], found["newest_good_step"]) == (first, first - 1)
    assert int(found["suspect_layer"]) in layers


@pytest.mark.parametrize(
    ("change", "findings"),
    [
        (lambda step, loss: loss * 9 if step == 55 else loss, []),
        (lambda step, loss: loss * 9 if step == 100 else loss, [("loss-rose", 100)]),
        (lambda step, loss: loss * 9 if 55 <= step < 65 else loss, [("loss-rose", 60)]),
        (lambda step, loss: loss + 1 if step >= 55 else loss, [("loss-rose", 60)]),
        (lambda step, loss: loss * 9 if step >= 61 else loss, [("diverged", 60)]),
        (lambda step, loss: math.nan if step >= 62 else loss, [("diverged", 70)]),
        (lambda step, loss: math.sin(step * step) / 20, []),
    ],
    ids=["a bad batch", "a bad last batch", "a spike", "new data", "ruin", "NaN", "about zero"],
)
def test_what_the_loss_alone_shows(change, findings):
    log = {step: Entry(change(step, 2 + 3 / step + math.sin(step * step) / 20)) for step in range(1, 101)}
    assert [(one.code, one.step) for one in Judge(log, range(10, 101, 10)).verdict().findings] == findings


def test_the_shell_prints_the_verdict_or_only_the_path(healthy, capsys):
    assert main(["run", str(bundled.run()), "--sample"]) == 1
    assert "Go back to step 50. This is from a sample of 1%" in capsys.readouterr().out
    for words, share in [(["--sample"], "1%"), (["--sample", "0.5"], "50%")]:
        assert main(["run", *words, str(healthy)]) == 0
        assert f"a sample of {share}" in capsys.readouterr().out
    assert main(["run", str(healthy), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["newest_good_step"], printed["findings"], len(printed["history"])) == (50, [], 30)
    (healthy / "checkpoint-50/optimizer.pt").unlink()
    assert main(["run", str(healthy), "--newest-good"]) == 0
    assert capsys.readouterr().out == f"{healthy}/checkpoint-40\n"
    spoil(healthy, [10, 20, 30, 40, 50], lambda weight: weight.mul_(1e9))
    assert main(["run", str(healthy), "--newest-good"]) == 1
    assert capsys.readouterr().out == ""


def test_the_verdict_says_where_weights_could_not_be_compared(tmp_path):
    for step, name in enumerate(["a.weight", "a.weight", "b.weight"]):
        save_file({name: torch.ones(2, 2)}, tmp_path / f"step{step}.safetensors")
    assert "a new name or size at step 2" in ckptlab.open_run(tmp_path).check(**QUIET).attrs["verdict"]


def test_a_bias_may_drift_far_further_than_the_matrices(tmp_path):
    """In the real Trainer, the bias of Qwen2's keys went from 0.02 to 0.3 in 200 steps, and the loss fell."""
    draw, matrices = torch.Generator().manual_seed(0), torch.zeros(4, 20, 20)
    for step, bias in {100: 0.01, 200: 0.02, 300: 0.12, 400: 0.31, 500: 0.6}.items():
        matrices += torch.randn(4, 20, 20, generator=draw) * 0.02
        tensors = {f"layers.{at}.weight": one.clone() for at, one in enumerate(matrices)}
        save_file(tensors | {"layers.0.bias": torch.full([20], bias)}, tmp_path / f"step{step}.safetensors")
    assert ckptlab.open_run(tmp_path).check(**QUIET).empty


def test_a_run_that_loses_all_it_learnt_has_diverged_from_the_first_rise():
    """The real Trainer logged these when its learning rate went from 0.03 to 0.3 at step 37."""
    losses = [3.65, 2.56, 1.35, 0.44, 0.14, 0.04, 0.01, 1.13, 5.08, 4.95]
    log = {5 * at: Entry(loss) for at, loss in enumerate(losses, 1)}
    assert [(one.code, one.step) for one in Judge(log, list(log)).verdict().findings] == [("diverged", 40)]


@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_a_noisy_loss_is_no_divergence(noise):
    for draws in torch.randn(20, 120, generator=torch.Generator().manual_seed(0)):
        log = {step: Entry(loss) for step, loss in enumerate((1.5 * (draws * noise).exp()).tolist(), 1)}
        assert Judge(log, range(20, 121, 20)).verdict().findings == []


def test_a_deep_scan_does_not_mark_a_lone_step_that_has_blown_up(tmp_path):
    shutil.copytree(bundled.run() / "checkpoint-80", tmp_path / "checkpoint-80")
    assert starred(ckptlab.scan(tmp_path, deep=True, **QUIET)) == []


@pytest.mark.parametrize("name", ["model_{0}.pt", "run2-epoch={0}-loss={1:.2f}.ckpt", "checkpoint_{0}.pth.tar"])
def test_the_epochs_of_ones_own_loop_are_steps(tmp_path, name):
    draw = torch.Generator().manual_seed(0)
    weight = torch.randn(20, 20, generator=draw) * 0.02
    for epoch in range(1, 13):
        weight += torch.randn(20, 20, generator=draw) * (1e-3 if epoch < 8 else 1)
        loss = 3 - epoch / 10 if epoch < 8 else 30.0
        torch.save({"model": {"layers.0.weight": weight}, "loss": loss}, tmp_path / name.format(epoch, loss))
    found = ckptlab.open_run(tmp_path).check(**QUIET).attrs
    assert (found["suspect_step"], found["newest_good_step"]) == (8, 7)
