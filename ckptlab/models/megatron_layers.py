"""How Megatron's own layers are cut across tensor ranks. That is their definition, so nothing here is a guess."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, ShardSpec

PARAMETER = re.compile(r"(.*?)\.(weight|bias)[0-9]*")  # grouped experts number their weights
COLUMN = re.compile(
    r"(.*\.)?(word_embeddings|output_layer|eh_proj|linear_(qkv|q|kv|fc1|q_proj|q_up_proj|kv_up_proj)"
    r"|query_key_value|(self|inter)_attention\.(query|key_value)|dense_h_to_4h)"
)
ROW = re.compile(r"(.*\.)?(linear_proj|linear_fc2|(self_|inter_)?attention\.dense|dense_4h_to_h)")
COPIED = re.compile(
    r"(.*\.)?(\w*(layernorm|_norm)|[eh]norm|position_embeddings|tokentype_embeddings|router)\.\w+"
    r"|.*\.(layer_norm_(weight|bias)|shared_experts\.gate_weight)"
)
PARTNERS = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
# Several tensors in one, in a way that depends on the degrees.
INTERLEAVED = {
    "GroupedMLP's weight1 and weight2": re.compile(r"\.experts\.weight[12]$"),
    "Mamba or gated delta net layers": re.compile(r"\.(mixer|self_attention)\.in_proj\.weight$"),
}


def defined_cut(name: str, shapes: Mapping[str, Shape], gated: bool | None = None) -> ShardSpec | None:
    """Return how Megatron cuts `name`, or None if it is not Megatron's. `shapes` are all whole, or all one rank's."""
    if COPIED.fullmatch(name):
        return REPLICATED
    match = PARAMETER.fullmatch(name)
    if not match or len(shapes[name]) != (2 if match[2] == "weight" else 1):
        return None
    if ROW.fullmatch(match[1]):
        return ShardSpec(1) if match[2] == "weight" else REPLICATED
    if not COLUMN.fullmatch(match[1]):
        return None
    proved = is_gated(name, shapes)
    return ShardSpec(0, (1, 1) if (gated and _partner(name) if proved is None else proved) else (1,))


def is_gated(name: str, shapes: Mapping[str, Shape]) -> bool | None:
    """Say whether an MLP's first projection has twice the outputs that the second takes in. None for other tensors."""
    partner = shapes.get(_partner(name) or "", ())
    return shapes[name][:1] == (2 * partner[1],) if len(partner) == 2 else None


def _partner(name: str) -> str | None:
    match = re.fullmatch(rf"(.*\.)({'|'.join(PARTNERS)})\.(?:weight|bias)([0-9]*)", name)
    return f"{match[1]}{PARTNERS[match[2]]}.weight{match[3]}" if match else None
