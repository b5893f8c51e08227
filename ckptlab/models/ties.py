"""Which of a Hugging Face model's names are tied, by its config."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptlab.models.family import architecture_of, family_of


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
    Tie(
        ".*" + GENERATES,
        r"(transformer\.(wte|w|tokens_embed|word_embeddings)|backbone\.embeddings)\.weight",
        ("lm_head.weight",),
    ),
    Tie(".*" + GENERATES, r"model\.language_model\.embed_tokens\.weight", ("lm_head.weight",)),
    Tie(".*" + GENERATES, r"(language_model\.)model\.embed_tokens\.weight", (r"\1lm_head.weight",)),
    Tie(".*" + GENERATES, r"gpt_neox\.embed_in\.weight", ("embed_out.weight",)),
    Tie("ModernBert.*LM", r"model\.embeddings\.tok_embeddings\.weight", ("decoder.weight",)),
    Tie(".*ForMaskedLM", r"bert\.embeddings\.word_embeddings\.weight", ("cls.predictions.decoder.weight",)),
    Tie(".*ForMaskedLM", r"cls\.predictions\.bias", ("cls.predictions.decoder.bias",)),
    Tie(".*ForMaskedLM", r"roberta\.embeddings\.word_embeddings\.weight", ("lm_head.decoder.weight",)),
    Tie("(XLM)?RobertaForMaskedLM", r"lm_head\.bias", ("lm_head.decoder.bias",)),
    Tie(".*ForMaskedLM", r"distilbert\.embeddings\.word_embeddings\.weight", ("vocab_projector.weight",)),
)


def has_head(config: Mapping[str, Any]) -> bool:
    """Return whether the config is that of a model which predicts tokens."""
    return bool(re.fullmatch(f".*({GENERATES}|ForMaskedLM|ForPreTraining|DoubleHeadsModel)", architecture_of(config)))


def ties_embeddings(config: Mapping[str, Any]) -> bool:
    """Return whether a config ties the head to the embedding. transformers 4 leaves the key out when it is true."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and "tie_word_embeddings" in part:
            return part["tie_word_embeddings"] is True
    return (family := family_of(config)) is None or family.defaults.get("tied", True) is True


def tied_names(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Return each alias that a model of this config has for one of `names`, with that name."""
    if not ties_embeddings(config):
        return {}
    architecture, family = architecture_of(config), family_of(config)
    if family and architecture == family.architecture:
        named = {
            role: place.name
            for place in family.places({"layers": 0})
            for role in place.module.roles
            if place.kind == "weight"
        }
        if named.get("embedding") in names and "head" in named:
            return {named["head"]: named["embedding"]}
    return {
        match.expand(alias): match.string
        for tie in TIES
        if re.fullmatch(tie.architecture, architecture)
        for match in filter(None, map(re.compile(tie.embedding).fullmatch, names))
        for alias in tie.aliases
    }
