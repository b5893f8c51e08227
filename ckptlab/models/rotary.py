"""The scaling of rotary embeddings, in one form for all the ways in which a config may say it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

Scaling = dict[str, Any]
LENGTH = "original_max_position_embeddings"
YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True, "mscale": 1.0, "mscale_all_dim": 0.0}


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with transformers 4's rotary keys, where it has the `rope_parameters` of transformers 5."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    lifted = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if lifted and not scaling:  # a model whose default is a scaling then has none
        scaling = {"rope_type": "default"}
    held = {key: value for key, value in config.items() if key != "rope_scaling"}
    return held | lifted | ({"rope_scaling": scaling} if scaling else {})


def scaling_of(said: Mapping[str, Any] | None, context: int | None) -> Scaling | None:
    """Return what transformers makes of a config's `rope_scaling`."""
    scaling = {key: value for key, value in (said or {}).items() if value is not None}
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    if any(isinstance(value, Mapping) for value in scaling.values()):
        return {"rope_type": "by layer type", **scaling}
    if kind != "yarn":
        return None if kind == "default" else {"rope_type": kind, **scaling}
    scaling = {LENGTH: context} | scaling
    factor, attention_factor = scaling.get("factor") or context / scaling[LENGTH], scaling.get("attention_factor")
    if attention_factor is None and not (scaling.get("mscale") and scaling.get("mscale_all_dim")):
        scaling["mscale"], attention_factor = 1.0, _magnitude(factor, 1.0)  # it reads both or neither
    found = yarn(YARN | scaling | {"factor": factor})
    if attention_factor is None or math.isclose(attention_factor, _ratio(found) if found else 1.0):
        return found
    return (found or {"rope_type": "yarn", "factor": factor}) | {"attention_factor": attention_factor}


def yarn(values: Mapping[str, Any]) -> Scaling | None:
    """Return YaRN as Megatron computes it, whose cosines and sines are scaled by the ratio of its two magnitudes."""
    if values["factor"] == 1:
        return None
    scaling = {"rope_type": "yarn", "factor": float(values["factor"]), LENGTH: values[LENGTH]}
    scaling |= {key: type(usual)(values[key]) for key, usual in YARN.items()}
    if not (scaling["mscale"] and scaling["mscale_all_dim"]):
        is_usual = math.isclose(_ratio(scaling), _magnitude(scaling["factor"], 1.0))
        scaling |= {} if is_usual else {"attention_factor": _ratio(scaling)}
    return scaling


def llama3(factor: float) -> Scaling:
    return {
        "rope_type": "llama3",
        "factor": float(factor),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        LENGTH: 8192,
    }


def _ratio(scaling: Scaling) -> float:
    return _magnitude(scaling["factor"], scaling["mscale"]) / _magnitude(scaling["factor"], scaling["mscale_all_dim"])


def _magnitude(factor: float, mscale: float) -> float:
    return 1.0 if factor <= 1 else 1 + 0.1 * mscale * math.log(factor)
