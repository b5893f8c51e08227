"""Where torch_dist keeps each of the model's tensors and extra states: the reverse of `names.unstacked_name`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.framework_state import Slot
from ckptlab.formats.megatron.target import MegatronTarget
from ckptlab.models.conventions import fused_norm_name
from ckptlab.models.experts import expert_number

OWN_EXPERT = re.compile(r"\.experts\.local_experts\.[0-9]+\.")
GROUPED = ".experts.linear_fc"


def slots_of(target: MegatronTarget) -> dict[str, list[Slot]]:
    """Return the slots of each name. Only the one extra state of a group of experts has several."""
    held = [*target.states, *(name for name in target.source.extra_states if name != names.OUTPUT_STATE)]
    if saved := target.source.slots:
        return {name: [saved[name]] for name in held}
    layers = {} if _layers_differ(target.args) else names.layer_counts(target.states)
    layers.pop(names.PREDICTION_STACK, None)
    experts = max((expert_number(name) or 0 for name in target.states), default=0) + 1
    fused = target.args.get("transformer_impl") == "local" and any(".linear_qkv." in name for name in target.states)
    return {name: list(_slots(fused_norm_name(name) if fused else name, layers, experts)) for name in held}


def _layers_differ(args: Mapping[str, Any]) -> bool:
    """Say whether the layers are of several kinds, so that torch_dist does not stack them."""
    patterned = any(args.get(key) not in (None, 1) for key in ("moe_layer_freq", "linear_attention_freq"))
    return patterned or bool(args.get("heterogeneous_layers_config_path") or args.get("hetereogenous_dist_checkpoint"))


def _slots(name: str, layers: Mapping[str, int], experts: int) -> Iterator[Slot]:
    slot, layer, expert = Slot(name, (), ()), names.layer_of(name), expert_number(name)
    if layer and layer[0] in layers:
        slot = Slot(name.replace(f"{layer[0]}{layer[1]}.", layer[0], 1), (layer[1],), (layers[layer[0]],))
    if GROUPED in name:
        key = slot.key.rstrip("0123456789").replace(".experts.", names.STACKED_EXPERTS)
    elif expert is not None:
        key = OWN_EXPERT.sub(names.STACKED_EXPERTS, slot.key)
    else:
        yield slot
        return
    for number in range(experts) if expert is None else [expert]:
        yield Slot(key, (*slot.at, number), (*slot.counts, experts))
