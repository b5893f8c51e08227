"""The verdict on runs of the real Trainer: healthy ones, planted faults and true divergences, at several sizes."""

import pytest

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

DOWN, EXPERTS = "model.layers.1.mlp.down_proj.weight", "model.layers.1.mlp.experts.down_proj"
MODELS = {
    "small and fast": {"seed": 0, "hidden": 16, "learning_rate": 2e-2},
    "wide and slow": {"seed": 1, "hidden": 64, "learning_rate": 3e-3},
}
CONSTANT = {"lr_scheduler_type": "constant"}


def every(interval, last):
    return list(range(interval, last + 1, interval))


HEALTHY = {
    "warm-up from zero": {"saves": every(1, 8), "warmup_steps": 7},
    "uneven saves": {"saves": [1, 2, 3, 30, 31, 50], "warmup_steps": 20},
    "LoRA": {"saves": [1, 2, 3, 4, 10, 20], "lora": True, "warmup_steps": 8},
    "LoRA, seldom saved": {"saves": [1, 2, 40], "lora": True, "warmup_steps": 30},
    "biases from zero": {"saves": [1, 2, 4, 8, 16], "kind": "qwen2", "warmup_steps": 5},
    "a higher rate": {"saves": every(4, 28), "learning_rate": 1e-3, "rate": [17, 1e-2], **CONSTANT},
    "a lower rate": {"saves": every(5, 30), "rate": [16, 1e-4], **CONSTANT},
    "unfreezing": {"saves": every(4, 24), "unfreeze": 14, **CONSTANT},
    "two steps": {"saves": [1, 30], "warmup_steps": 5},
    "bf16": {"saves": every(2, 12), "bf16": True, "warmup_steps": 10},
    "experts": {"saves": every(3, 15), "kind": "qwen3_moe"},
}
# Each run, then its first bad save, the layer and expert at fault where one is, and the save to go back to.
FAULTY = {
    "early": ({"saves": every(1, 4), "scale": {"name": DOWN, "first": 2, "by": 30}}, 2, ("1", -1), 1),
    "before any save": ({"saves": every(2, 6), "scale": {"name": DOWN, "first": 1, "by": 30}}, 2, ("1", -1), None),
    "late": ({"saves": every(5, 30), "scale": {"name": DOWN, "first": 28, "last": 28, "by": 4}}, 30, ("1", -1), 25),
    "slow": ({"saves": every(2, 24), "scale": {"name": DOWN, "first": 15, "by": 1.3}}, 16, ("1", -1), 14),
    "one expert": (
        {"saves": every(3, 15), "kind": "qwen3_moe", "scale": {"name": EXPERTS, "expert": 2, "first": 11, "by": 4}},
        *(12, ("1", 2), 9),
    ),
    "too high a rate": ({"saves": every(5, 40), "rate": [27, 1.0], **CONSTANT}, 30, None, 25),
    "a little too high": ({"saves": every(5, 50), "rate": [37, 0.3], "logging_steps": 5, **CONSTANT}, 40, None, 35),
    "too high all along": ({"saves": every(2, 8), "learning_rate": 5.0, **CONSTANT}, 2, None, None),
}


@pytest.fixture(scope="module", params=MODELS)
def runs(request, peer, tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("runs"), HEALTHY | {name: run[0] for name, run in FAULTY.items()}
    peer("on_torch.runs.train_all", folder, {name: MODELS[request.param] | run for name, run in wanted.items()})
    return folder


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_nothing(runs, name):
    run = ckptlab.open_run(runs / name)
    assert run.check(progress=False)["message"].tolist() == []
    assert run.newest_good.step == HEALTHY[name]["saves"][-1]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_at_its_first_save(runs, name):
    _, step, place, good = FAULTY[name]
    found = ckptlab.open_run(runs / name).check(progress=False)
    assert (found.attrs["suspect_step"], found.attrs["newest_good_step"]) == (step, good)
    assert place in (None, (found["layer"][0], found["expert"].fillna(-1)[0]))
    scanned = ckptlab.scan(runs / name, deep=True, progress=False)
    assert scanned["step"][scanned["newest_good"]].tolist() == [good] * (good is not None)
