"""Averaging checkpoints of one model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.options import JobOptions
from ckptlab.transforms.counterparts import Counterparts
from ckptlab.view.expressions import Expression, Map, cast, either_library, sharded
from ckptlab.view.view import View


@either_library
@dataclass(frozen=True)
class WeightedSum:
    """Adds weighted tensors. Each product is rounded before it is added, so every device gives the same bits."""

    weights: tuple[float, ...]

    def __call__(self, *tensors: Any) -> Any:
        for tensor, weight in zip(tensors, self.weights, strict=True):
            tensor *= float(weight)  # numpy would multiply by a float64 of its own in fp64
        total = tensors[0]
        for tensor in tensors[1:]:
            total += tensor
        return total


class Average(Counterparts):
    """The mean of several views."""

    def __init__(self, views: Sequence[View], weights: Sequence[float], states: Sequence[str] = ()) -> None:
        super().__init__(views, states)
        self._weights = weights

    def view(self, options: JobOptions) -> View:
        """Return the view of the means. It reads the tensors that have none, to see that they agree."""
        mean = self.joined(self._mean)
        return mean.assuming(self.counters(mean, options))

    def common_dtype(self) -> str | None:
        """Return a dtype that loses nothing, if some tensor's differs among the checkpoints."""
        dtypes = ({term.dtype for term in terms} for terms in self._terms.values())
        mixed = {dtype for found in dtypes if len(found) > 1 for dtype in found}
        return None if not mixed else "float64" if "float64" in mixed else "float32"

    def _mean(self, name: str, state: str) -> Expression:
        ours = self.model.expression(name, state)
        terms = self._terms.get(ours) or self._matched(ours, None if state in (WEIGHT, MASTER) else state)
        terms = [sharded(term, Shard.entire(ours.shape)) for term in terms]  # with our padding
        if not self._has_mean(ours):
            return terms[-1]
        shares = [(term, weight) for term, weight in zip(terms, self._weights, strict=True) if weight]
        if len(shares) == 1:
            return shares[0][0]
        wide = "float64" if any(term.dtype == "float64" for term, _ in shares) else "float32"
        inputs = tuple(cast(term, wide) for term, _ in shares)
        return Map(ours.shape, ours.dtype, WeightedSum(tuple(weight for _, weight in shares)), inputs=inputs)
