"""The target's optimizers: their groups, and the dicts that they load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.core.table import MASTER
from ckptlab.formats.common.positional import group_settings
from ckptlab.formats.megatron import groups, names
from ckptlab.formats.megatron.target import MegatronTarget
from ckptlab.formats.output import NewTensor
from ckptlab.storage.containers.unpickling import fields


class NewGroup(NamedTuple):
    settings: Mapping[str, Any]  # as they were unpickled, without members and step
    names: frozenset[str]  # empty if nothing names them


def chain(target: MegatronTarget) -> list[list[NewGroup]]:
    """The groups of each optimizer. Experts have one of their own if they are spread over ranks."""
    source = _source_groups(target)
    if not any(group.names for group in source):
        halves = [[group for group in source if groups.is_of_experts(group.settings) == kind] for kind in (False, True)]
        return [half for half in halves if half]
    found: dict[bool, dict[str, NewGroup]] = {False: {}, True: {}}
    for group in source:
        for expert, by_identity in found.items():
            members = frozenset(name for name in group.names if (name in target.plan.experts) == expert)
            if members:
                settings = {**group.settings, groups.OF_EXPERTS: expert}
                known = by_identity.get(groups.identity(settings), NewGroup(settings, members))
                by_identity[groups.identity(settings)] = known._replace(names=known.names | members)
    return [list(by_identity.values()) for by_identity in found.values() if by_identity]


def _source_groups(target: MegatronTarget) -> list[NewGroup]:
    saved = [fields(group) for one in target.source.optimizers for group in groups.saved_groups(one)]
    raw = {groups.identity(group_settings(group)): group for group in reversed(saved)}
    known = target.index.training.groups
    members: Sequence[Sequence[str]] = [group.names for group in known]
    if not any(members) and len(hinted := hinted_groups(target)) == len(known):
        members = hinted
    return [
        NewGroup(
            {
                key: value
                for key, value in raw[groups.identity(group.settings)].items()
                if key not in ("params", "step")
            },
            frozenset(held),
        )
        for group, held in zip(known, members, strict=True)
    ]


def hinted_groups(target: MegatronTarget) -> list[list[str]]:
    index = target.index
    return [[index.table.owner(name) for name in group] for group in index.hints.optimizer_groups or ()]


def groups_are_named(target: MegatronTarget) -> bool:
    return {name for group in _source_groups(target) for name in group.names} >= target.trained.keys()


def step_of(target: MegatronTarget) -> int | float | None:
    return next((group.scalars["step"] for group in target.index.training.groups if group.scalars), None)


def parameter_step(target: MegatronTarget) -> NewTensor | None:
    """Return the step that torch's optimizers keep for each parameter. Fused ones keep it in the group instead."""
    step = step_of(target)
    return NewTensor.scalar(step) if isinstance(step, float) and not target.distributed else None


def param_group(target: MegatronTarget, group: NewGroup) -> dict[str, Any]:
    step = step_of(target)
    if target.source.is_imported:  # either kind of optimizer may load it
        return {**group.settings, "step": int(step or 0)}
    return dict(group.settings) | ({} if step is None or parameter_step(target) else {"step": step})


def wrapped(target: MegatronTarget, inner: dict[str, Any]) -> dict[str, Any]:
    """The dict of Megatron's optimizer, given that of the torch optimizer in it. Without masters they are one."""
    if not any(MASTER in states for states in target.trained.values()):
        return inner
    scalers = (one["grad_scaler"] for one in target.source.optimizers if "grad_scaler" in one)
    return {"optimizer": inner} | ({"grad_scaler": scaler} if (scaler := next(scalers, None)) else {})


def order_is_known(target: MegatronTarget) -> bool:
    """Say whether the parameters' order is known. A legacy file lists it, unless several expert ranks share them."""
    listed = not target.source.slots and (target.index.topology.ep or 1) == 1
    return listed or all(map(names.has_known_place, target.trained))
