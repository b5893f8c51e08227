"""How a run's config differs from that of the model which it started from, in what the model computes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.models.config import overridden, size_keys
from ckptlab.models.family import family_of
from ckptlab.models.rotary import flattened
from ckptlab.models.settings import SIZES, keys_of, settings_of

# These say how a model was saved or trained, or are for the tensors and the tokenizer to decide.
BOOKKEEPING = re.compile(
    r"_.*|(torch_)?dtype|\w+_version|use_cache|architectures|(model|\w*(processor|extractor))_(type|class)|auto_map|quantization_config|pretraining_tp"
    r"|.*(dropout|pdrop|_loss_|_token_id|checkpointing|attn_implementation|initializer).*|output_.*|return_dict"
    r"|vocab_size|tie_word_embeddings|num_nextn_predict_layers"
)
CONTEXT = "max_position_embeddings"
OF_THE_TENSORS = (SIZES - {"heads", "kv_heads", "head_dim"}) | {"tied", "prediction_layers"}


def changed_settings(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `own` that make another model than `base` does. Another spelling of a setting is no change."""
    ours, theirs = _flat(own), _flat(base)
    changed: dict[str, Any] = {}  # a size that is null follows from the others, so it is no change
    for key in (key for key in ours if key in theirs and not BOOKKEEPING.fullmatch(key)):
        if key.endswith("_config") and isinstance(ours[key], Mapping) and isinstance(theirs[key], Mapping):
            inner = changed_settings(ours[key], theirs[key])
            changed |= {key: overridden(theirs[key], inner)} if inner else {}
        elif ours[key] != theirs[key] and (key not in size_keys() or None not in (ours[key], theirs[key])):
            changed[key] = ours[key]
    if (family := family_of(base)) and family is family_of(own):
        changed = {key: value for key, value in changed.items() if key not in family.config}
        before = settings_of(family, base)
        for setting, value in settings_of(family, own).items():
            if value != before.get(setting, value) and setting not in OF_THE_TENSORS:
                changed |= {key: ours.get(key) for key in keys_of(family, setting) if key in ours or key in theirs}
    if all(isinstance(one.get(CONTEXT), int) for one in (ours, theirs)) and ours[CONTEXT] < theirs[CONTEXT]:
        changed.pop(CONTEXT, None)  # training on shorter sequences does not shorten the model's reach
    return changed


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with one spelling of its rotary keys, whichever version of transformers saved it."""
    flat = flattened(config)
    scaling = dict(flat.get("rope_scaling") or {})
    if any(isinstance(value, Mapping) for value in scaling.values()):  # there are settings for each type of layer
        return dict(config)
    flat.pop("rope_parameters", None)
    old_word = scaling.pop("type", "default")
    kind = scaling.pop("rope_type", old_word)
    if "rope_theta" in flat or "rope_scaling" in flat:
        flat["rope_scaling"] = {"rope_type": kind, **scaling} if scaling or kind != "default" else None
    return flat
