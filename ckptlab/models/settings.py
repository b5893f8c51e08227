"""A model's settings, which are the words that all frameworks' configs are translated through, and config.json's.

A translation is judged by translating it back. A setting that returns with another value has no counterpart.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptlab.basics.units import is_whole
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.family import Family, Settings, family_of
from ckptlab.models.rotary import flattened, scaling_of

# The value that each of these has in a model that does not use it.
PLAIN: dict[str, Any] = {
    **dict.fromkeys(("qkv_bias", "attention_bias", "mlp_bias", "qk_norm", "sinks", "zero_centred_norms"), False),
    **dict.fromkeys(("rope_scaling", "window", "glu_limit", "q_rank", "kv_rank", "latent_eps"), None),
    **dict.fromkeys(("shared_gate", "router_bias"), False),
    **dict.fromkeys(("experts", "shared_ffn", "prediction_layers", "glu_offset"), 0),
    **dict.fromkeys(("groups", "top_groups"), 1),
    **dict.fromkeys(("rotary_fraction", "routed_scale"), 1.0),
    "full_layers": [],  # those that a window does not apply to
    "dense_layers": [],  # those of a mixture that have no experts
    "scores_per_group": None,  # how many of its best scores are summed to rank a group of experts
    "router_score": "softmax",
    "normalised_scores": True,
}
SIZES = {"vocab", "hidden", "ffn", "layers", "heads", "kv_heads", "head_dim", "position_rows"}
SIZES |= {"experts", "expert_ffn", "shared_ffn", "q_rank", "kv_rank", "nope_dim", "rope_dim"}
COUNTS = SIZES | {"prediction_layers", "top_experts", "groups", "top_groups", "window", "context"}
NUMBERS = {"eps", "rope_theta", "rotary_fraction", "routed_scale", "glu_limit"}
NEVER_NULL = {"layer_types", "rotary_fraction"}  # transformers takes a null as if the key were absent
MAX_LAYERS = 100_000
SLIDING, FULL = "sliding_attention", "full_attention"

# Each is left out if a setting that it needs is unknown.
COMPUTED: dict[str, Callable[[Settings], Any]] = {
    "one": lambda _: 1,
    "two_hidden": lambda s: 2 * s["hidden"],
    "q_width": lambda s: s["heads"] * s["head_dim"],
    "kv_width": lambda s: s["kv_heads"] * s["head_dim"],
    "latent_q_width": lambda s: s["heads"] * (s["nope_dim"] + s["rope_dim"]),
    "kv_down_width": lambda s: s["kv_rank"] + s["rope_dim"],
    "kv_up_width": lambda s: s["heads"] * (s["nope_dim"] + s["head_dim"]),
    "latent attention": lambda s: bool(s["kv_rank"]),
    "ordinary attention": lambda s: not s["kv_rank"],
    "full-rank queries": lambda s: not s["q_rank"],
    "routed experts": lambda s: bool(s["experts"]),
    "shared experts": lambda s: bool(s["shared_ffn"]),
    "clamped gate": lambda s: s["glu_limit"] is not None,
    "bias on QKV alone": lambda s: s["qkv_bias"] and not s["attention_bias"],
    "queries per key": lambda s: s["heads"] // s["kv_heads"],
    "attention width / hidden": lambda s: s["q_width"] / s["hidden"],
    "MLP width / hidden": lambda s: s["ffn"] / s["hidden"],
}


class Spelling(NamedTuple):
    """Another way in which a config.json says a setting."""

    setting: str
    write: Callable[[Settings], Any]
    read: Callable[[Any, Settings], Settings]  # of its value, and the settings that have been read before it


def _layers(settings: Settings) -> range:
    return range(min(settings["layers"], MAX_LAYERS))


def _leading(layers: list[int]) -> int:
    return next((at for at, layer in enumerate(layers) if at != layer), len(layers))


def _topk_method(settings: Settings) -> str:
    by_softmax = "group_limited_greedy" if settings["groups"] > 1 else "greedy"
    return "noaux_tc" if settings["router_score"] == "sigmoid" else by_softmax


SPELLINGS = {
    "shared_experts": Spelling(
        "shared_ffn", lambda s: s["shared_ffn"] // s["expert_ffn"], lambda n, s: {"shared_ffn": n * s["expert_ffn"]}
    ),
    "leading_dense_layers": Spelling(
        "dense_layers", lambda s: _leading(s["dense_layers"]), lambda n, s: {"dense_layers": [*_layers(s)[:n]]}
    ),
    "sparse_step": Spelling(
        "dense_layers",
        lambda _: 1,
        lambda n, s: {"dense_layers": [i for i in _layers(s) if (i + 1) % n or i in s["dense_layers"]]},
    ),
    "explicit_window": Spelling("window", lambda s: s["window"] or s.get("context"), lambda n, _: {"window": n}),
    "uses_window": Spelling("window", lambda s: bool(s["window"]), lambda on, _: {} if on else {"window": None}),
    "leading_full_layers": Spelling(
        "full_layers", lambda s: _leading(s["full_layers"]), lambda n, s: {"full_layers": [*_layers(s)[:n]]}
    ),
    "layer_types": Spelling(  # a list that is too short is repeated
        "full_layers",
        lambda s: [SLIDING if s["window"] and i not in s["full_layers"] else FULL for i in _layers(s)],
        lambda kinds, s: {"full_layers": [i for i in _layers(s) if kinds[i % len(kinds)] != SLIDING]},
    ),
    "topk_method": Spelling(
        "groups",
        _topk_method,
        lambda method, s: {"groups": 1} if method == "greedy" and s["router_score"] == "softmax" else {},
    ),
    "explicit_rope_scaling": Spelling(
        "rope_scaling", lambda s: s["rope_scaling"] or {"rope_type": "default"}, lambda one, _: {"rope_scaling": one}
    ),
}


def completed(known: Settings) -> dict[str, Any]:
    """Return the settings with all that follows from them, and in one form where several mean the same."""
    settings = dict(known)
    if "window" in settings and (not settings["window"] or len(settings.get("full_layers", ())) == settings["layers"]):
        settings |= {"window": None, "full_layers": []}
    if "groups" in settings and settings["groups"] in (1, settings.get("top_groups")):
        settings |= {key: PLAIN[key] for key in ("groups", "top_groups", "scores_per_group")}
    for name, compute in COMPUTED.items():
        with contextlib.suppress(KeyError, TypeError, ZeroDivisionError):
            settings[name] = compute(settings)
    return settings


def config_of(family: Family, settings: Settings) -> dict[str, Any]:
    """Return the config.json that says these settings, as far as the family's keys can."""
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.architecture]}
    for key, (setting, _, when) in family.config.items():
        if when is None or settings.get(when):
            config[key] = SPELLINGS[setting].write(settings) if setting in SPELLINGS else settings.get(setting)
    return config


def settings_of(family: Family, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what transformers builds from a config. A setting that has no key in it, and no default, is left out."""
    settings, key = {**PLAIN, "positions": family.positions, **family.requires}, "rope_parameters"
    try:
        config = flattened(config)
        for key, (setting, also, _) in family.config.items():
            value = config.get(key, config.get(also or key, absent := family.absent.get(key)))
            if (value := absent if value is None and setting in NEVER_NULL else value) is None:
                continue
            if not _has_its_type(setting, value):
                raise ValueError
            settings |= SPELLINGS[setting].read(value, settings) if setting in SPELLINGS else {setting: value}
        key = "rope_scaling"
        settings["rope_scaling"] = scaling_of(settings["rope_scaling"], settings.get("context"))
        key = "num_attention_heads"
        return completed(_implied(family, settings) | settings | _biases(family, settings))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        cause = f"The config's {key}={config.get(key)!r:.80} does not fit a {family.name} model with its other keys"
        raise CkptlabError(f"{cause}. Mend config.json.", None, "config") from None


def _has_its_type(setting: str, value: Any) -> bool:
    return is_whole(value, 0) if setting in COUNTS else setting not in NUMBERS or isinstance(value, int | float)


def _implied(family: Family, settings: Settings) -> dict[str, Any]:
    """Return what transformers takes for the sizes that a config leaves open."""
    implied = {"tied": family.defaults.get("tied", True)}
    if "hidden" in settings and "heads" in settings:
        implied |= {"kv_heads": settings["heads"], "head_dim": settings["hidden"] // settings["heads"]}
        implied["ffn"] = settings.get("expert_ffn", 4 * settings["hidden"])
    return implied | ({"context": settings["position_rows"]} if "position_rows" in settings else {})


def _biases(family: Family, settings: Settings) -> dict[str, bool]:
    mlp = "mlp_out" if "mlp_out" in family.roles else "expert_down"
    roles = {"qkv_bias": "q", "attention_bias": "attention_out", "mlp_bias": mlp}
    return {setting: family.has_bias(role, settings) for setting, role in roles.items()}


def keys_of(family: Family, setting: str) -> Iterator[str]:
    """Yield the keys of config.json that say a setting."""
    for key, (said, _, _) in family.config.items():
        if setting == (SPELLINGS[said].setting if said in SPELLINGS else said):
            yield key


def convertible_family(config: Mapping[str, Any], naming: str) -> Family:
    """Return the family of a config.json, once sure that it has this naming and that no key is beyond it."""
    family = family_of(config)
    if family is None or naming not in family.namings:
        cause = f"No family gives {naming}'s names for the model_type {config.get('model_type')!r:.80}"
        raise UnsupportedError(f"{cause}. The manual's page on families shows how to add one.", None, "format")
    if config.get("quantization_config"):
        raise UnsupportedError("The config has a quantization_config. Add dequantize=True.", None, "dequantize")
    settings_of(family, config)  # refuses a key of the wrong type
    said_keys = flattened(config)
    required = {
        key: family.requires[one.setting] for key, one in family.config.items() if one.setting in family.requires
    }
    for key, value in {**family.constants, **required}.items():
        if said_keys.get(key) not in (None, value):
            cause = f"The config has {key}={said_keys[key]!r:.80}, and {family.name} converts only with {value!r}"
            raise UnsupportedError(f"{cause}. Keep Hugging Face's format.", None, "format")
    return family
