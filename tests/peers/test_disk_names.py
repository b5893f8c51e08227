"""An export of the names in memory is what save_pretrained writes."""

import json
from importlib import resources

import pytest
from cases import assert_same
from safetensors.torch import load_file

import ckptlab

ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}}
MODELS = {
    "MixtralForCausalLM": {},
    "MixtralModel": {},
    "Qwen2MoeForCausalLM": {},
    "Qwen3MoeForCausalLM": {"tie_word_embeddings": True},
    "OlmoeForCausalLM": {},
    "Glm4MoeForCausalLM": {},
    "PhimoeForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "GptOssForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "NomicBertModel": {},
    "ViTForImageClassification": {},
    "Dinov2Model": {"use_swiglu_ffn": True},
    "LlavaForConditionalGeneration": {"text": "mixtral"},
    "LlavaModel": {"text": "qwen3_moe"},
    "LlavaNextForConditionalGeneration": {},
    "Gemma3ForConditionalGeneration": {"mm_tokens_per_image": 4},
    "Qwen2_5_VLForConditionalGeneration": {"text_config": ROTARY},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": ROTARY},
    "Glm4vMoeForConditionalGeneration": {"text_config": ROTARY},
}


@pytest.mark.parametrize("architecture", MODELS)
def test_both_namings_export_as_save_pretrained_writes(peer, tmp_path, architecture):
    peer("on_torch.tiny_models.save_both_ways", tmp_path, architecture, **MODELS[architecture])
    for naming in ("memory", "disk"):
        out = tmp_path / f"from-{naming}"
        config = {"architectures": [architecture]}
        ckptlab.open(tmp_path / naming).merge(out, format="hf", config=config, progress=False, sync=False)
        assert_same(load_file(out / "model.safetensors"), load_file(tmp_path / "disk/model.safetensors"))


def test_the_rules_are_those_of_the_installed_transformers(peer):
    """If they are not, run scripts/on_torch/name_rules.py."""
    (theirs,) = peer("on_torch.tiny_models.recorded_rules")
    ours = json.loads(resources.files("ckptlab.models").joinpath("transformers_names.json").read_text())["rules"]
    assert ours == {key: theirs[key] for key in ours}
