"""What a model computes, as far as its trainer's saved settings say. A setting that they lack is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.models import rotary
from ckptlab.models.config import saved_config
from ckptlab.models.family import MEGATRON_CORE, META
from ckptlab.models.megatron_args import settings_in
from ckptlab.models.settings import PLAIN

META_KEYS = {"eps": "norm_eps", "rope_theta": "rope_theta", "context": "max_seq_len", "layers": "n_layers"}
# Each changes what the model computes in a way that no setting says, unless it is off or has one of these values.
UNEXPRESSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "use_qk_norm", "qk_l2_norm", "use_mup"), ()),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "softmax_scale", "no_rope_freq", "mrope_section"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention_output_gate", "moe"), ()),
    **dict.fromkeys(("experimental_attention_variant", "nope_layer_interval", "enable_mhc_connections"), ()),
    **dict.fromkeys(
        ("wide_residual_num_streams", "activation_func_tanh_clamp_scale_linear", "hybrid_layer_pattern"), ()
    ),
    **dict.fromkeys(("squared_relu", "activation_func_tanh_clamp_scale", "mtp_use_repeated_layer"), ()),
    **dict.fromkeys(("is_hybrid_model", "hybrid_override_pattern", "heterogeneous_block_specs"), ()),
    **dict.fromkeys(("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json"), ()),
    **dict.fromkeys(("activation_func", "rope_bands"), ()),  # what a YAML config has and no argument can say
    "rotary_seq_len_interpolation_factor": (1,),
    "glu_activation": ("quick_gelu",),
    "softmax_type": ("vanilla", "learnable"),
}
OF_EXPERTS = (  # the same, but only in a mixture
    *("moe_apply_probs_on_input", "moe_expert_capacity_factor", "moe_expert_rank_capacity_factor", "moe_latent_size"),
    *("moe_router_force_load_balancing", "moe_router_force_biased", "moe_router_topk_limited_devices"),
    *("moe_num_hash_layers", "moe_shortcut_connection", "moe_use_norm_before_up_proj"),
    *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
)


class Recorded(NamedTuple):
    saved: Mapping[str, Any]  # the trainer's arguments
    settings: dict[str, Any]
    guesses: dict[str, Any]  # at settings that only this trainer needs
    unexpressed: dict[str, Any]  # arguments that only a family which lists them under `expresses` accounts for


def recorded(index: CheckpointIndex, naming: str, corrections: Mapping[str, Any]) -> Recorded:
    """Read the saved arguments, with the user's corrections."""
    saved = {**saved_config(index, "params" if naming == META else "args"), **corrections}
    found = _of_meta(index, saved) if naming == META else _of_megatron(index, saved, naming)
    settings = {"rope_scaling": None} | {setting: value for setting, value in found.items() if value is not None}
    # With arguments, one that is missing is of a version that could not do otherwise.
    settings = (PLAIN if saved else {}) | settings
    is_llama3 = saved.get("use_scaled_rope") or saved.get("use_rope_scaling")
    guesses: dict[str, Any] = {"context": 131072} if is_llama3 else {}
    if is_llama3 and naming == META and not saved.get("rope_scaling_factor"):
        del settings["rope_scaling"]  # the factor is 8 in Llama 3.1, and 32 in the small models of 3.2
        guesses["rope_scaling"] = rotary.llama3(8.0)
    return Recorded(saved, settings, guesses, {key: saved[key] for key in _unexpressed(saved, settings)})


def _unexpressed(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    keys = [key for key, harmless in UNEXPRESSED.items() if saved.get(key) and saved[key] not in harmless]
    keys += ["num_experts"] * (isinstance(saved.get("num_experts"), list) and saved["num_experts"] != [1])
    if settings.get("experts"):
        keys += [key for key in OF_EXPERTS if saved.get(key)]
        keys += ["moe_router_load_balancing_type"] * ("sinkhorn" in str(saved.get("moe_router_load_balancing_type")))
    if settings.get("kv_rank"):
        keys += ["rotary_interleaved"] * bool(saved.get("rotary_interleaved"))
        # Without YaRN, Megatron still scales the scores by its magnitude.
        if saved.get("rope_type") == "rope" and saved.get("mscale_all_dim"):
            keys += ["mscale_all_dim"] * (saved.get("rotary_scaling_factor") not in (None, 1))
    return keys


def _of_meta(index: CheckpointIndex, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return what Meta's names imply. Others have borrowed them, so only Meta's files vouch for the rotary order."""
    factor = params.get("use_scaled_rope") and params.get("rope_scaling_factor")
    return {setting: params.get(key) for setting, key in META_KEYS.items()} | {
        "positions": "rotary",
        "interleaved": True if index.format == "meta-llama" else None,
        "norm": "rmsnorm",
        "activation": "silu",
        "rope_scaling": rotary.llama3(factor) if factor else None,
    }


def _of_megatron(index: CheckpointIndex, args: Mapping[str, Any], naming: str) -> dict[str, Any]:
    settings = settings_in(args, index.path)
    if args.get("openai_gelu") and not args.get("swiglu") and naming != MEGATRON_CORE:
        settings["activation"] = "gelu_new"
    settings.setdefault("rope_theta", args.get("rope_theta"))  # Megatron-DeepSpeed's word
    settings |= {"bos": args.get("bos_token_id"), "eos": args.get("eos_token_id")}  # an import saves them
    return settings | {"interleaved": args.get("rotary_interleaved", False if args else None)}
