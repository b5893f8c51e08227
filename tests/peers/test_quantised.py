"""transformers loads what we quantise, and decodes it as we do."""

import pytest
import torch

import ckptlab

QUIET = {"progress": False, "sync": False}
TOKENS = torch.randint(67, (2, 8), generator=torch.Generator().manual_seed(0)).tolist()
# Whole blocks, as transformers cannot decode partial ones.
SIZES = {
    "vocab_size": 67,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    "keys", [{"model_type": "llama"}, {"model_type": "qwen3_moe", **EXPERTS}], ids=["dense", "moe"]
)
def test_transformers_loads_fp8(peer, tmp_path, keys):
    peer("on_torch.hugging_face.save_families", tmp_path, {"plain": SIZES | keys})
    source = ckptlab.open(tmp_path / "plain-fused")
    fp8 = source.merge(tmp_path / "fp8", format="hf", quantize="fp8", keep_dtype="*.o_proj.*", **QUIET).path
    decoded = ckptlab.open(fp8).merge(tmp_path / "decoded", format="hf", dequantize=True, **QUIET).path
    plain, theirs, ours = (
        peer("on_torch.hugging_face.load", path, TOKENS)[0] for path in (tmp_path / "plain", fp8, decoded)
    )
    assert theirs["unfit"] == ours["unfit"] == []
    torch.testing.assert_close(theirs["logits"], ours["logits"])
    assert 0 < (theirs["logits"] - plain["logits"]).norm() / plain["logits"].norm() < 0.1
