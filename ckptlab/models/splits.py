"""What is known of a model beyond its shapes, and the cuts that its family's conventions then give."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.models.conventions import Convention, guessed_convention


@dataclass(frozen=True)
class ModelFacts:
    """From the saved settings and the hints. None where neither says."""

    hidden: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocab_size: int | None = None  # without padding
    vocab_multiple: int | None = None  # the vocabulary is padded to a multiple of this times tp
    qkv_layout: str | None = None
    gated: bool | None = None
    convention: Convention | None = None  # where the names alone would suggest the wrong one

    def family_for(self, names: Collection[str]) -> Convention:
        return self.convention or guessed_convention(names)


def conventional_cut(
    name: str, shapes: Mapping[str, Shape], convention: Convention, model: ModelFacts
) -> ShardSpec | None:
    """How `convention` cuts `name`, if it has a rule for it. `shapes` are all whole, or all of one rank."""
    rule, is_matrix = convention.rule(name), len(shapes[name]) == 2
    if rule is None or len(shapes[name]) > 2:
        return None
    if rule.style == "replicated" or not shapes[name] or (rule.style == "row" and not is_matrix):
        return REPLICATED
    axis = {"vocabulary": 0, "column": convention.output_axis, "row": 1 - convention.output_axis}[rule.style]
    return ShardSpec(axis if is_matrix else 0, conventional_blocks(name, shapes, convention, model))


def conventional_blocks(
    name: str, shapes: Mapping[str, Shape], convention: Convention, model: ModelFacts
) -> tuple[int, ...]:
    rule = convention.rule(name)
    if rule is None or rule.fused is None:
        return (1,)
    if rule.fused == "qkv":
        heads = model.heads or 1
        kv_heads = (model.kv_heads or heads) if model.heads else heads
        return (heads, kv_heads, kv_heads) if (model.qkv_layout or convention.qkv_layout) == "blocks" else (1,)
    if rule.fused == "pair":
        return (1, 1)
    stem = re.sub(rf"({rule.module})\.(weight|bias)$", "", name)
    partner, axis = shapes.get(f"{stem}{rule.partner}.weight", ()), convention.output_axis
    outputs = shapes[name][axis if len(shapes[name]) == 2 else 0]
    doubled = len(partner) == 2 and outputs == 2 * partner[1 - axis]
    return (1, 1) if (doubled if model.gated is None else model.gated) else (1,)


def is_vocabulary(name: str, convention: Convention) -> bool:
    rule = convention.rule(name)
    return rule is not None and rule.style == "vocabulary"
