"""Naming optimizer state that is keyed by position. Equal shapes make a wrong guess silent, so evidence leads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptlab.basics.units import some
from ckptlab.core.index import Group
from ckptlab.core.regions import Shape
from ckptlab.core.table import MASTER
from ckptlab.errors import HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, unwrapper
from ckptlab.models.family import in_parameter_order
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize
from ckptlab.storage.probes import nearly_equal, probe, rounded
from ckptlab.storage.tensors import StoredTensor

DEEP_PROBE_ELEMENTS = 2**16  # for weights that begin alike
Order = list[list[str]]


@dataclass(frozen=True)
class ParameterState:
    """What an optimizer keeps at one position."""

    key: str
    states: Mapping[str, Any]

    @property
    def shape(self) -> Shape | None:
        """The parameter's, if the states tell. A parameter that never had a gradient has none."""
        tensors = {key: value for key, value in self.states.items() if isinstance(value, StoredTensor)}
        if telling := tensors.get(MASTER) or tensors.get("exp_avg"):
            return telling.shape
        shapes = {tensor.shape for tensor in tensors.values() if tensor.shape}
        return shapes.pop() if len(shapes) == 1 else None

    def fits(self, weight: StoredTensor) -> bool:
        return self.shape in (None, weight.shape)


@dataclass(frozen=True)
class OptimizerState:
    """A torch optimizer's state dict, by group."""

    slots: list[list[ParameterState]]
    settings: list[Mapping[str, Any]]
    recorded: Order | None = None
    flat: bool = False  # a group's one slot joins all of its parameters

    @classmethod
    def parse(
        cls, state_dict: Any, masters: Sequence[Sequence[StoredTensor]] = (), flat: bool = False
    ) -> OptimizerState:
        """Read a torch optimizer's state dict. `masters` has the fp32 copies of each group, if they are kept apart."""
        state, groups = fields(state_dict["state"]), state_dict["param_groups"]
        slots = [[ParameterState(str(key), fields(state.get(key))) for key in group["params"]] for group in groups]
        for group, tensors in zip(slots, masters, strict=False):
            if len(group) == len(tensors):
                group[:] = [
                    ParameterState(slot.key, {MASTER: m, **slot.states}) for slot, m in zip(group, tensors, strict=True)
                ]
        names = [list(group.get("param_names") or group["params"]) for group in groups]
        named = all(isinstance(name, str) for group in names for name in group)
        return cls(slots, [group_settings(group) for group in groups], names if named else None, flat)

    def groups(self, order: Order | None) -> list[Group]:
        groups = []
        for number, (slots, settings) in enumerate(zip(self.slots, self.settings, strict=True)):
            size = None if order else sum(int(np.prod(slot.shape)) for slot in slots if slot.shape is not None)
            scalars = next((scalars_of(slot.states) for slot in slots if slot.shape), {})
            groups.append(Group(tuple(order[number]) if order else (), settings, size, scalars))
        return groups


def scalars_of(states: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers in a parameter's state, such as `step`. The parameter must not be a scalar itself."""
    return {
        key: value
        for key, value in states.items()
        if isinstance(value, int | float) or (isinstance(value, StoredTensor) and not value.shape)
    }


def is_optimizer(value: Any) -> bool:
    groups = fields(value).get("param_groups")
    return "state" in fields(value) and isinstance(groups, list) and all("params" in fields(g) for g in groups)


def group_settings(group: Any) -> dict[str, Any]:
    return plain({key: value for key, value in fields(group).items() if key not in ("params", "param_names")})


def find_order(
    builder: IndexBuilder,
    optimizer: OptimizerState,
    weights: Tensors,
    *,
    ordered: bool = True,
    model_type: object = None,
    stale: Collection[str] = (),
    later: Collection[str] = (),
) -> Order | None:
    """The names in each group, or None if nothing shows them.

    `weights` are this rank's parameters, with buffers too if the files don't mark them, and without aliases.
    `ordered` says that they are in the model's order; if not, the family of `model_type` may know it. This rank's
    masters of `stale` names need not round to them. The groups of the `later` names follow all others.
    """
    floats = {name: weight for name, weight in weights.items() if weight.dtype in TRAINING_FLOATS}
    if optimizer.recorded is not None:
        rename = unwrapper([name for group in optimizer.recorded for name in group], builder)
        order = [[builder.table.owner(rename(name)) for name in group] for group in optimizer.recorded]
        if _fits(optimizer, order, floats):
            return order
    hinted = _hinted(builder, floats)
    has_masters = all(MASTER in slot.states for slots in optimizer.slots for slot in slots)
    if has_masters and (proved := _by_values(builder, optimizer, floats, hinted, stale)) is not None:
        return proved
    if hinted is None:
        if has_masters and any(optimizer.slots):
            note_unnamed(builder, [weight.dtype for weight in floats.values()])
        names = list(floats) if ordered else in_parameter_order(floats, model_type)
        if has_masters or names is None:
            return None
        usual = "the state dict's order" if ordered else f"the order of {model_type}'s parameters"
        return _by_convention(builder, optimizer, {name: floats[name] for name in names}, later, usual)
    if not _fits(optimizer, hinted, floats):
        cause = f"{builder}: the hint 'optimizer_groups' does not fit the saved optimizer, whose groups have"
        advice = f"{[*map(len, optimizer.slots)]} entries. List each group's names in the optimizer's order."
        raise HintError(f"{cause} {advice}", builder, "optimizer_groups")
    return hinted


def named_states(optimizer: OptimizerState, order: Order, weights: Tensors) -> Iterator[tuple[str, str, Any]]:
    """(name, state, value) for all that the optimizer keeps, its step counts aside."""
    for slots, names in zip(optimizer.slots, order, strict=True):
        for name, slot in zip(names, _unflattened(slots[0], names, weights) if optimizer.flat else slots, strict=True):
            yield from ((name, str(state), value) for state, value in slot.states.items() if state != "step")


def place_optimizer(
    builder: IndexBuilder, key: str, state_dict: Any, weights: Tensors, *, ordered: bool, model_type: object = None
) -> list[Group]:
    """Place the optimizer of a model that is not cut, under its parameters' names if they can be found."""
    optimizer = OptimizerState.parse(state_dict)
    order = find_order(builder, optimizer, weights, ordered=ordered, model_type=model_type)
    if order is None:
        builder.place_unnamed(f"{key}.state", state_dict["state"])
        return optimizer.groups(None)
    for name, state, value in named_states(optimizer, order, weights):
        if isinstance(value, StoredTensor) and value.shape == weights[name].shape:
            builder.place(name, state, value)
        else:
            builder.place_unnamed(f"{key}.state.{name}.{state}", value)
    return optimizer.groups(order)


def _unflattened(slot: ParameterState, names: Sequence[str], weights: Tensors) -> Iterator[ParameterState]:
    buffers = {key: v for key, v in slot.states.items() if isinstance(v, StoredTensor) and v.shape == slot.shape}
    start = 0
    for name in names:
        yield replace(slot, states={key: buffer.part(start, weights[name].shape) for key, buffer in buffers.items()})
        start += weights[name].numel


def note_unnamed(builder: IndexBuilder, dtypes: Iterable[str]) -> None:
    """Say that the masters are not used. That picks a merge's values too, unless the weights' `dtypes` are all fp32."""
    builder.assume(
        "The optimizer's state is listed as unnamed: its masters do not round to the weights, or lie in an order "
        "that is not known. The weights are read from the model's own copy, which is less precise than any master.",
        optimizer_only=all(itemsize(dtype) >= 4 for dtype in dtypes),
    )


def _fits(optimizer: OptimizerState, order: Order, weights: Tensors) -> bool:
    names = [name for group in order for name in group]
    if len(order) != len(optimizer.slots) or len(set(names)) < len(names) or not weights.keys() >= set(names):
        return False
    groups = zip(optimizer.slots, ([weights[name] for name in group] for group in order), strict=True)
    if optimizer.flat:
        return all(slots[0].shape == (sum(weight.numel for weight in group),) for slots, group in groups)
    return all(len(slots) == len(group) and all(map(ParameterState.fits, slots, group)) for slots, group in groups)


def _hinted(builder: IndexBuilder, weights: Tensors) -> Order | None:
    """Return the hint's groups with the names that this rank holds, as a pipeline stage has only some."""
    groups = builder.hints.optimizer_groups
    owners = [[builder.table.owner(name) for name in group] for group in groups or ()]
    return None if groups is None else [[name for name in group if name in weights] for group in owners]


def _by_values(
    builder: IndexBuilder, optimizer: OptimizerState, weights: Tensors, hinted: Order | None, stale: Collection[str]
) -> Order | None:
    """Name each master by the weight that it rounds to. Where several weights are equal, their order decides."""
    preferred = [name for group in hinted or () for name in group]
    if optimizer.flat:  # such weights are usually views of one buffer, in the same order
        preferred += sorted(weights, key=lambda name: weights[name].offset)
    free = {name: probe(weights[name]) for name in dict.fromkeys([*preferred, *weights])}
    order: Order = []
    doubtful: list[str] = []
    for slots in optimizer.slots:
        order.append([])
        for slot in slots:
            master, start = slot.states[MASTER], 0
            while True:
                rest = master.part(start, (master.numel - start,)) if optimizer.flat else master
                matches = _matching(rest, free, weights, optimizer.flat)
                spare = [name for name in stale if name in free and (optimizer.flat or slot.fits(weights[name]))]
                if not (matches := matches or spare[:1]):
                    return None
                order[-1].append(matches[0])
                doubtful += matches[:1] * (len(matches) > 1)
                del free[matches[0]]
                start += weights[matches[0]].numel
                if start >= master.numel:
                    break
    if doubtful and order != hinted:
        builder.assume(
            f"Some weights are equal ({some(doubtful, 2)}), so their unnamed masters are taken in the model's order. "
            "The hint 'optimizer_groups' overrides it.",
            hint="optimizer_groups",
        )
    return order


def _matching(master: StoredTensor, free: Mapping[str, Any], weights: Tensors, flat: bool) -> list[str]:
    def rounds(ours: Any, theirs: Any, name: str) -> bool:
        return np.array_equal(rounded(ours[: len(theirs)], weights[name].dtype), theirs, equal_nan=True)

    fitting = [n for n in free if (0 < weights[n].numel <= master.numel if flat else weights[n].shape == master.shape)]
    first = probe(master)
    matches = [name for name in fitting if rounds(first, free[name], name)]
    if not matches:
        near = [n for n in fitting if nearly_equal(rounded(first[: len(free[n])], weights[n].dtype), free[n])]
        return near if len(near) == 1 else []
    if len(matches) == 1:
        return matches
    deep = probe(master, DEEP_PROBE_ELEMENTS)
    return [name for name in matches if rounds(deep, probe(weights[name], DEEP_PROBE_ELEMENTS), name)]


def _by_convention(
    builder: IndexBuilder, optimizer: OptimizerState, weights: Tensors, later: Collection[str], usual: str
) -> Order | None:
    """Fit the positions to `weights`, whose order `usual` describes."""
    names = list(weights)
    if sum(map(bool, optimizer.slots)) > 1:
        names.sort(key=lambda name: (name in later, len(weights[name].shape) < 2))
        usual = f"the matrices in {usual}, then the vectors"
    slots = [slot for group in optimizer.slots for slot in group]
    # Buffers and frozen weights take no position. The fit is the only one if it is the same from either end.
    forward, backward = _embed(slots, names, weights), _embed(slots[::-1], names[::-1], weights)
    if len(forward) < len(slots) or forward != backward[::-1]:
        return None
    if any(slot.states for slot in slots):
        builder.assume(
            f"The optimizer's state has no names. It is taken to follow {usual}, which its shapes fit. "
            "The hint 'optimizer_groups' overrides it.",
            hint="optimizer_groups",
            optimizer_only=True,
        )
    taken = iter(forward)
    return [[next(taken) for _ in group] for group in optimizer.slots]


def _embed(slots: Sequence[ParameterState], names: Sequence[str], weights: Tensors) -> list[str]:
    rest = iter(names)
    found = (next((name for name in rest if slot.fits(weights[name])), None) for slot in slots)
    return [name for name in found if name is not None]
