"""A fold is PEFT's merge_and_unload, and computes what the adapted model did."""

import json

import pytest
import torch
from safetensors.torch import load_file

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

LLAMA, GPT2, MIXTRAL, TIED = "LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM", {"tie_word_embeddings": True}
QUIET, Q = {"progress": False, "sync": False}, {"target_modules": ["q_proj"]}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SQUARE = {"intermediate_size": 8}
TABLES = ["embed_tokens", "lm_head"]
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}}
# The base's class, PEFT's settings, and the further arguments of `adapt`.
RUNS = {
    "patterns": (
        LLAMA,
        {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"0\.self_attn.q_proj": 9}},
        {},
    ),
    "dora": (LLAMA, {"use_dora": True, "target_modules": "all-linear"}, {}),
    "dora-embedding": (LLAMA, {"use_dora": True, "target_modules": TABLES}, {}),
    "dora-conv1d": (GPT2, {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}, {}),
    "lora-bias": ("Qwen2ForCausalLM", {"lora_bias": True}, {}),
    "biases": (GPT2, {"bias": "all"}, {}),
    "mica": (LLAMA, Q | {"init_lora_weights": "mica"}, {}),
    "nora": (LLAMA, Q | {"init_lora_weights": "nora"}, {}),
    "tokens": (LLAMA, Q | {"trainable_token_indices": [9, 3, 4, 23]}, {}),
    "tokens-tied": (LLAMA, Q | {"trainable_token_indices": [5, 6]}, {"base": TIED}),
    "tokens-by-module": (LLAMA, Q | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 8]}}, {}),
    "tokens-added": (LLAMA, Q | {"trainable_token_indices": [24, 25]}, {"base": TIED, "tokens": 26}),
    "tokens-added-alone": (
        LLAMA,
        Q | {"trainable_token_indices": [24, 25]},
        {"base": TIED, "tokens": 26, "embeddings": False},
    ),
    "added": (LLAMA, Q, {"tokens": 27}),
    "added-tied": (LLAMA, Q, {"tokens": 27, "base": TIED}),
    "added-adapted": (LLAMA, {"target_modules": TABLES}, {"tokens": 27}),
    "added-saved": (LLAMA, Q | {"modules_to_save": TABLES}, {"tokens": 27, "base": TIED}),
    "saved-kept-tied": (LLAMA, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {"base": TIED}),
    "adapted-kept-tied": (LLAMA, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, {"base": TIED}),
    "adapted-head-of-tied": (LLAMA, {"target_modules": ["lm_head"]}, {"base": TIED}),
    "classifier": (LLAMA, Q | {"task_type": "SEQ_CLS"}, {"tuned": "LlamaForSequenceClassification", "labels": 3}),
    "tagger": (GPT2, {"task_type": "TOKEN_CLS"}, {"tuned": "GPT2ForTokenClassification", "labels": 5}),
    "bare-bert": ("BertModel", {"task_type": "SEQ_CLS"}, {"tuned": "BertForSequenceClassification", "labels": 1}),
    "roberta": ("RobertaForMaskedLM", {"task_type": "SEQ_CLS"}, {"tuned": "RobertaForSequenceClassification"}),
    "experts": (MIXTRAL, {"target_modules": "all-linear"}, {}),
    "experts-rslora": (
        "Qwen3MoeForCausalLM",
        STACKS | {"use_rslora": True, "rank_pattern": {"down_proj": 3}},
        {"base": {"moe_intermediate_size": 12}},
    ),
    "experts-flipped": ("GptOssForCausalLM", STACKS, {"base": SQUARE}),
    "experts-square": (MIXTRAL, STACKS | {"target_parameters": ["experts.down_proj"]}, {"base": SQUARE}),
    "experts-square-flipped": ("GptOssForCausalLM", STACKS | {"target_parameters": ["down_proj"]}, {"base": SQUARE}),
    "experts-in-llava": ("LlavaForConditionalGeneration", STACKS | Q, {"base": {"text": "mixtral"}}),
    "qwen-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"target_modules": ["qkv", "v_proj"], "modules_to_save": ["merger"]},
        {"base": {"text_config": ROTARY}},
    ),
    "fused-on-disk": ("NomicBertModel", {"target_modules": ["q_proj", "v_proj"], "use_dora": True}, {}),
    "neox": ("GPTNeoXForCausalLM", {"target_modules": ["dense", "lm_head"]}, {}),
}
# merge_and_unload adds these updates to a tensor that two modules share, and so changes what the model computes.
PEFT_DIFFERS = {"adapted-kept-tied", "adapted-head-of-tied"}


@pytest.mark.parametrize("name", RUNS)
def test_a_fold_is_pefts(peer, tmp_path, set_limits, name):
    set_limits(task_bytes=600)
    architecture, lora, options = RUNS[name]
    (wanted,) = peer("on_torch.tiny_models.adapt", tmp_path, architecture, lora, **options)
    settings = {"adapter_config": tmp_path / "adapter/adapter_config.json", **QUIET}
    ckptlab.open(tmp_path / "adapter").merge(tmp_path / "of-adapter", format="hf", lora="fold", **QUIET)
    live = ckptlab.open(tmp_path / "live")
    live.merge(tmp_path / "of-live", format="hf", lora="fold", **settings)
    for out in (tmp_path / "of-adapter", tmp_path / "of-live"):
        ((unfit, outputs),) = peer("on_torch.tiny_models.outputs", out)
        assert not unfit
        torch.testing.assert_close(outputs, wanted, atol=2e-5, rtol=1e-4)
        if name not in PEFT_DIFFERS:
            ours, theirs = (load_file(folder / "model.safetensors") for folder in (out, tmp_path / "merged"))
            torch.testing.assert_close(ours, theirs)
            ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, tmp_path / "merged"))
            for key in ("architectures", "vocab_size", "id2label", "tie_word_embeddings"):
                assert ours.get(key) == theirs.get(key)
    if not options.keys() & {"tokens", "tuned"}:
        live.merge(tmp_path / "extracted", lora="extract", **settings)
        ((_, outputs),) = peer("on_torch.tiny_models.outputs", tmp_path / "extracted", base=tmp_path / "base")
        torch.testing.assert_close(outputs, wanted, atol=2e-5, rtol=1e-4)
