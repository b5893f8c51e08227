"""The families hold for what transformers saves, and transformers computes Megatron-Core's logits from our exports."""

import pytest
import torch
from mixtures import MIXTURES, Mixture

import ckptlab
from ckptlab.models.config_checks import contradiction
from ckptlab.models.family import families
from ckptlab.models.rotary import flattened
from ckptlab.transforms.convert import from_huggingface, to_huggingface

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SIZES = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 6, "qk_nope_head_dim": 2, "v_head_dim": 10}
KEYS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 6, "qkv_bias": False},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 14, "tie_word_embeddings": True},
    "glm4_moe": ROUTED | {"use_qk_norm": True},
    "gpt_oss": {"num_local_experts": 4},
    "gemma2": {"attention_bias": True},
    "gemma3_text": {},
}
FAMILIES = {family.model_type: family for family in families()}


@pytest.fixture(scope="module")
def saved(peer, tmp_path_factory):
    folder, configs = (
        tmp_path_factory.mktemp("families"),
        {kind: SIZES | {"model_type": kind} | KEYS[kind] for kind in KEYS},
    )
    return folder, *peer("on_torch.hugging_face.save_families", folder, configs)


@pytest.mark.parametrize("kind", KEYS)
def test_what_transformers_saves_fits_its_family_and_converts(saved, kind):
    published, fused = (ckptlab.open(saved[0] / name) for name in (kind, f"{kind}-fused"))
    assert contradiction(published._index) is contradiction(fused._index) is None
    view = to_huggingface(published._view)
    assert {*to_huggingface(fused._view).states} == {*view.states}
    with pytest.raises(ckptlab.CkptlabError, match="lacks"):
        to_huggingface(published._view, {"num_hidden_layers": 5})
    if "megatron" in FAMILIES[kind].namings:
        assert "output_layer.weight" in from_huggingface(view, "megatron").states


@pytest.mark.parametrize("kind", KEYS)
def test_a_key_that_is_left_out_has_transformers_value(saved, kind):
    family, real = FAMILIES[kind], flattened(saved[1][kind])
    # transformers works these out from other keys.
    ours = {key: value for key, value in family.absent.items() if key not in ("layer_types", "rope_scaling")}
    ours |= family.constants
    shared = [key for key in ours if key in real and (key != "sliding_window" or real[key])]
    assert {key: ours[key] for key in shared} == {key: real[key] for key in shared} != {}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixtures_logits_are_megatrons(peer, tmp_path, name):
    mixture = Mixture(name)
    options = {"exclude": "mtp.*"} if name == "deepseek_v3" else {}  # transformers does not load these
    out = mixture.open(tmp_path).merge(tmp_path / "hf", format="hf", progress=False, sync=False, **options).path
    (loaded,) = peer("on_torch.hugging_face.load", out, mixture.tokens.tolist())
    assert loaded["unfit"] == []
    torch.testing.assert_close(loaded["logits"][..., : mixture.logits.shape[-1]], mixture.logits, atol=1e-4, rtol=0)
