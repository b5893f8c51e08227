"""A run's steps and history: the figures against torch's, the sample, the cache, and steps that cannot be read."""

import json
import math
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import bundled
from ckptlab.analysis.runs import cache, kernels, reading
from ckptlab.errors import CancelledError

QUIET = {"progress": False}
NAME = "model.layers.0.mlp.weight"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/ckptlab/runs"


@pytest.fixture
def reads(monkeypatch):
    """The steps whose values have been read, spot checks apart."""
    steps, measure = [], reading.measure

    def noting(view, share, options):
        steps.extend([view.index.step] if share else [])
        return measure(view, share, options)

    monkeypatch.setattr(reading, "measure", noting)
    return steps


@pytest.fixture
def sample(tmp_path):
    """The first four steps of the sample run, which are healthy."""
    return shutil.copytree(bundled.run(), tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-[5-8]0"))


def save_steps(folder, steps):
    for step, tensors in enumerate(steps, 1):
        (folder / f"step-{step}").mkdir(parents=True)
        save_file(tensors, folder / f"step-{step}/model.safetensors")
    return ckptlab.open_run(folder)


def close(expected, **tolerance):
    """Return `pytest.approx` of figures that may be torch's."""
    return pytest.approx(np.asarray(expected, float).tolist(), **tolerance)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_figures_are_those_of_the_trainers_own_tensors(sample):
    def layer_2(step):
        weights = load_file(sample / f"checkpoint-{step}/model.safetensors")
        return torch.cat([weights[name].flatten() for name in sorted(weights) if ".layers.2." in name]).double()

    run = ckptlab.open_run(sample)
    history = run.history(**QUIET)
    assert history["layer"].cat.categories.tolist() == ["embedding", "0", "1", "2", "3", "model.norm"]
    assert history[history["step"] == 10]["update"].isna().all() and not history.attrs["sampled"]
    row, now, before = history.set_index(["step", "layer"]).loc[30, "2"], layer_2(30), layer_2(20)
    assert (row["parameters"], row["max_abs"], row["non_finite"]) == (len(now), now.abs().max(), 0)
    assert row["norm"] == close(now.norm(), rel=1e-6)
    assert row["update"] == close((now - before).norm(), rel=0.05)
    assert row["relative_update"] == close((now - before).norm() / before.norm(), rel=0.05)
    log = json.loads((sample / "checkpoint-40/trainer_state.json").read_text())["log_history"]
    figures = ["step", "loss", "learning_rate", "grad_norm"]
    assert run.log[figures].values.tolist() == [[line[key] for key in figures] for line in log]
    assert run.steps[figures].values.tolist() == [[line[key] for key in figures] for line in log[9::10]]


def test_adams_step_is_how_far_adam_moved_the_weights(tmp_path):
    weight = torch.nn.Parameter(noise(10, 20))
    adam = torch.optim.Adam([weight], lr=0.01, eps=0.1)
    for step in (1, 2, 3):
        before, weight.grad = weight.detach().clone(), noise(10, 20, seed=step)
        adam.step()
        state = {"model": {NAME: weight.detach()}, "optimizer": adam.state_dict(), "step": step}
        torch.save(state | {"loss": torch.tensor(1 / step), "grad_norm": 2.0}, tmp_path / f"step_{step}.pt")
    run, moved = ckptlab.open_run(tmp_path), (weight - before).detach()
    last = run.history(**QUIET).iloc[-1]
    assert last["adam_step"] == close(moved.square().mean().sqrt(), rel=1e-4)
    assert last["update"] == close(moved.norm(), rel=1e-4)
    assert run.steps.iloc[-1][["loss", "learning_rate", "grad_norm"]].tolist() == close([1 / 3, 0.01, 2])


def test_lightnings_monitored_loss_is_found(tmp_path):
    for step in (5, 10):
        watch = {"monitor": "train_loss", "current_score": torch.tensor(step / 4)}
        state = {"state_dict": {NAME: noise(4, 4)}, "global_step": step, "pytorch-lightning_version": "2.6.6"}
        state |= {"callbacks": {"ModelCheckpoint{}": watch}, "lr_schedulers": [{"_last_lr": [0.5]}]}
        torch.save(state, tmp_path / f"epoch=0-step={step}.ckpt")
    steps = ckptlab.open_run(tmp_path).steps
    assert steps["loss"].tolist() == [1.25, 2.5] and set(steps["learning_rate"]) == {0.5}


@pytest.mark.parametrize("change", [torch.ones(700, 300), noise(700, 1) * noise(1, 300), noise(700, 300, seed=1)])
def test_the_update_does_not_depend_on_its_pattern_or_on_how_the_work_is_cut(tmp_path, cache_folder, change):
    first, found = noise(700, 300), []
    save_steps(tmp_path / "run", [{NAME: first}, {NAME: first + change / 1000}])
    for limits in ({}, {"task_bytes": 300_004, "slice_bytes": 50_004}, {"gpu_from_bytes": 1}):
        with ckptlab.limits(**limits):
            found.append(ckptlab.open_run(tmp_path / "run").history(**QUIET)["update"][1])
        shutil.rmtree(cache_folder)
    assert found[0] == close(change.norm() / 1000, rel=0.15)
    assert found == close([found[0]] * 3, rel=1e-3)


@pytest.mark.parametrize("scale", [1, 1e36])
def test_torchs_arithmetic_is_numpys(scale):
    values = noise(70_000) * scale
    values[[5, 9]] = torch.tensor([math.nan, -math.inf])
    ours, theirs = kernels.weight_figures(np, 77, values.numpy()), kernels.weight_figures(torch, 77, values)
    assert ours[:3] == close([2, values[10:].abs().max(), values.nan_to_num(0, 0, 0).double().norm()], rel=1e-5)
    assert theirs == close(ours, abs=1e-5 * ours[2])
    mean, squares = values / scale, noise(70_000, seed=1).square() + 1
    theirs = kernels.adam_figures(1e-8, torch, 0, mean, squares)
    assert theirs == close(kernels.adam_figures(1e-8, np, 0, mean.numpy(), squares.numpy()), rel=1e-5)


EXPERT_LAYOUTS = {
    "separate": lambda experts: {f"layers.0.mlp.experts.{at}.w.weight": one.clone() for at, one in enumerate(experts)},
    "stacked": lambda experts: {"layers.0.mlp.experts.down_proj": experts},
    "fused": lambda experts: {"layers.0.mlp.experts.weight2": experts.reshape(32, 6)},
}


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_each_expert_has_a_row_and_a_dead_one_shows(tmp_path, layout):
    alive = torch.tensor([1, 1, 0, 1])[:, None, None]
    steps = [noise(4, 8, 6) + alive * noise(4, 8, 6, seed=1) * step / 100 for step in range(3)]
    router = {"layers.0.mlp.router.weight": noise(4, 6)}
    run = save_steps(tmp_path / "run", [EXPERT_LAYOUTS[layout](experts) | router for experts in steps])
    rows = run.history(**QUIET).query("step == 3")
    assert rows["expert"].fillna(-1).tolist() == [-1, 0, 1, 2, 3] and rows["parameters"].tolist() == [216, *[48] * 4]
    assert rows["norm"][1:].tolist() == close(steps[2].norm(dim=(1, 2)).tolist())
    assert (rows["update"] == 0).tolist() == [False, False, False, True, False]
    assert run.check(**QUIET)[["severity", "code", "expert"]].values.tolist() == [["warning", "dead-expert", 2]]


def test_weight_decay_does_not_hide_a_dead_expert(tmp_path):
    alive, steps = torch.tensor([1, 1, 0, 1])[:, None, None], [noise(4, 40, 30)]
    for step in (1, 2):
        steps.append(steps[-1] * 0.98 + alive * noise(4, 40, 30, seed=step) / 20)
    run = save_steps(tmp_path / "run", [{"layers.0.mlp.experts.down_proj": experts} for experts in steps])
    assert run.check(**QUIET)[["code", "expert"]].values.tolist() == [["dead-expert", 2]]


def test_a_sample_reads_its_share_and_says_so(tmp_path):
    first = noise(600, 500).bfloat16()
    run = save_steps(tmp_path / "run", [{NAME: first}, {NAME: first * 100}])
    sampled, full = run.history(sample=True, **QUIET), run.history(**QUIET)
    assert sampled.attrs["sampled"] and set(sampled["share_read"]) == {0.01} and set(full["share_read"]) == {1}
    assert sampled["norm"].tolist() == close(full["norm"].tolist(), rel=0.05)
    assert sampled["norm"][0] != full["norm"][0]
    assert "a sample of 5% of each tensor" in run.check(0.05, **QUIET).attrs["verdict"]
    assert "sample" not in run.check(**QUIET).attrs["verdict"]
    for wrong in (0, 2, "half"):
        with pytest.raises(ckptlab.CkptlabError, match="option sample"):
            run.history(wrong)


def test_the_cpu_needs_no_torch():
    program = "import ckptlab, sys; run = ckptlab.open_run(sys.argv[1]); run.check(True); run.check(device='cpu')"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, bundled.run()], check=True, capture_output=True)


def test_another_look_reads_only_what_is_new_or_changed(sample, reads):
    listed = sorted(sample.rglob("*"))
    first = ckptlab.open_run(sample).history(**QUIET)
    pd.testing.assert_frame_equal(ckptlab.open_run(sample).history(**QUIET), first)
    assert reads == [10, 20, 30, 40] and sorted(sample.rglob("*")) == listed
    shutil.copytree(bundled.run() / "checkpoint-50", sample / "checkpoint-50")
    (sample / "checkpoint-20/model.safetensors").touch()
    ckptlab.open_run(sample).history(**QUIET)
    assert reads[4:] == [20, 50]


def test_a_cache_that_is_damaged_old_full_or_unwritable_costs_only_time(sample, cache_folder, reads, monkeypatch):
    def look_again(count):
        reads.clear()
        pd.testing.assert_frame_equal(ckptlab.open_run(sample).history(**QUIET), first)
        assert len(reads) == count

    first = ckptlab.open_run(sample).history(**QUIET)
    cut, flipped, empty, _ = cache_folder.iterdir()
    cut.write_bytes(cut.read_bytes()[:5000])
    flipped.write_bytes(flipped.read_bytes()[:20_000] + b"flip" + flipped.read_bytes()[20_004:])
    empty.write_bytes(b"")
    look_again(3)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    look_again(4)
    cache_folder.rmdir()
    cache_folder.touch()
    look_again(4)


def test_a_url_and_an_executor_give_the_same_history(sample, memory):
    memory.fs.put(str(sample), memory.url, recursive=True)
    with ThreadPoolExecutor(2) as executor:
        remote = ckptlab.open_run(memory.url).history(executor=executor, **QUIET)
    pd.testing.assert_frame_equal(remote, ckptlab.open_run(sample).history(**QUIET))


def test_steps_come_as_they_are_read_and_a_cancelled_reading_keeps_them(sample, reads):
    run, cancel, told = ckptlab.open_run(sample), threading.Event(), []
    steps = run.iter_history(cancel=cancel, progress=lambda done, total: told.append(done / total))
    assert set(next(steps)["step"]) == {10} and reads == [10] and told[-1] == close(0.25, abs=0.02)
    cancel.set()
    with pytest.raises(CancelledError):
        next(steps)
    assert run.history(**QUIET)["step"].nunique() == 4 and reads == [10, 20, 30, 40]


SPOILS = {
    "cut": lambda step: (step / "model.safetensors").write_bytes((step / "model.safetensors").read_bytes()[:9000]),
    "half written": lambda step: [file.unlink() for file in step.iterdir() if file.name != "config.json"],
    "deleted": shutil.rmtree,
}


@pytest.mark.parametrize(("spoil", "after_opening"), [("cut", 0), ("half written", 0), ("cut", 1), ("deleted", 1)])
def test_a_step_that_cannot_be_read_does_not_stop_the_rest(sample, spoil, after_opening):
    early = after_opening and ckptlab.open_run(sample)
    SPOILS[spoil](sample / "checkpoint-20")
    run = early or ckptlab.open_run(sample)
    history = run.history(**QUIET)
    assert set(history["step"]) == {10, 30, 40} and history.query("step == 30")["update"].notna().all()
    assert run.check(**QUIET)[["code", "step"]].values.tolist() == [["damaged-step", 20]]
    assert run.steps["verdict"].tolist() == ["good", "error", "good", "good"] and run.newest_good.step == 40


def test_a_folder_must_hold_one_run(tmp_path):
    for step in (1, 2):
        for model in ("actor", "critic"):
            (tmp_path / f"out/global_step_{step}/{model}").mkdir(parents=True)
            save_file({NAME: noise(2, 2)}, tmp_path / f"out/global_step_{step}/{model}/model.safetensors")
    with pytest.raises(ckptlab.CkptlabError, match=r"2 runs: .*out/\*/actor"):
        ckptlab.open_run(tmp_path / "out")
    assert ckptlab.open_run(f"{tmp_path}/out/*/critic").steps["step"].tolist() == [1, 2]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ckptlab.CkptlabError, match="no numbered steps"):
        ckptlab.open_run(tmp_path / "empty")
