"""Bringing a torchtitan checkpoint to what a family describes: its buffers, its tied head and its fused moments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.models.config import overridden, saved_config
from ckptlab.models.family import Settings, family_of
from ckptlab.models.recognition import trainer_fit, weight_of
from ckptlab.models.torchtitan import FUSED_STATE, NAMINGS, ROUTING_BIAS
from ckptlab.transforms.equality import are_equal
from ckptlab.view.expressions import Expression, zeros
from ckptlab.view.fused import unfused
from ckptlab.view.view import View

EMBEDDING, HEADS = "tok_embeddings.weight", ("lm_head.weight", "output.weight")
COUNTERS = ("freqs_cis", ".tokens_per_expert")  # buffers that early releases saved, and that no weight depends on


def tidied(view: View, given: Mapping[str, Any]) -> View:
    """Return torchtitan's model without what its family has no place for. Any other model stays as it is."""
    if EMBEDDING not in view.states or (fit := trainer_fit(view)) is None or fit[1] not in NAMINGS:
        return view
    config = overridden(saved_config(view.index), given)
    if steering := steering_biases(view, config):
        family = family_of(config) or fit[0]
        raise UnsupportedError(
            f"{view.path} has a routing bias that is not zero, {steering[0]!r}, and {family.name} "
            "has none in transformers, so tokens would go to other experts. Use format='safetensors'; or to drop it "
            "on purpose, as torchtitan's own export does, give exclude='*.expert_bias*'.",
            *(view.path, "format", "exclude"),
        )
    dropped = {name for name in view.states if name.endswith(COUNTERS) or FUSED_STATE.fullmatch(name)}
    dropped |= {*_routing_biases(view, config)}
    return _with_tie(view.without(dropped), config.get("tie_word_embeddings"))


def steering_biases(view: View, config: Mapping[str, Any]) -> list[str]:
    """Return the names of the routing biases that the family lacks, and that are not zero."""
    biases = {name: weight_of(view, name) for name in _routing_biases(view, config)}
    return [name for name, bias in biases.items() if not are_equal(bias, zeros(bias.shape, bias.dtype), view)]


def _routing_biases(view: View, config: Mapping[str, Any]) -> list[str]:
    """Return the names of torchtitan's routing biases, if the family in `config`, or else the nearest, has none."""
    names = [name for name in view.states if ROUTING_BIAS.fullmatch(name)]
    if not names or (fit := trainer_fit(view)) is None:
        return []
    return [] if "router_bias" in (family_of(config) or fit[0]).roles else names


def _with_tie(view: View, is_tied: bool | None) -> View:
    """Make one of the two copies of a tied weight, if the config or the optimizer says that they are one."""
    head = next((name for name in HEADS if name in view.states), None)
    if head is None or (copy := weight_of(view, head)) == (embedding := weight_of(view, EMBEDDING)):
        return view
    if is_tied is None:
        saved = view.index.table.by_name
        is_tied = _is_trained(saved.get(EMBEDDING, ())) and not _is_trained(saved.get(head, ()))
    if not (is_tied and are_equal(copy, embedding, view)):
        return view
    return replace(
        view,
        states={**view.states, head: view.states[EMBEDDING]},
        expression=lambda name, state: view.expression(EMBEDDING if name == head else name, state),
    )


def _is_trained(states: Collection[str]) -> bool:
    return not {*states} <= {WEIGHT, MASTER}


def with_unfused_states(view: View, source: View, settings: Settings) -> View:
    """Give Q, K and V of a tidied view their rows of the optimizer state that `source` has for the three together."""
    rows = [settings[width] for width in ("q_width", "kv_width", "kv_width")]
    states, fused = dict(view.states), dict[tuple[str, str], tuple[str, int]]()
    for match in filter(None, map(FUSED_STATE.fullmatch, source.states)):
        for at, letter in enumerate("qkv"):
            name = f"{match[1]}.w{letter}.{match[2]}"
            shape = (sum(rows), *[settings["hidden"]] * (match[2] == "weight"))
            if name not in states or source.expression(match[0], UNNAMED).shape != shape:
                cause = f"has optimizer state that does not fit its attention, {match[0]!r}"
                raise UnsupportedError(f"{view.path} {cause}. Convert the weights alone.", view.path)
            states[name], fused[name, match[3]] = (*states[name], match[3]), (match[0], at)

    def expression(name: str, state: str) -> Expression:
        if (name, state) not in fused:
            return view.expression(name, state)
        key, at = fused[name, state]
        return unfused(source.expression(key, UNNAMED), rows, settings["kv_heads"], at)

    return replace(view, states=states, expression=expression) if fused else view
