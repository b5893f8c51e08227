"""The real frameworks resume from what ckptlab wrote, and hold what they loaded to the corpus's truth."""

import json

import pytest
from cases import case

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")


def written(name, out, format, degrees):
    return case(name).open().reshape(**degrees).write(out / "out", format, progress=False, sync=False).path


def flags(degrees, **renamed):
    return [word for key, value in degrees.items() for word in (f"--{renamed.get(key, key)}", value)]


def verdict(output):
    return output.strip().splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "format", "degrees"),
    [
        ("ds-0.9-zero2-bf16-dp3", None, {"dp": 2, "zero_stage": 3}),
        ("ds-0.16-zero3-bf16-dp4", None, {"dp": 5}),
        ("ds-zero3-lora-dp3", None, {"dp": 2, "zero_stage": 2}),
        ("ds-zero3-buffers-dp3", "universal", {"dp": 2, "zero_stage": 1}),
    ],
    ids=str,
)
def test_deepspeed_zero(peer, tmp_path, name, format, degrees):
    out = written(name, tmp_path, format, degrees)
    output = peer("deepspeed_resume.py", case(name).folder, out, *flags(degrees, zero_stage="stage"))
    assert verdict(output).startswith("MATCH")


@pytest.mark.parametrize(
    ("name", "format", "degrees"),
    [
        ("ds3d-llama-tp2-pp1-dp3-zero1", None, {"tp": 1, "pp": 2, "dp": 2}),
        ("ds3d-llama-tp2-pp1-dp3-zero1", "universal", {"tp": 4, "dp": 1}),
        ("ds3d-bloom-tp2-pp2-dp2-drift", None, {"tp": 1, "pp": 1, "dp": 3}),
        ("ds3d-moe-ep2-dp4-zero2", None, {"ep": 1, "dp": 3}),
    ],
    ids=str,
)
def test_deepspeed_3d(peer, tmp_path, name, format, degrees):
    out = written(name, tmp_path, format, degrees)
    assert verdict(peer("deepspeed_3d_resume.py", case(name).folder, out, *flags(degrees))).startswith("PASS")


@pytest.mark.parametrize(
    ("name", "format", "degrees"),
    [
        ("megatron-dist-tp2-pp2-tied-distopt", "megatron-legacy", {"tp": 1, "pp": 2, "dp": 1}),
        ("megatron-legacy-moe-ep2-distopt", "megatron-dist", {"tp": 1, "pp": 1, "dp": 3, "ep": 1}),
    ],
    ids=str,
)
def test_megatron(peer, tmp_path, name, format, degrees):
    out = written(name, tmp_path, format, degrees)
    output = peer("megatron_resume.py", out, case(name).folder, "--optimizer", "--padded-vocab", 20, *flags(degrees))
    assert verdict(output).startswith("OK")


def test_a_deepspeed_run_goes_on_under_fsdp(peer, tmp_path):
    name = "ds-0.16-zero3-bf16-dp4"
    out = written(name, tmp_path, "dcp", {"dp": 3})
    assert verdict(peer("dcp_resume.py", out, case(name).folder, "--dp", 3)).startswith("OK")


def test_a_reshaped_run_has_the_unbroken_runs_losses(peer, tmp_path):
    unbroken = json.loads(verdict(peer("train_deepspeed.py", 2, 2, 9, "--save", tmp_path / "saved", "--at", 4)))
    for format, dp, stage in (("deepspeed", 3, 3), ("universal", 3, 1)):
        plan = ckptlab.open(tmp_path / "saved").reshape(dp=dp, zero_stage=stage)
        out = plan.write(tmp_path / format, format, progress=False).path
        resumed = json.loads(verdict(peer("train_deepspeed.py", dp, stage, 9, "--resume", out)))
        assert resumed == pytest.approx({step: unbroken[step] for step in "45678"}, abs=1e-5, rel=0)


def trainer_losses(peer, runs):
    return json.loads(verdict(peer("train_trainer.py", json.dumps(runs))))


SMALL_SUB_GROUPS = {"zero": {"sub_group_size": 900}}
LISTED_FP32 = {"config": {"data_types": {"keep_in_fp32_modules": ["layers.0.mlp.gate.weight"]}}}
NO_FP32 = {"config": {"data_types": {"keep_in_fp32_modules": []}}}
ROUND_ROBIN = {"zero": {"round_robin_gradients": True}, "config": {"data_types": {"grad_accum_dtype": "fp32"}}}
FROZEN_GROUP = {"frozen": "norm"}
# A run at dp=2: its model, stage and settings. Then each reshape of it: the stage, the dp and the resume's settings.
TRAINER_RUNS = {
    "dense": ("llama", 2, ROUND_ROBIN, [(3, 3, {}), (1, 3, ROUND_ROBIN), (2, 3, ROUND_ROBIN)]),
    "mixture": ("mixtral", 3, {}, [(2, 3, {}), (3, 1, {})]),
    "fp32 routers": ("deepseek_v3", 3, SMALL_SUB_GROUPS, [(2, 2, {}), (3, 3, SMALL_SUB_GROUPS)]),
    "one fp32 router": ("deepseek_v3", 3, LISTED_FP32, [(1, 1, {}), (3, 3, LISTED_FP32)]),
    "a frozen group": ("llama", 3, FROZEN_GROUP, [(3, 3, FROZEN_GROUP)]),
    "fp32 routers turned off": ("deepseek_v3", 2, NO_FP32, [(3, 3, NO_FP32)]),
}


@pytest.mark.parametrize("name", TRAINER_RUNS)
def test_the_trainer_resumes_at_the_unbroken_runs_losses(peer, tmp_path, name):
    model, saved_stage, settings, reshapes = TRAINER_RUNS[name]
    first = {"model": model, "stage": saved_stage, "dp": 2, "save": str(tmp_path / "run")}
    (unbroken,) = trainer_losses(peer, [first | settings])
    ck, resumes = ckptlab.open(tmp_path / "run/checkpoint-3"), []
    for stage, dp, settings in reshapes:
        out = tmp_path / f"zero{stage}-dp{dp}/checkpoint-3"
        ck.reshape(dp=dp, zero_stage=stage).write(out, progress=False)
        resumes.append({"model": model, "stage": stage, "dp": dp, "resume": str(out)} | settings)
    same = pytest.approx({step: unbroken[step] for step in "4567"}, abs=0.005, rel=0)  # bf16 rounds by stage and dp
    assert trainer_losses(peer, resumes) == [same] * len(resumes)


def test_universal_takes_fp32_routers_up_to_stage_3(peer, tmp_path):
    run, out = {"model": "deepseek_v3", "stage": 2, "dp": 2}, tmp_path / "out/checkpoint-3"
    (unbroken,) = trainer_losses(peer, [run | {"save": str(tmp_path / "run")}])
    ckptlab.open(tmp_path / "run/checkpoint-3").reshape(zero_stage=3).write(out, "universal", progress=False)
    resume = {"stage": 3, "dp": 3, "resume": str(out), "config": {"checkpoint": {"load_universal": True}}}
    # At stage 3 that loader mixes up the groups' settings and steps, so later losses drift.
    assert trainer_losses(peer, [run | resume]) == [pytest.approx({step: unbroken[step] for step in "4567"}, abs=0.03)]
