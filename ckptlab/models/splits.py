"""How tensor parallelism cuts each of a model's tensors, and which of them are fused or hold the vocabulary."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.core.index import ModelFacts
from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.models.conventions import NO_CONVENTION, PADDLE, Convention, Rule, guessed_convention
from ckptlab.models.family import HUGGING_FACE, Family, best_fit, trainers


def convention_of(names: Collection[str], facts: ModelFacts | None = None) -> Convention:
    """Return the rules of the family that these names fit, and then guesses for whatever it does not describe."""
    if facts and facts.convention == PADDLE.name:
        return PADDLE
    guess = guessed_convention(names)
    if (fit := best_fit(names, (HUGGING_FACE, *trainers()))) is None:
        return guess
    family, naming = fit
    queries = next(module for module in family.namings[naming] if {"q", "kv_up"} & {*module.roles})
    # Megatron's local layer spec, which has this norm apart, cuts two projections that all others repeat.
    is_local = "kv_up" in family.roles and any(".self_attention.kv_layernorm." in name for name in names)
    local = [Rule("linear_(q|kv)_down_proj", "column")] * is_local
    return replace(
        guess,
        name=family.name if guess is NO_CONVENTION else guess.name,
        rules=(*local, *_rules(family, naming), *guess.rules),
        qkv_layout="per_head" if queries.join == "per_head" else "blocks",
        output_axis=int(queries.transposed),
    )


def _rules(family: Family, naming: str) -> Iterator[Rule]:
    """Yield a rule for each module that is a matrix or a vector."""
    modules = family.namings[naming]
    partner = next(
        (one.template.rpartition(".")[2] for one in modules if {"mlp_out", "expert_down"} & {*one.roles}), None
    )
    for module in (one for one in modules if not one.stacks_experts and one.join != "stacked"):
        role = family.roles[module.roles[0]]
        styles: Any = {None: "replicated", role.axes.split()[0]: "column"}
        style: Any = "vocabulary" if role.tp == "vocab" else styles.get(role.tp, "row")
        is_blocks = module.is_fused and module.join != "alternating"
        fused: Any = ("qkv" if "q" in module.roles else "maybe_gated") if is_blocks else None
        stem = re.sub(r"\.?(weight|bias|\{kind\})$", "", module.template)  # as `Convention.rule` cuts a name
        yield Rule(re.sub(r"\\{\w+\\}", "[0-9]+", re.escape(stem)), style, fused, partner)


def conventional_cut(
    name: str, shapes: Mapping[str, Shape], convention: Convention, model: ModelFacts
) -> ShardSpec | None:
    """Return how the convention cuts `name`, if it has a rule. `shapes` are all whole, or all of one rank."""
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
    stem = re.sub(r"[^.]+\.(weight|bias)$", "", name)
    partner, axis = shapes.get(f"{stem}{rule.partner}.weight", ()), convention.output_axis
    outputs = shapes[name][axis if len(shapes[name]) == 2 else 0]
    doubled = len(partner) == 2 and outputs == 2 * partner[1 - axis]
    return (1, 1) if (doubled if model.gated is None else model.gated) else (1,)


def is_vocabulary(name: str, convention: Convention = NO_CONVENTION) -> bool:
    rule = convention.rule(name)
    return rule is not None and rule.style == "vocabulary"


def vocabulary_axis(name: str, shape: Shape, convention: Convention) -> int | None:
    """Return the axis that has a place for each token, if there is one."""
    if shape and is_vocabulary(name, convention):
        return 0
    # A convention may hold the head as it does any linear layer.
    return min(convention.output_axis, len(shape) - 1) if shape and is_vocabulary(name) else None
