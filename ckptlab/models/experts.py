"""Telling a mixture's experts by their names."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptlab.core.regions import Shape

# The number is a module's, or ends the name of a grouped projection's weight.
EXPERT_NAME = re.compile(r"(.*\.(?:deepspeed_|local_)?experts\.(?:linear_fc[12]\.(?:weight|bias))?)([0-9]{1,9})(\..*|)")


class Expert(NamedTuple):
    number: int
    count: int  # type: ignore[assignment]  # of its layer

    def rank(self, ep: int) -> int:
        """Return the expert rank that holds it. Each rank holds a run of consecutive experts."""
        return self.number * min(ep, self.count) // self.count


@functools.lru_cache(4096)  # the advisor asks for each layout
def expert_number(name: str) -> int | None:
    match = EXPERT_NAME.fullmatch(name)
    return int(match[2]) if match else None


@functools.lru_cache(4096)
def with_expert_number(name: str, number: int) -> str:
    return EXPERT_NAME.sub(lambda match: f"{match[1]}{number}{match[3]}", name)


def experts_of(names: Iterable[str]) -> dict[str, Expert]:
    """Return the expert that each name belongs to, for those that belong to one."""
    matches = [match for name in names if "experts." in name and (match := EXPERT_NAME.fullmatch(name))]
    counts: dict[str, int] = {}
    for match in matches:
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return {match[0]: Expert(int(match[2]), counts[match[1]]) for match in matches}


def is_of_a_mixture(name: str) -> bool:
    """Return whether a tensor is one expert's, several experts' in a stack, or a shared expert's."""
    return "expert" in name


def is_stack_of_experts(name: str, shape: Shape) -> bool:
    """Return whether a tensor holds a matrix for every expert of its layer, as transformers 5 keeps them."""
    return len(shape) > 2 and "experts" in name


def has_experts(names: Iterable[str]) -> bool:
    return any("experts." in name for name in names)
