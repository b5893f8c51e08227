"""Guesses at how tensor parallelism cuts a model, from the names that are usual. A described family outranks them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Transformer Engine fuses a norm with the projection after it, and names it so.
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
NUMBER = re.compile(r"\.[0-9]+\.")
NEOX_ROW_BIAS = re.compile(r"(sequential\.)?[0-9]+\.(attention\.dense|mlp\.(dense_4h_to_h|linear2|w2))\.bias")


def idle_value(name: str) -> float | None:
    """Return what a bound of a quantisation observer's range holds until it sees data. None for any other tensor."""
    return {"min_val": math.inf, "max_val": -math.inf}.get(name.rpartition(".")[2].removesuffix("s"))


def fused_norm_name(name: str) -> str:
    for fused, own in FUSED_NORMS.items():
        name = name.replace(f".{own}", f".{fused}")
    return name


def unfused_norm_name(name: str) -> str:
    for fused, own in FUSED_NORMS.items():
        name = name.replace(f".{fused}", f".{own}")
    return name


class Rule(NamedTuple):
    """How tensor parallelism treats the modules whose path ends with `module`."""

    module: str  # a regular expression
    style: Literal["column", "row", "vocabulary", "replicated"]
    fused: Literal["qkv", "pair", "maybe_gated"] | None = None
    partner: str | None = None  # of a `maybe_gated` module: the projection after it, whose width tells


@dataclass(frozen=True, eq=False)
class Convention:
    name: str
    marker: str  # found in some name of every model that follows it
    rules: tuple[Rule, ...]
    qkv_layout: str = "blocks"
    output_axis: int = 0  # of a linear layer's weight
    cuts_loss: bool = False  # its trainer computes the loss on logits that stay cut

    def rule(self, name: str) -> Rule | None:
        return _rule(self, NUMBER.sub(".0.", name))


@functools.lru_cache(4096)  # layers and experts repeat a few names
def _rule(convention: Convention, name: str) -> Rule | None:
    module, rules = re.sub(r"\.?(weight|bias)$", "", name), (*convention.rules, *COMMON_RULES)
    return next((rule for rule in rules if re.search(rf"(^|\.)({rule.module})$", module)), None)


COMMON_RULES = (
    Rule(r"[^.]*([nN]orm|ln_)[^.]*(\.scale)?|\d+|inv_freq|rope\.freqs", "replicated"),  # `\d+`: a pipeline's bare norm
    Rule("position_embeddings|token_?type_embeddings|wpe|router|gate|gate.wg", "replicated"),
    Rule("word_embeddings|embed_tokens|embed_in|embed_out|wte|lm_head|output_layer|final_linear", "vocabulary"),
)

CONVENTIONS = (
    Convention(  # before Megatron's: it has the same names for another order of rows
        "BERT and PLUG",
        r"\.attention\.self\.query|decoder\.decoder\.layer\.",
        (
            Rule("query_key_value", "column", "qkv"),
            Rule("key_value", "column", "pair"),
            Rule("pooler.dense|transform.dense|seq_relationship", "replicated"),
            Rule("query|key|value|intermediate(.dense)?", "column"),
            Rule("output(.dense)?|(cross_)?attention.dense", "row"),
            Rule("cls.predictions(.decoder_?)?", "vocabulary"),
        ),
        cuts_loss=True,
    ),
    Convention(
        "Megatron",
        r"query_key_value|linear_qkv|dense_h_to_4h",
        (
            Rule("query_key_value|linear_qkv", "column", "qkv"),
            Rule("query|key_value|linear_q|linear_kv|mlp.w1|mlp.w3", "column"),
            Rule("dense_h_to_4h", "column", "maybe_gated", "dense_4h_to_h"),
            Rule("linear_fc1", "column", "maybe_gated", "linear_fc2"),
            Rule("mlp.linear1", "column", "maybe_gated", "linear2"),
            Rule("(self_|inter_)?attention.dense|linear_proj|dense_4h_to_h|linear_fc2|mlp.(w2|linear2)", "row"),
        ),
        qkv_layout="per_head",
        cuts_loss=True,
    ),
    Convention(
        "Llama",
        r"\.(q|qkv)_proj\.",
        (
            Rule("q_proj|k_proj|v_proj|gate_proj|up_proj|fc1|w1|w3", "column"),
            Rule("qkv_proj", "column", "qkv"),
            Rule("gate_up_proj", "column", "pair"),
            Rule("o_proj|out_proj|down_proj|fc2|w2", "row"),
        ),
    ),
    Convention(
        "Meta Llama",
        r"\.attention\.wq\.",
        (Rule("wq|wk|wv|w1|w3", "column"), Rule("wo|w2", "row"), Rule("tok_embeddings|output", "vocabulary")),
    ),
    Convention(
        "GPT-2",
        r"\.attn\.c_attn\.",
        (Rule("c_attn", "column", "qkv"), Rule("c_fc", "column"), Rule("c_proj", "row")),
        output_axis=1,
    ),
)
NO_CONVENTION = Convention("no known family", "", ())
PADDLE = Convention(  # its names are Llama's, but its weights are [in, out]: only a reader can tell
    "PaddleNLP",
    "",
    (
        Rule("q_proj|k_proj|v_proj|gate_proj|up_proj|linear1|lm_head", "column"),
        Rule("qkv_proj", "column", "qkv"),
        Rule("gate_up_fused_proj", "column", "pair"),
        Rule("o_proj|out_proj|down_proj|linear2", "row"),
    ),
    qkv_layout="per_head",
    output_axis=1,
    cuts_loss=True,
)


def guessed_convention(names: Collection[str]) -> Convention:
    text = "\n".join(names)
    return next((convention for convention in CONVENTIONS if re.search(convention.marker, text)), NO_CONVENTION)
