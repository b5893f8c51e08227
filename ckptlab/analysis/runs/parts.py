"""What is measured of a step: each tensor, or each expert's part of one, whole or as a sample."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptlab.core.table import ADAM_MOMENTS, MASTER, UNNAMED, WEIGHT
from ckptlab.models.conventions import idle_value
from ckptlab.models.experts import expert_number, is_stack_of_experts
from ckptlab.models.quantised import model_layers
from ckptlab.storage.dtypes import DTYPES
from ckptlab.view.expressions import Expression, concat, flat
from ckptlab.view.view import View

NO_EXPERT = -1
LEAST_SAMPLED = 1024  # elements; a smaller tensor is read whole
LEAST_STRETCH, MOST_STRETCHES = 2**17, 8  # each stretch of a sample costs a seek or a request
MASK_NAME = re.compile(r"(mask|masked_bias)$")
ROUTER_NAME = re.compile(r"(.*)\.(?:router|router\.layer|gate)\.weight")
# One tensor that has the experts end to end without being a stack: Megatron's GroupedMLP, DBRX, and gpt-oss's biases.
FUSED_NAME = re.compile(r"(.*)\.experts\.(?:weight[12]|mlp\.[wv][12]|\w+_bias)")


class Part(NamedTuple):
    """A tensor, or one expert's share of it. Equal parts of two steps can be compared."""

    name: str
    layer: str
    expert: int
    numel: int
    is_matrix: bool

    def __str__(self) -> str:
        is_named = self.expert == NO_EXPERT or expert_number(self.name) is not None
        return repr(self.name) if is_named else f"expert {self.expert} of {self.name!r}"


def parts_of(view: View, share: float) -> Iterator[tuple[Part, dict[str, Expression]]]:
    """Yield each part in model order, with what to read of each state. The most precise weights are `WEIGHT`."""
    index, layers = view.index, model_layers(view.index)
    order = {label: position for position, label in enumerate(layers.labels)}
    routers = {match[1]: name for name in view.states if (match := ROUTER_NAME.fullmatch(name))}
    for name in sorted(view.states, key=lambda name: order[layers.of[name]]):
        # A mask or an idle observer may rightly hold infinities, and no buffer is trained.
        is_buffer = name in index.training.buffers or MASK_NAME.search(name) or idle_value(name) is not None
        if is_buffer or name in index.table.ties:
            continue
        if not (states := {state: one for state, one in _states(view, name).items() if _is_measured(one)}):
            continue
        main, own = states.get(WEIGHT) or next(iter(states.values())), expert_number(name)
        count = _experts_in(view, name, main, routers) if own is None else 1
        for at in range(count):
            expert = at if count > 1 else NO_EXPERT if own is None else own
            part = Part(name, layers.of[name], expert, main.numel // count, len(main.shape) > 1)
            yield part, {state: _sample(one, at, count, share) for state, one in states.items()}


def _states(view: View, name: str) -> dict[str, Expression]:
    """Return a name's states. Adam's moments whose parameter is not known lie under two names, and are paired here."""
    states = {state: view.tensor(name, state) for state in view.states[name]}
    if MASTER in states:
        states[WEIGHT] = states.pop(MASTER)
    stem, _, last = name.rpartition(".")
    pair = {state: f"{stem}.{state}" for state in ADAM_MOMENTS}
    if last in ADAM_MOMENTS and all(UNNAMED in view.states.get(one, ()) for one in pair.values()):
        return {state: view.tensor(one, UNNAMED) for state, one in pair.items() if last == ADAM_MOMENTS[0]}
    return states


def _is_measured(tensor: Expression) -> bool:
    return bool(DTYPES[tensor.dtype].mantissa and tensor.numel)


def _experts_in(view: View, name: str, tensor: Expression, routers: dict[str, str]) -> int:
    """Return how many experts lie end to end in a tensor; 1 if it is no such tensor."""
    if is_stack_of_experts(name, tensor.shape):
        return tensor.shape[0]
    if (fused := FUSED_NAME.fullmatch(name)) and (router := routers.get(fused[1])):
        rows = view.tensor(router, next(iter(view.states[router]))).shape[:1]
        if rows and rows[0] and tensor.numel % rows[0] == 0:
            return rows[0]
    return 1


def _sample(tensor: Expression, at: int, count: int, share: float) -> Expression:
    """Return evenly spread stretches of one of `count` equal ranges. Their places depend on the size alone."""
    start, stop = tensor.numel * at // count, tensor.numel * (at + 1) // count
    wanted = max(math.ceil((stop - start) * share), LEAST_SAMPLED)
    if wanted >= stop - start:
        return tensor if count == 1 else flat(tensor, start, stop)
    stretches = max(1, min(wanted // LEAST_STRETCH, MOST_STRETCHES))
    length, period = wanted // stretches, (stop - start) // stretches
    starts = (start + period * number + (period - length) // 2 for number in range(stretches))
    return concat([flat(tensor, first, first + length) for first in starts])
