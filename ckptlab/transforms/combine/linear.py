"""The method `linear`: the weighted mean of the models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.errors import CkptlabError
from ckptlab.transforms.average import WeightedSum
from ckptlab.transforms.combine.method import Method, Terms
from ckptlab.view.expressions import Expression, Map


class Linear(Method):
    name = "linear"
    defaults: Mapping[str, Any] = {"weights": None, "normalize": True}

    def __init__(self, models: int, given: Mapping[str, Any]) -> None:
        super().__init__(models, given)
        self._shares = self.shares()
        if not any(self._shares):
            raise CkptlabError("Every weight is 0, so nothing is left of the models. Give others.", None, "weights")

    def combined(self, name: str, terms: Terms, dtype: str, measured: Any) -> Expression:
        return weighted_sum(terms, self._shares, dtype)


def weighted_sum(terms: Terms, weights: Sequence[float], dtype: str) -> Expression:
    """Return the sum. A term whose weight is 0 is not read, so a NaN in it does no harm."""
    inputs = tuple(term for term, weight in zip(terms, weights, strict=True) if weight)
    return Map(terms[0].shape, dtype, WeightedSum(tuple(filter(None, weights))), inputs=inputs)
