"""A run of the Trainer moves to Megatron-Core in mid-run, and goes on at the losses of the run that stayed."""

import pytest
import torch

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

BATCHES = ((torch.arange(12 * 7)[:, None] + 5 * torch.arange(16)) % 24).view(7, 12, 16).tolist()  # the Trainer's
IN_ORDER = {"train_sampling_strategy": "sequential", "max_grad_norm": 0.0}
# A run's model, backend and settings, and the reshapes that resume it.
RUNS = {
    "dense": (
        "tied qwen3",
        "fsdp",
        {"bf16": False},
        [{"tp": 2, "pp": 2, "dp": 1}, {"dp": 2, "zero_stage": 0, "layer_spec": "local"}],
    ),
    "experts": (
        *("mixtral", 3, {"bf16": False, "lr_scheduler_type": "cosine", "warmup_steps": 2}),
        [{"dp": 3, "ep": 3, "layer_spec": "local"}],
    ),
    "bf16": ("llama", 2, {"bf16": True}, [{"tp": 2, "dp": 1}]),
}


@pytest.mark.parametrize("name", RUNS)
def test_megatron_resumes_at_the_unbroken_runs_losses(peer, tmp_path, name):
    model, backend, settings, reshapes = RUNS[name]
    unbroken = peer("on_deepspeed.trainer.train", model, backend, tmp_path / "run", ranks=2, **settings, **IN_ORDER)[0]
    same = pytest.approx({step: unbroken[step] for step in range(4, 8)}, abs=5e-3 if settings["bf16"] else 2e-5, rel=0)
    unsaved = {}
    if backend == "fsdp":  # there the Trainer saves neither the model's config nor its own arguments
        unsaved["config"] = peer("on_deepspeed.trainer.config_of", model)[0]
        unsaved["schedule"] = {"lr_decay_style": "linear", "global_batch_size": 12}
    for number, degrees in enumerate(reshapes):
        plan = ckptlab.open(tmp_path / "run/checkpoint-3").reshape(**degrees, **unsaved, format="megatron-dist")
        out = plan.write(tmp_path / str(number), verify=True, progress=False).path
        assert peer("on_megatron.imported.resume", out, BATCHES, ranks=len(plan.ranks))[0] == same, degrees
