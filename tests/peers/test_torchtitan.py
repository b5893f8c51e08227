"""transformers computes torchtitan's logits from our exports, and torchtitan loads and resumes what we write."""

import pytest
import torch

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

TOKENS = [[3, 1, 4, 15, 9, 2, 6, 5, 23, 8]]
ROUTED = {"num_experts_per_tok": 2}
# What the tensors cannot show.
CONFIGS = {
    "llama": {"num_attention_heads": 4},
    "qwen3": {},
    "qwen3_moe": ROUTED,
    "deepseek_mtp": ROUTED | {"model_type": "deepseek_v3"},
    "gpt_oss": ROUTED,
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_keeps_its_logits_both_ways(peer, tmp_path, kind):
    (truth,) = peer("on_torchtitan.jobs.save", kind, tmp_path / "run", TOKENS, 0)
    ckptlab.open(tmp_path / "run").merge(tmp_path / "hf", format="hf", config=CONFIGS[kind])
    (exported,) = peer("on_torch.hugging_face.load", tmp_path / "hf", TOKENS)
    assert not [key for key in exported["unfit"] if "layers.2." not in key]  # transformers has no prediction layer
    tolerance = 2e-4 if "deepseek" in kind else 1e-5  # the epsilons inside its attention differ
    torch.testing.assert_close(exported["logits"], truth["logits"], atol=tolerance, rtol=0)

    result = ckptlab.open(tmp_path / "hf").reshape(dp=3, tp=2).write(tmp_path / "back", "torchtitan", verify=True)
    (loaded,) = peer("on_torchtitan.jobs.load", kind, result.launch_flags, TOKENS)
    assert torch.equal(loaded["logits"], truth["logits"])


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
def test_a_run_resumes_after_a_reshape_and_after_a_visit_to_megatron(peer, tmp_path, kind):
    truth, _ = peer("on_torchtitan.jobs.save", kind, tmp_path / "run", TOKENS, 3, ranks=2)
    source = ckptlab.open(tmp_path / "run")
    reshaped = source.reshape(dp=3).write(tmp_path / "reshaped", "torchtitan", verify=True)
    source.reshape(dp=1).write(tmp_path / "megatron", "megatron-dist", config=CONFIGS[kind])
    imported = ckptlab.open(tmp_path / "megatron").reshape().write(tmp_path / "back", "torchtitan", verify=True)
    for result in (reshaped, imported):
        (resumed,) = peer("on_torchtitan.jobs.load", kind, result.launch_flags, TOKENS, 3)
        assert resumed["step"] == 3
        assert resumed["losses"] == pytest.approx(truth["losses"], abs=1e-5)
