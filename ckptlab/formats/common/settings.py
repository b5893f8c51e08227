"""Facts about a model and its run from the saved settings, whatever each framework calls them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.core.hints import Hints
from ckptlab.core.index import Group, ModelFacts
from ckptlab.storage.containers.plain import plain

STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")
SPELLINGS = {
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "n_kv_heads", "num_kv_heads"),
    "vocab_size": ("original_vocab_size", "vocab_size"),
    "vocab_multiple": ("make_vocab_size_divisible_by",),
}


def adam_step(group: Group) -> Any:
    """Return a group's count of updates, or None. Fused optimizers keep it in the group, not for each parameter."""
    return plain(group.scalars.get("step", group.settings.get("step")))


def model_facts(hints: Hints, *settings: Any) -> ModelFacts:
    """Gather a model's sizes from the first of `settings` that has each, and otherwise from the hints."""
    dicts = [one for one in settings if isinstance(one, Mapping)]
    dicts += [one["text_config"] for one in dicts if isinstance(one.get("text_config"), Mapping)]
    found: dict[str, Any] = {
        fact: first_whole(dicts, keys, 1) or getattr(hints, fact, None) for fact, keys in SPELLINGS.items()
    }
    grouped = first_whole([one for one in dicts if one.get("group_query_attention")], ["num_query_groups"], 1)
    found["kv_heads"] = grouped or found["kv_heads"] or found["heads"]
    gated = any(one.get("swiglu") or one.get("glu_activation") for one in dicts) or None
    return ModelFacts(**found, qkv_layout=hints.qkv_layout, gated=gated if hints.gated is None else hints.gated)
