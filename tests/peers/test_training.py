"""A run that resumes from a reshaped checkpoint has the losses of the run that was never stopped."""

import pytest

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

REGRESSION, TRAINER = "on_deepspeed.regression.train", "on_deepspeed.trainer.train"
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


def from_step_4(losses, last, **tolerance):
    return pytest.approx({step: losses[step] for step in range(4, last + 1)}, **tolerance)


def test_a_reshaped_run_has_the_unbroken_runs_losses(peer, tmp_path):
    unbroken = peer(REGRESSION, 2, save=tmp_path / "saved", ranks=2)[0]
    for format, dp, stage in (("deepspeed", 3, 3), ("universal", 3, 1)):
        plan = ckptlab.open(tmp_path / "saved").reshape(dp=dp, zero_stage=stage)
        out = plan.write(tmp_path / format, format, progress=False).path
        assert peer(REGRESSION, stage, resume=out, ranks=dp)[0] == from_step_4(unbroken, 8, abs=1e-5, rel=0)


@pytest.mark.parametrize("name", TRAINER_RUNS)
def test_the_trainer_resumes_at_the_unbroken_runs_losses(peer, tmp_path, name):
    model, saved_stage, settings, reshapes = TRAINER_RUNS[name]
    unbroken = peer(TRAINER, model, saved_stage, save=tmp_path / "run", ranks=2, **settings)[0]
    same = from_step_4(unbroken, 7, abs=0.005, rel=0)  # bf16 rounds by stage and dp
    for stage, dp, settings in reshapes:
        out = tmp_path / f"zero{stage}-dp{dp}/checkpoint-3"
        ckptlab.open(tmp_path / "run/checkpoint-3").reshape(dp=dp, zero_stage=stage).write(out, progress=False)
        assert peer(TRAINER, model, stage, resume=out, ranks=dp, **settings)[0] == same, out


def test_universal_takes_fp32_routers_up_to_stage_3(peer, tmp_path):
    unbroken, out = peer(TRAINER, "deepseek_v3", 2, save=tmp_path / "run", ranks=2)[0], tmp_path / "out/checkpoint-3"
    ckptlab.open(tmp_path / "run/checkpoint-3").reshape(zero_stage=3).write(out, "universal", progress=False)
    resumed = peer(TRAINER, "deepseek_v3", 3, resume=out, ranks=3, config={"checkpoint": {"load_universal": True}})[0]
    # At stage 3 that loader mixes up the groups' settings and steps, so later losses drift.
    assert resumed == from_step_4(unbroken, 7, abs=0.03)
