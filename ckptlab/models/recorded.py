"""What a model computes, as far as its trainer's saved settings say. A setting that they lack is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.models.config import saved_config
from ckptlab.models.family import MEGATRON_CORE, META

SPELLINGS = {
    "eps": ("layernorm_epsilon", "norm_epsilon", "norm_eps"),
    "rope_theta": ("rotary_base", "rope_theta"),
    "context": ("max_position_embeddings", "max_seq_len"),
    "saved_layers": ("num_layers", "n_layers"),
}
# Each changes what the model computes in an unusual way, unless it is off or has one of these values.
UNEXPRESSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("layernorm_zero_centered_gamma", "apply_layernorm_1p", "qk_layernorm", "qk_l2_norm"), ()),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "use_qk_norm", "use_mup", "mtp_num_layers"), ()),
    **dict.fromkeys(("window_size", "sliding_window", "attention_chunk_size", "softmax_scale", "no_rope_freq"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention_output_gate", "moe"), ()),
    **dict.fromkeys(("multi_latent_attention", "experimental_attention_variant", "nope_layer_interval"), ()),
    **dict.fromkeys(("squared_relu", "quick_geglu", "glu_activation", "glu_linear_offset"), ()),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale"), ()),
    **dict.fromkeys(("rotary_percent", "rotary_seq_len_interpolation_factor"), (1,)),
    "num_experts": ([1],),
    **dict.fromkeys(("activation_func", "rope_bands"), ()),  # what a YAML config has and no argument can say
    "softmax_type": ("vanilla",),
}
# BigScience saved an enum, which is read as its number.
POSITIONS = {"rope": "rotary", "learned_absolute": "learned", "absolute": "learned", "1": "rotary", "2": "learned"}
POSITIONS |= {"3": "alibi"}


def unexpressed(index: CheckpointIndex, naming: str) -> dict[str, Any]:
    """Return the saved arguments that only a family which lists them under `expresses` can account for."""
    saved = saved_config(index, "params" if naming == META else "args")
    return {key: saved[key] for key, harmless in UNEXPRESSED.items() if saved.get(key) and saved[key] not in harmless}


def recorded_settings(index: CheckpointIndex, naming: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that are recorded, and guesses at others that only this trainer needs."""
    saved = saved_config(index, "params" if naming == META else "args")
    found = {
        setting: next((saved[key] for key in keys if saved.get(key) is not None), None)
        for setting, keys in SPELLINGS.items()
    }
    found |= _of_meta(index) if naming == META else _of_megatron(saved, naming)
    settings = {setting: value for setting, value in found.items() if value is not None}
    if not (saved.get("use_scaled_rope") or saved.get("use_rope_scaling")):
        return settings | {"rope_scaling": None}, {}
    scaling = {"rope_scaling": _llama3_scaling(saved.get("rope_scaling_factor") or 8.0)}
    # Meta's params.json has no factor, which is 8 in Llama 3.1 and 32 in the small models of 3.2.
    known = saved.get("rope_scaling_factor") or naming != META
    return (settings | scaling, {"context": 131072}) if known else (settings, scaling | {"context": 131072})


def _of_meta(index: CheckpointIndex) -> dict[str, Any]:
    """Return what Meta's names imply. Others have borrowed them, so only Meta's files vouch for the rotary order."""
    interleaved = True if index.format == "meta-llama" else None
    return {"positions": "rotary", "interleaved": interleaved, "norm": "rmsnorm", "activation": "silu"}


def _of_megatron(args: Mapping[str, Any], naming: str) -> dict[str, Any]:
    kind = args.get("position_embedding_type")
    positions = None if kind is None else POSITIONS.get(str(kind), str(kind))
    untied = args.get("untie_embeddings_and_output_weights")
    return {
        "positions": "rotary" if args.get("use_rotary_position_embeddings") else positions,
        "interleaved": args.get("rotary_interleaved", False if args else None),
        "norm": str(args["normalization"]).lower() if args.get("normalization") else None,
        "activation": _activation(args, naming),
        "untied": untied,
    }


def _activation(args: Mapping[str, Any], naming: str) -> str | None:
    """Name the activation as transformers does. Megatron's fused GELU is the tanh form, which it calls gelu_new."""
    if args.get("swiglu"):
        return "silu"
    if args.get("bias_gelu_fusion") or (args.get("openai_gelu") and naming != MEGATRON_CORE):
        return "gelu_new"
    return "gelu" if "bias_gelu_fusion" in args and not args.get("openai_gelu") else None


def _llama3_scaling(factor: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": float(factor), **bands}
