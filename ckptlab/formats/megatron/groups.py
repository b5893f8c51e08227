"""The optimizer's parameter groups, for the whole model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ckptlab.core.index import Group
from ckptlab.core.regions import Shape
from ckptlab.formats.common.positional import group_settings
from ckptlab.formats.megatron.job import MegatronJob
from ckptlab.models.experts import expert_number
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields

OF_EXPERTS = "is_expert_parallel"
IDENTITY = ("wd_mult", "lr_mult", OF_EXPERTS, "is_decoupled_lr", "max_lr", "min_lr", "weight_decay")
OTHER_DECAY_RULES = ("apply_wd_to_qk_layernorm", "no_weight_decay_cond_type")  # of `args`


def decays(name: str, shape: Shape) -> bool:
    """Say whether Megatron's standard rule gives a parameter weight decay."""
    return len(shape) != 1 and not name.endswith(".bias")


def is_of_experts(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get(OF_EXPERTS))


def torch_state(optimizer: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The torch optimizer's own dict, which mixed precision wraps."""
    return fields(optimizer.get("optimizer")) or optimizer


def saved_groups(optimizer: Mapping[Any, Any]) -> Sequence[Any]:
    return torch_state(optimizer).get("param_groups") or ()


def identity(settings: Mapping[str, Any]) -> str:
    return repr([plain(settings.get(key)) for key in IDENTITY])


def settings_of(optimizer: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Return the settings of each group, with the step count, wherever this optimizer kept it."""
    state = fields(torch_state(optimizer).get("state"))
    step = plain(state.get("common_step", fields(next(iter(state.values()), None)).get("step")))
    return [({} if step is None else {"step": step}) | group_settings(one) for one in saved_groups(optimizer)]


def joined(groups: Iterable[Group], order: Collection[str]) -> list[Group]:
    """The groups of all ranks as one list. Settings tell them apart, since a rank may leave out an empty one."""
    found: dict[str, tuple[set[str], Mapping[str, Any]]] = {}
    for group in groups:
        names, settings = found.get(identity(group.settings), (set(), group.settings))
        # A fused optimizer counts no steps in a group that is empty on its rank.
        found[identity(group.settings)] = names.union(group.names), settings if "step" in settings else group.settings
    return [Group(tuple(name for name in order if name in names), settings) for names, settings in found.values()]


def by_rule(job: MegatronJob, settings: Sequence[Mapping[str, Any]], trained: Collection[str]) -> list[Group]:
    """Return groups that were saved without members, with names if Megatron's standard rule tells them apart."""
    groups = joined((Group((), one) for one in settings), ())
    kinds = [(group.settings.get("wd_mult") != 0, is_of_experts(group.settings)) for group in groups]
    apart = any(expert for _, expert in kinds)
    kind_of = {
        name: (decays(name, shape), apart and expert_number(name) is not None)
        for name, shape in job.shapes.items()
        if name in trained
    }
    if len(set(kinds)) < len(kinds) or set(kind_of.values()) != set(kinds) or any(map(job.args.get, OTHER_DECAY_RULES)):
        return groups
    return [
        Group(tuple(name for name in kind_of if kind_of[name] == kind), group.settings)
        for group, kind in zip(groups, kinds, strict=True)
    ]
