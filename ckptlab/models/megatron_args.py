"""Megatron's arguments. One table says how each setting is read from them, and how it is written as them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models import rotary
from ckptlab.models.family import MEGATRON_CORE, Family, Settings
from ckptlab.models.settings import MAX_LAYERS, PLAIN, completed, convertible_family, keys_of, settings_of

Args = Mapping[str, Any]
# BigScience saved an enum, which is read as its number.
POSITIONS = {"rope": "rotary", "yarn": "rotary", "learned_absolute": "learned", "absolute": "learned"}
POSITIONS |= {"1": "rotary", "2": "learned", "3": "alibi"}
# The arguments for each key of a YaRN scaling. The first is written, and Megatron-Bridge has the other.
YARN = {
    "factor": ("rotary_scaling_factor", "yarn_rotary_scaling_factor"),
    rotary.LENGTH: (f"yarn_{rotary.LENGTH}",),
    "beta_fast": ("yarn_beta_fast",),
    "beta_slow": ("yarn_beta_slow",),
    "truncate": ("yarn_correction_range_round_to_int",),
    "mscale": ("mscale", "yarn_mscale"),
    "mscale_all_dim": ("mscale_all_dim", "yarn_mscale_all_dim"),
}
LATENT_YARN = {"factor": ("rotary_scaling_factor",)} | {
    key: (key,) for key in (rotary.LENGTH, "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
}
USUAL_YARN = rotary.YARN | {rotary.LENGTH: 4096}
LATENT_EPS = ("attention_latent_norm_epsilon", "layernorm_epsilon", "norm_epsilon")
ACTIVATIONS = {
    (True, "silu"): {"swiglu": True},  # by whether the MLP has a gate
    (True, "quick_gelu"): {"quick_geglu": True},
    (False, "gelu_new"): {"bias_gelu_fusion": True},  # the fused GELU is the tanh form
    (False, "gelu"): {"bias_gelu_fusion": False},
}


class Argument(NamedTuple):
    setting: str
    names: tuple[str, ...]
    read: Callable[[Args], Any]  # returns None if they do not say
    write: Callable[[Settings], Args]
    when: str | None = None  # the setting without which Megatron ignores it; `args` then holds a default


def _same(setting: str, *names: str, when: str | None = None) -> Argument:
    """Declare a setting that is an argument's value. Older versions have the later names."""
    return Argument(setting, names, lambda args: _first(args, names), lambda s: {names[0]: s[setting]}, when)


def _coded(setting: str, name: str, read: Any, write: Any, when: str | None = None) -> Argument:
    """Declare a setting that is one argument in another form. `read` takes the argument's value and all of them."""

    def from_args(args: Args) -> Any:
        return None if args.get(name) is None else read(args[name], args)

    return Argument(setting, (name,), from_args, lambda s: {name: write(s)}, when)


def _first(args: Args, names: tuple[str, ...]) -> Any:
    return next((args[name] for name in names if args.get(name) is not None), None)


def _positions(args: Args) -> str | None:
    kind = args.get("position_embedding_type")
    return "rotary" if args.get("use_rotary_position_embeddings") else kind and POSITIONS.get(str(kind), str(kind))


def _positions_args(settings: Settings) -> Args:
    return {"position_embedding_type": "rope" if settings["positions"] == "rotary" else "learned_absolute"}


def _activation(args: Args) -> str | None:
    if args.get("swiglu"):
        return "silu"
    if args.get("quick_geglu") or args.get("glu_activation") == "quick_gelu":
        return "quick_gelu"
    if args.get("bias_gelu_fusion"):
        return "gelu_new"
    return "gelu" if "bias_gelu_fusion" in args and not args.get("openai_gelu") else None


def _activation_args(settings: Settings) -> Args:
    return {"swiglu": False} | ACTIVATIONS.get((settings["gated"], settings["activation"]), {})


def _scaling(args: Args) -> rotary.Scaling | None:
    """Read the rotary scaling. With latent attention, no `rope_type` means YaRN."""
    is_latent = args.get("multi_latent_attention")
    if args.get("rope_type") != "rope" if is_latent else args.get("position_embedding_type") == "yarn":
        said = {key: _first(args, names[::-1]) for key, names in (LATENT_YARN if is_latent else YARN).items()}
        return rotary.yarn(USUAL_YARN | {key: value for key, value in said.items() if value is not None})
    is_scaled = args.get("use_rope_scaling") and not is_latent
    return rotary.llama3(args.get("rope_scaling_factor") or 8.0) if is_scaled else None


def _scaling_args(settings: Settings) -> Args:
    scaling, is_latent = settings["rope_scaling"] or {}, settings["latent attention"]
    if scaling.get("rope_type") != "yarn":
        factor = {"use_rope_scaling": True, "rope_scaling_factor": scaling.get("factor")} if scaling else {}
        return factor | ({"rope_type": "rope"} if is_latent else {})
    args = {names[0]: scaling.get(key) for key, names in (LATENT_YARN if is_latent else YARN).items()}
    if is_latent:  # not every version has flags for these, so they are said only where they must be
        usual = {key for key in (rotary.LENGTH, "beta_fast", "beta_slow") if args[key] == USUAL_YARN[key]}
        return {key: value for key, value in args.items() if key not in usual} | {"rope_type": "yarn"}
    return args | {"position_embedding_type": "yarn"}


def _rotary_fraction(fraction: float, args: Args) -> float:
    return 1.0 if args.get("position_embedding_type") == "yarn" else fraction  # YaRN turns whole heads


def _all_layers(args: Args) -> range:
    return range(min(args["num_layers"], MAX_LAYERS))


def _full_layers(skip: int | list[int], args: Args) -> list[int]:
    return [i for i in _all_layers(args) if not (skip[i] if isinstance(skip, list) else (i + 1) % skip)]


def _window_skips(settings: Settings) -> int | list[int] | None:
    full, layers = settings["full_layers"], range(settings["layers"])
    if full and full == [*layers[full[0] :: full[0] + 1]]:
        return full[0] + 1
    return [int(i not in full) for i in layers] if full else None


def _sparse_pattern(settings: Settings) -> int | list[int]:
    dense = settings["dense_layers"]
    return [int(i not in dense) for i in range(settings["layers"])] if dense else 1


def _dense_layers(every: int | list[int], args: Args) -> list[int]:
    return [i for i in _all_layers(args) if (not every[i] if isinstance(every, list) else i % every)]


def _normalised_scores(args: Args) -> bool:
    """Say whether the chosen experts' scores are made to sum to 1."""
    if args.get("moe_router_score_function") == "sigmoid":
        return args.get("moe_router_topk") != 1
    return not args.get("moe_router_pre_softmax")


def _pre_softmax_args(settings: Settings) -> Args:
    is_needed = settings["router_score"] == "sigmoid" or settings["top_experts"] == 1  # it builds no softmax over one
    return {"moe_router_pre_softmax": is_needed or not settings["normalised_scores"]}


def _scores_per_group(args: Args) -> int | None:
    """Return how many of a group's best scores are summed to rank it."""
    return (args.get("moe_router_group_topk") or None) and args["moe_router_topk"] // args["moe_router_group_topk"]


def _unless_plain(setting: str, name: str, when: str | None = None) -> Argument:
    """Declare a setting whose argument is None where it is not used."""
    return _coded(setting, name, lambda v, _: v, lambda s: None if s[setting] == PLAIN[setting] else s[setting], when)


def _follows(setting: str, names: tuple[str, ...], read: Callable[[Args], Any], when: str | None = None) -> Argument:
    """Declare a setting that follows from arguments which other settings write."""
    return Argument(setting, names, read, lambda _: {}, when)


LATENT, SPARSE = "kv_rank", "experts"
ARGUMENTS = (
    _same("layers", "num_layers"),
    _same("hidden", "hidden_size"),
    _same("ffn", "ffn_hidden_size"),
    _same("heads", "num_attention_heads"),
    _same("head_dim", "kv_channels"),
    Argument(
        "kv_heads",
        ("num_query_groups",),
        lambda args: args.get("num_query_groups" if args.get("group_query_attention") else "num_attention_heads"),
        lambda s: {"group_query_attention": s["kv_heads"] != s["heads"], "num_query_groups": s["kv_heads"]},
    ),
    _same("vocab", "vocab_size"),
    _same("context", "max_position_embeddings", "max_seq_len"),
    _same("eps", "layernorm_epsilon", "norm_epsilon", "norm_eps"),
    _coded(
        "norm",
        "normalization",
        lambda name, _: str(name).lower() or None,
        lambda s: "RMSNorm" if s["norm"] == "rmsnorm" else "LayerNorm",
    ),
    _same("zero_centred_norms", "layernorm_zero_centered_gamma", "apply_layernorm_1p"),
    _coded("tied", "untie_embeddings_and_output_weights", lambda untied, _: not untied, lambda s: not s["tied"]),
    _same("attention_bias", "add_bias_linear"),
    _follows("mlp_bias", ("add_bias_linear",), lambda args: args.get("add_bias_linear")),
    _coded("qkv_bias", "add_qkv_bias", lambda on, args: on or args.get("add_bias_linear"), lambda s: s["qkv_bias"]),
    Argument("activation", ("swiglu", "quick_geglu"), _activation, _activation_args),
    _same("glu_limit", "activation_func_clamp_value"),
    _coded("glu_offset", "glu_linear_offset", lambda offset, _: offset, lambda s: float(s["glu_offset"])),
    Argument("positions", ("position_embedding_type",), _positions, _positions_args),
    _coded(
        "rope_theta",
        "rotary_base",
        lambda base, _: base,
        lambda s: int(s["rope_theta"]),  # its flag takes no fraction
    ),
    _coded("rotary_fraction", "rotary_percent", _rotary_fraction, lambda s: s["rotary_fraction"]),
    Argument("rope_scaling", ("rotary_scaling_factor", "rope_type", "use_rope_scaling"), _scaling, _scaling_args),
    _coded(
        "qk_norm",
        "qk_layernorm",
        lambda on, args: on and not args.get("multi_latent_attention"),
        lambda s: s["qk_norm"] or s["latent attention"],
    ),
    _coded(
        "sinks", "softmax_type", lambda kind, _: kind == "learnable", lambda s: "learnable" if s["sinks"] else "vanilla"
    ),
    # Megatron counts the tokens before the current one.
    _coded(
        "window",
        "window_size",
        lambda size, _: size[0] + 1 if size[0] >= 0 else None,
        lambda s: s["window"] and (s["window"] - 1, 0),
    ),
    _coded("full_layers", "window_attn_skip_freq", _full_layers, _window_skips, "window"),
    Argument(
        "kv_rank",
        ("multi_latent_attention", "kv_lora_rank"),
        lambda args: args.get("kv_lora_rank") if args.get("multi_latent_attention") else None,
        lambda s: {"multi_latent_attention": True, "kv_lora_rank": s["kv_rank"]} if s["kv_rank"] else {},
    ),
    _same("q_rank", "q_lora_rank", when=LATENT),
    _same("nope_dim", "qk_head_dim", when=LATENT),
    _same("rope_dim", "qk_pos_emb_head_dim", when=LATENT),
    _same("head_dim", "v_head_dim", when=LATENT),
    _follows(
        "latent_eps",
        LATENT_EPS,
        lambda args: _first(args, LATENT_EPS),
        LATENT,
    ),
    # Megatron-DeepSpeed has a list, which no family expresses.
    _coded("experts", "num_experts", lambda n, _: n if isinstance(n, int) else None, lambda s: s["experts"] or None),
    _same("expert_ffn", "moe_ffn_hidden_size", when=SPARSE),
    _coded("dense_layers", "moe_layer_freq", _dense_layers, _sparse_pattern, SPARSE),
    _unless_plain("shared_ffn", "moe_shared_expert_intermediate_size", SPARSE),
    _same("shared_gate", "moe_shared_expert_gate", when="shared_ffn"),
    _same("top_experts", "moe_router_topk", when=SPARSE),
    _same("router_score", "moe_router_score_function", when=SPARSE),
    _same("router_bias", "moe_router_enable_expert_bias", when=SPARSE),
    Argument(
        "normalised_scores",
        ("moe_router_pre_softmax", "moe_router_topk"),
        _normalised_scores,
        _pre_softmax_args,
        SPARSE,
    ),
    _unless_plain("routed_scale", "moe_router_topk_scaling_factor", SPARSE),
    _unless_plain("groups", "moe_router_num_groups", SPARSE),
    _coded(
        "top_groups",
        "moe_router_group_topk",
        lambda count, _: count,
        lambda s: s["top_groups"] if s["groups"] > 1 else None,
        SPARSE,
    ),
    _follows("scores_per_group", ("moe_router_topk", "moe_router_group_topk"), _scores_per_group, SPARSE),
    _unless_plain("prediction_layers", "mtp_num_layers"),
)
ROTARY_ONLY = ("rope_theta", "rotary_fraction", "rope_scaling")


def settings_in(args: Args, path: str) -> dict[str, Any]:
    """Return the settings that Megatron's arguments record."""
    settings: dict[str, Any] = {}
    for argument in ARGUMENTS:
        if argument.when is None or settings.get(argument.when):
            try:
                value = argument.read(args)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                name = argument.names[0]
                quoted = f"no {name}" if args.get(name) is None else said(argument.setting, args)
                cause = f"has {quoted}, which does not fit its other arguments"
                advice = "Give the true ones, as in config={'args': {...}}."
                raise CkptlabError(f"{path} {cause}. {advice}", path, "config") from None
            settings |= {} if value is None else {argument.setting: value}
    return settings


def names_of(setting: str) -> list[str]:
    return [name for argument in ARGUMENTS if argument.setting == setting for name in argument.names]


def said(setting: str, args: Args) -> str:
    """Quote the arguments that say a setting."""
    return " with ".join(f"{name}={args[name]!r:.80}" for name in names_of(setting) if args.get(name) is not None)


def megatron_args(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with which Megatron builds the model of a config.json, or refuse the key that it lacks.

    Give it the config of `from_huggingface`'s view, which counts only the prediction layers that have weights. The
    degrees, the padded vocabulary and the layer spec are the caller's to add.
    """
    family = convertible_family(config, MEGATRON_CORE)
    settings = settings_of(family, config) | {"gated": not family.roles.keys().isdisjoint(("gate", "expert_gate"))}
    args: dict[str, Any] = {}
    compared = [*PLAIN]
    for argument in ARGUMENTS:
        is_used = family.positions == "rotary" or argument.setting not in ROTARY_ONLY
        if is_used and (argument.when is None or settings[argument.when]):
            if argument.setting not in settings:
                key = next(keys_of(family, argument.setting), argument.setting)
                raise CkptlabError(f"The config has no {key}, which Megatron needs. Add it.", None, "config")
            args |= argument.write(settings)
            compared.append(argument.setting)
    built = completed(PLAIN | settings_in(args, "The config"))
    for setting in compared:
        if built.get(setting) != settings[setting]:
            raise _beyond_megatron(family, config, setting, args, settings[setting], built.get(setting))
    # Rounded scores would choose other experts, and transformers computes those that have a bias in fp32.
    return args | ({"moe_router_dtype": "fp32"} if settings["router_bias"] else {})


def _beyond_megatron(
    family: Family, config: Mapping[str, Any], setting: str, args: Args, own: Any, built: Any
) -> UnsupportedError:
    """Return the refusal of a setting whose value is `own`, where Megatron's nearest arguments give `built`."""
    keys = [f"{key}={config[key]!r:.200}" for key in keys_of(family, setting) if key in config]
    if isinstance(own, Mapping) and isinstance(built, Mapping):  # a whole scaling would hide the key at fault
        odd = [key for key in {**own, **built} if own.get(key) != built.get(key)]
        own, built = ({key: one[key] for key in odd if key in one} for one in (own, built))
    wanted = " with ".join(keys) or f"{family.name}'s {setting} of {own!r:.200}"
    cause = f"Megatron cannot compute {wanted}: from {said(setting, args) or 'its arguments'} it takes {built!r:.200}"
    return UnsupportedError(f"{cause}. Keep Hugging Face's format.", None, "format")
