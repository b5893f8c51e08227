"""Families of language models as data: what trainers call their modules, and what the Hugging Face Hub does.

Both sides name a module by its *part*, such as `mlp_out`. `{n}` stands for the number of a layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Naming(NamedTuple):
    """A trainer's names. A pattern is followed by `weight` or `bias`."""

    trainer: str
    layer: str  # what starts a name inside a layer; its group is the number
    in_layer: Mapping[str, str]
    outside: Mapping[str, str]


EMBED = r"(?:[0-9]+|tied_modules\.embed)\."
MEGATRON_CORE = Naming(
    "Megatron-Core",
    r"decoder\.layers\.([0-9]+)\.",
    {
        "attention_norm": r"input_layernorm\.|self_attention\.linear_qkv\.layer_norm_",
        "qkv": r"self_attention\.linear_qkv\.",
        "attention_out": r"self_attention\.linear_proj\.",
        "mlp_norm": r"pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_",
        "mlp_in": r"mlp\.linear_fc1\.",
        "mlp_out": r"mlp\.linear_fc2\.",
    },
    {
        "embedding": r"embedding\.word_embeddings\.",
        "positions": r"embedding\.position_embeddings\.",
        "final_norm": r"decoder\.final_layernorm\.",
        "head": r"output_layer\.",
    },
)
MEGATRON_DEEPSPEED = Naming(
    "Megatron-DeepSpeed",
    r"([0-9]+)\.",
    {
        "attention_norm": r"input_layernorm\.",
        "qkv": r"self_attention\.query_key_value\.",
        "attention_out": r"self_attention\.dense\.",
        "mlp_norm": r"post_attention_layernorm\.",
        "mlp_in": r"mlp\.dense_h_to_4h\.",
        "mlp_out": r"mlp\.dense_4h_to_h\.",
    },
    {
        "embedding": EMBED + r"word_embeddings\.",
        "embedding_norm": EMBED + r"word_embeddings\.norm\.",
        "positions": EMBED + r"position_embeddings\.",
        "final_norm": r"[0-9]+\.",
        "head": r"[0-9]+\.lm_head\.",
    },
)
META = Naming(
    "Meta",
    r"layers\.([0-9]+)\.",
    {
        "attention_norm": r"attention_norm\.",
        "q": r"attention\.wq\.",
        "k": r"attention\.wk\.",
        "v": r"attention\.wv\.",
        "attention_out": r"attention\.wo\.",
        "mlp_norm": r"ffn_norm\.",
        "gate": r"feed_forward\.w1\.",
        "up": r"feed_forward\.w3\.",
        "mlp_out": r"feed_forward\.w2\.",
    },
    {"embedding": r"tok_embeddings\.", "final_norm": r"norm\.", "head": r"output\."},
)
NAMINGS = (MEGATRON_CORE, MEGATRON_DEEPSPEED, META)
# Constants that transformers computes from the config.
DERIVED = r"rope\.freqs|.*\.inv_freq|.*\.attn\.(masked_)?bias"


class Module(NamedTuple):
    name: str
    bias: bool | str = False  # whether it has one, or the key of the config that says so
    transposed: bool = False  # its weight is [in, out]


@dataclass(frozen=True)
class HubFamily:
    name: str
    model_type: str
    architecture: str
    positions: str  # "rotary", "learned" or "alibi"
    modules: Mapping[str, Module]  # by part
    config: Mapping[str, str]  # the setting that each key holds
    defaults: Mapping[str, Any]  # assumed of settings that nothing records
    fixed: Mapping[str, Any] = field(default_factory=dict)  # settings that it has no key for
    qkv_layout: str | None = None  # if it fuses them


def _llama_modules(qkv: bool | str, out: bool | str, mlp: bool | str) -> dict[str, Module]:
    return {
        "embedding": Module("model.embed_tokens"),
        "attention_norm": Module("model.layers.{n}.input_layernorm"),
        **{part: Module(f"model.layers.{{n}}.self_attn.{part}_proj", qkv) for part in "qkv"},
        "attention_out": Module("model.layers.{n}.self_attn.o_proj", out),
        "mlp_norm": Module("model.layers.{n}.post_attention_layernorm"),
        "gate": Module("model.layers.{n}.mlp.gate_proj", mlp),
        "up": Module("model.layers.{n}.mlp.up_proj", mlp),
        "mlp_out": Module("model.layers.{n}.mlp.down_proj", mlp),
        "final_norm": Module("model.norm"),
        "head": Module("lm_head"),
    }


COMMON_CONFIG = {"vocab_size": "vocab", "tie_word_embeddings": "tied", "bos_token_id": "bos", "eos_token_id": "eos"}
COMMON_DEFAULTS = {"eps": 1e-5, "bos": None, "eos": None}
LLAMA_CONFIG = COMMON_CONFIG | {
    "hidden_size": "hidden",
    "intermediate_size": "ffn",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "hidden_act": "activation",
    "rms_norm_eps": "eps",
    "max_position_embeddings": "context",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
}
LLAMA_DEFAULTS = COMMON_DEFAULTS | {"activation": "silu", "rope_theta": 10000.0, "context": 4096}
UNGROUPED = {"norm": "layernorm", "queries per key": 1, "attention width / hidden": 1}

HUB_FAMILIES = (
    HubFamily(
        "Llama",
        "llama",
        "LlamaForCausalLM",
        "rotary",
        _llama_modules("attention_bias", "attention_bias", "mlp_bias"),
        LLAMA_CONFIG | {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"},
        LLAMA_DEFAULTS,
        {"norm": "rmsnorm", "bias on QKV alone": False},
    ),
    HubFamily(
        "Qwen2",
        "qwen2",
        "Qwen2ForCausalLM",
        "rotary",
        _llama_modules(True, False, False),
        LLAMA_CONFIG,
        LLAMA_DEFAULTS,
        {"norm": "rmsnorm", "bias on QKV alone": True},
    ),
    HubFamily(
        "GPT-2",
        "gpt2",
        "GPT2LMHeadModel",
        "learned",
        {
            "embedding": Module("transformer.wte"),
            "positions": Module("transformer.wpe"),
            "attention_norm": Module("transformer.h.{n}.ln_1", True),
            "qkv": Module("transformer.h.{n}.attn.c_attn", True, transposed=True),
            "attention_out": Module("transformer.h.{n}.attn.c_proj", True, transposed=True),
            "mlp_norm": Module("transformer.h.{n}.ln_2", True),
            "mlp_in": Module("transformer.h.{n}.mlp.c_fc", True, transposed=True),
            "mlp_out": Module("transformer.h.{n}.mlp.c_proj", True, transposed=True),
            "final_norm": Module("transformer.ln_f", True),
            "head": Module("lm_head"),
        },
        COMMON_CONFIG
        | {"n_embd": "hidden", "n_inner": "ffn", "n_layer": "layers", "n_head": "heads", "n_positions": "position_rows"}
        | {"activation_function": "activation", "layer_norm_epsilon": "eps"},
        COMMON_DEFAULTS | {"activation": "gelu"},
        UNGROUPED,
        qkv_layout="blocks",
    ),
    HubFamily(
        "BLOOM",
        "bloom",
        "BloomForCausalLM",
        "alibi",
        {
            "embedding": Module("transformer.word_embeddings"),
            "embedding_norm": Module("transformer.word_embeddings_layernorm", True),
            "attention_norm": Module("transformer.h.{n}.input_layernorm", True),
            "qkv": Module("transformer.h.{n}.self_attention.query_key_value", True),
            "attention_out": Module("transformer.h.{n}.self_attention.dense", True),
            "mlp_norm": Module("transformer.h.{n}.post_attention_layernorm", True),
            "mlp_in": Module("transformer.h.{n}.mlp.dense_h_to_4h", True),
            "mlp_out": Module("transformer.h.{n}.mlp.dense_4h_to_h", True),
            "final_norm": Module("transformer.ln_f", True),
            "head": Module("lm_head"),
        },
        COMMON_CONFIG | {"hidden_size": "hidden", "n_layer": "layers", "n_head": "heads", "layer_norm_epsilon": "eps"},
        COMMON_DEFAULTS,
        UNGROUPED | {"MLP width / hidden": 4, "activation": "gelu_new"},
        qkv_layout="per_head",
    ),
)
