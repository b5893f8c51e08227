"""transformers computes torchtitan's logits from our exports, and torchtitan loads and resumes what we write."""

import pytest
import titans
import torch
from safetensors.torch import load_file

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

TOKENS = [[3, 1, 4, 15, 9, 2, 6, 5, 23, 8]]
CONFIGS = titans.CONFIGS | {"deepseek_mtp": titans.CONFIGS["deepseek_v3"]}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "deepseek_mtp", "gpt_oss"])
def test_a_model_keeps_its_logits_both_ways(peer, tmp_path, kind):
    (truth,) = peer("on_torchtitan.jobs.save", kind, tmp_path / "run", TOKENS, 0)
    ckptlab.open(tmp_path / "run").merge(tmp_path / "hf", format="hf", config=CONFIGS[kind])
    (exported,) = peer("on_torch.hugging_face.load", tmp_path / "hf", TOKENS)
    assert not [key for key in exported["unfit"] if "layers.2." not in key]  # transformers has no prediction layer
    torch.testing.assert_close(exported["logits"], truth["logits"], atol=1e-5, rtol=0)

    degrees = {"dp": 4, "ep": 2} if "num_experts_per_tok" in CONFIGS[kind] else {"dp": 3}
    result = ckptlab.open(tmp_path / "hf").reshape(tp=2, **degrees).write(tmp_path / "back", "torchtitan", verify=True)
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


@pytest.mark.parametrize("name", titans.OTHER_RELEASES)
def test_an_export_of_another_release_has_its_logits(peer, tmp_path, name):
    source = titans.unpacked(tmp_path) / name
    ckptlab.open(source / "step-0").merge(tmp_path / "hf", format="hf", config=titans.config_of(name))
    (exported,) = peer("on_torch.hugging_face.load", tmp_path / "hf", TOKENS)
    assert not exported["unfit"]
    truth = load_file(source / "logits.safetensors")
    tolerance = 2e-4 if name == "0.2.2-deepseek_v3" else 1e-5  # the epsilons inside its attention differ
    torch.testing.assert_close(exported["logits"], truth["logits"], atol=tolerance, rtol=0)
