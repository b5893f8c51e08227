"""What the readers keep for the writers: all that Megatron saves beside the tensors, as it was unpickled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.formats.megatron.recipes import Recipe
from ckptlab.sharding.plan import FrameworkState, ShardingPlan

Loader = Callable[[], Any]  # torch_dist keeps each object in a zip of its own, which only a writer opens


class Slot(NamedTuple):
    """Where torch_dist keeps one of the model's tensors or objects."""

    key: str
    at: Shape  # on the key's leading axes
    counts: Shape  # the lengths of those axes


@dataclass(frozen=True)
class MegatronState(FrameworkState):
    top: Mapping[str, Any]  # the top-level dict
    optimizers: Sequence[Mapping[Any, Any]]  # the dict of each, from all ranks
    extra_states: Mapping[str, Loader]  # by the model's names
    generators: Mapping[tuple[int, int, int], Loader]  # their states, by stage, tensor rank and data rank
    generators_by_data_rank: bool  # as this job's torch_dist keys would have them
    slots: Mapping[str, Slot] = field(default_factory=dict)  # by name, if the source is torch_dist
    other_keys: Sequence[str] = ()  # of torch_dist, for what is none of the above
    recipe: Recipe = field(default_factory=lambda: Recipe({}))
    is_imported: bool = False  # all this was made for another framework's model

    def adapt(self, index: CheckpointIndex, plan: ShardingPlan) -> ShardingPlan:
        if plan.zero_stage not in (0, 1):
            return plan
        return replace(
            plan,
            saves_gathered=True,
            saves_shared_weight_twice=True,
            expert_ranks_repeat="weights" if plan.zero_stage else "all",
        )
