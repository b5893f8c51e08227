"""The real Trainer resumes a step that was saved under another backend, with no file copied by hand."""

import pytest

import ckptlab
from ckptlab.models.family import families, in_parameter_order

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

TRAIN = "on_deepspeed.trainer.train"
# A run's model, backend and dp. Then each resume's backend, dp, and whether DeepSpeed computes in bf16.
RUNS = {
    "ddp": ("tied qwen3", "ddp", 1, [(2, 2, False), (3, 2, True), ("fsdp", 2, False)]),
    "fsdp": ("tied qwen3", "fsdp", 2, [(3, 1, False), (1, 2, False)]),
    "zero": ("mixtral", 2, 2, [("fsdp", 3, False)]),
}


@pytest.mark.parametrize("name", RUNS)
def test_another_backend_resumes_at_the_unbroken_runs_losses(peer, tmp_path, name):
    model, saved_by, ranks, resumes = RUNS[name]
    unbroken = peer(TRAIN, model, saved_by, save=tmp_path / "run", ranks=ranks, bf16=False)[0]
    source = ckptlab.open(tmp_path / "run/checkpoint-3")
    for backend, dp, bf16 in resumes:
        out = tmp_path / f"{backend}-dp{dp}/checkpoint-3"
        stage, format = (None, "trainer-fsdp") if backend == "fsdp" else (backend, "deepspeed")
        source.reshape(dp=dp, zero_stage=stage).write(out, format, verify=True, progress=False)
        same = pytest.approx({step: unbroken[step] for step in range(4, 8)}, abs=0.02 if bf16 else 2e-4, rel=0)
        assert peer(TRAIN, model, backend, resume=out, ranks=dp, bf16=bf16)[0] == same, out


def test_deepspeeds_own_scheduler_needs_no_file(peer, tmp_path):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_max_lr": 2e-2}}}
    config |= {"optimizer": {"type": "AdamW", "params": {"lr": 2e-2, "torch_adam": True}}}
    peer(TRAIN, "llama", 2, save=tmp_path, config=config)
    step = tmp_path / "checkpoint-3"
    assert not (step / "scheduler.pt").exists() and ckptlab.check(step).attrs["can_resume"]
    assert "cannot-resume" in set(
        ckptlab.open(step).reshape().write(format="trainer-fsdp", dry_run=True).problems["code"]
    )


def test_each_family_has_the_parameter_order_of_transformers(peer):
    types = sorted({kind for one in families() if one.parameter_order for kind in (one.model_type, *one.ordered_alike)})
    (real,) = peer("on_deepspeed.trainer.parameter_names", types)
    assert {kind: in_parameter_order(sorted(real[kind]), kind) for kind in types} == real
