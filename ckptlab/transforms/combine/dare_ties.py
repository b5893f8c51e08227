"""The method `dare_ties`: DARE's survivors are added as TIES adds, by their elected sign."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptlab.transforms.combine.dare_linear import DareLinear
from ckptlab.transforms.combine.ties import ElectedSum


class DareTies(DareLinear):
    name = "dare_ties"

    def total(self) -> Callable[..., Any]:
        return ElectedSum(tuple(self.weights), self.settings["normalize"])
