"""Telling GPT-2's Conv1D layers, whose weights are [in, out], from the linear layers that have the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlab.core.regions import Shape

CONV1D = re.compile(r".*\.(c_attn|q_attn|c_fc|c_proj)")  # GPTBigCode and nanoGPT have linear layers of these names
MODEL_TYPES = ("clvp", "decision_transformer", "gpt2", "imagegpt", "openai-gpt")  # transformers' that have Conv1D


class Verdict(NamedTuple):
    is_conv1d: bool
    is_assumed: bool = False


def conv1d_verdict(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Verdict:
    """Say whether a model's layers of such names are Conv1D: by a plain weight, by its config, or as a guess."""
    for name, shape in shapes.items():  # it has more outputs than inputs; 4-bit codes are one row or column
        if name.endswith(".c_attn.weight") and len(shape) == 2 and 1 < min(shape) < max(shape):
            return Verdict(shape[0] < shape[1])
    if any(one.get("model_type") in MODEL_TYPES for one in (config, *config.values()) if isinstance(one, Mapping)):
        return Verdict(True)
    if "model_type" in config and not config.get("auto_map"):
        return Verdict(False)
    # GPT-2 has a key and a value for each query, and biases that show it.
    widths = (
        (shape, shapes.get(name.replace("c_attn", "c_proj")))
        for name, shape in shapes.items()
        if name.endswith(".c_attn.bias")
    )
    is_like_gpt2 = any(hidden and fused == (3 * hidden[0],) for fused, hidden in widths)
    return Verdict(is_like_gpt2, is_like_gpt2 or "model_type" not in config)
