"""What is peculiar to each family of models, as data: how its tensors are cut, fused and tied."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Transformer Engine fuses a norm with the projection after it, and names it so.
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


class Rule(NamedTuple):
    """How tensor parallelism treats the modules whose path ends with `module`."""

    module: str  # a regular expression
    style: Literal["column", "row", "vocabulary", "replicated"]
    fused: Literal["qkv", "pair", "maybe_gated"] | None = None
    partner: str | None = None  # of a `maybe_gated` module: the projection after it, whose width tells


@dataclass(frozen=True)
class Convention:
    name: str
    marker: str  # found in some name of every model of the family
    rules: tuple[Rule, ...]
    qkv_layout: str = "blocks"
    output_axis: int = 0  # of a linear layer's weight

    def rule(self, name: str) -> Rule | None:
        module = re.sub(r"\.?(weight|bias)$", "", name)
        rules = (*self.rules, *COMMON_RULES)
        return next((rule for rule in rules if re.search(rf"(^|\.)({rule.module})$", module)), None)


COMMON_RULES = (
    Rule(r"[^.]*([nN]orm|ln_)[^.]*(\.scale)?|\d+|inv_freq|rope\.freqs", "replicated"),  # `\d+`: a pipeline's bare norm
    Rule("position_embeddings|token_?type_embeddings|wpe|router|gate|gate.wg", "replicated"),
    Rule("word_embeddings|embed_tokens|embed_in|embed_out|wte|lm_head|output_layer|final_linear", "vocabulary"),
)

FAMILIES = (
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
    ),
    Convention(
        "Megatron",
        r"query_key_value|linear_qkv|dense_h_to_4h",
        (
            Rule("query_key_value|linear_qkv", "column", "qkv"),
            Rule("query|key_value|linear_q|linear_kv|mlp.w1|mlp.w3", "column"),
            Rule("dense_h_to_4h", "column", "maybe_gated", "dense_4h_to_h"),
            Rule("linear_fc1", "column", "maybe_gated", "linear_fc2"),
            Rule("(self_|inter_)?attention.dense|linear_proj|dense_4h_to_h|linear_fc2|mlp.w2", "row"),
        ),
        qkv_layout="per_head",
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
)


def guessed_convention(names: Collection[str]) -> Convention:
    text = "\n".join(names)
    return next((convention for convention in FAMILIES if re.search(convention.marker, text)), NO_CONVENTION)


class Tie(NamedTuple):
    """The names that `tie_word_embeddings` gives an embedding, in Hugging Face models of this architecture."""

    architecture: str
    embedding: str
    aliases: tuple[str, ...]  # templates, which may use the groups of `embedding`


GENERATES = "(ForCausalLM|LMHeadModel|ForConditionalGeneration)"
TIES = (
    Tie(".*", r"(model\.|)shared\.weight", (r"\1encoder.embed_tokens.weight", r"\1decoder.embed_tokens.weight")),
    Tie("Whisper" + GENERATES, r"model\.decoder\.embed_tokens\.weight", ("proj_out.weight",)),
    Tie("(?!Whisper).*" + GENERATES, r"(model\.)?((decoder\.)?embed_tokens|shared)\.weight", ("lm_head.weight",)),
    Tie(".*" + GENERATES, r"(transformer\.(wte|word_embeddings)|backbone\.embeddings)\.weight", ("lm_head.weight",)),
    Tie(".*" + GENERATES, r"model\.language_model\.embed_tokens\.weight", ("lm_head.weight",)),
    Tie(".*" + GENERATES, r"(language_model\.)model\.embed_tokens\.weight", (r"\1lm_head.weight",)),
    Tie(".*" + GENERATES, r"gpt_neox\.embed_in\.weight", ("embed_out.weight",)),
    Tie(".*ForMaskedLM", r"bert\.embeddings\.word_embeddings\.weight", ("cls.predictions.decoder.weight",)),
    Tie(".*ForMaskedLM", r"cls\.predictions\.bias", ("cls.predictions.decoder.bias",)),
    Tie(".*ForMaskedLM", r"roberta\.embeddings\.word_embeddings\.weight", ("lm_head.decoder.weight",)),
    Tie("(XLM)?RobertaForMaskedLM", r"lm_head\.bias", ("lm_head.decoder.bias",)),
    Tie(".*ForMaskedLM", r"distilbert\.embeddings\.word_embeddings\.weight", ("vocab_projector.weight",)),
)


def architecture_of(config: Mapping[str, Any]) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def has_head(config: Mapping[str, Any]) -> bool:
    """Return whether the config is that of a model which predicts tokens."""
    return bool(re.fullmatch(f".*({GENERATES}|ForMaskedLM)", architecture_of(config)))


def ties_embeddings(config: Mapping[str, Any]) -> bool:
    """Return whether a config ties the head to the embedding. transformers 4 leaves the key out when it is true."""
    text = config.get("text_config")
    default = config.get("model_type") not in ("llama", "qwen2")
    inner = text.get("tie_word_embeddings", default) if isinstance(text, Mapping) else default
    return config.get("tie_word_embeddings", inner) is True


def tied_names(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Return each alias that a model of this config has for one of `names`, with that name."""
    architecture = architecture_of(config)
    return {
        match.expand(alias): name
        for tie in (TIES if ties_embeddings(config) else ())
        if re.fullmatch(tie.architecture, architecture)
        for name in names
        if (match := re.fullmatch(tie.embedding, name))
        for alias in tie.aliases
    }
