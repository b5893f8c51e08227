"""The method `task_arithmetic`: the base plus the weighted deltas, which are the fine-tunes minus the base.

TIES and DARE are the same, but that they first drop some elements of each delta, and may add the rest another way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.core.regions import dense_strides
from ckptlab.transforms.average import WeightedSum
from ckptlab.transforms.combine.method import Method, Terms
from ckptlab.view.expressions import Expression
from ckptlab.view.positioned import Box, positioned_map

Sparsifier = Callable[[Box, Any], None]  # drops elements of a delta, in place


class TaskArithmetic(Method):
    name = "task_arithmetic"
    defaults: Mapping[str, Any] = {"weights": None, "normalize": False, "scale": 1.0}
    has_base = True

    def __init__(self, models: int, given: Mapping[str, Any]) -> None:
        super().__init__(models, given)
        self._total = self.total()

    def total(self) -> Callable[..., Any]:
        """Return the function that makes one delta of the models'."""
        return WeightedSum(tuple(self.shares()))

    def sparsifiers(self, name: str, measured: Any) -> Sequence[Sparsifier]:
        """Return one for each model, or none."""
        return ()

    def combined(self, name: str, terms: Terms, dtype: str, measured: Any) -> Expression:
        function = AddDeltas(
            tuple(self.sparsifiers(name, measured)), self._total, self.settings["scale"], terms[0].dtype
        )
        return positioned_map(function, terms, dtype)


@dataclass(frozen=True)
class AddDeltas:
    """Adds the deltas to the base. No multiply and add are fused, so that every device gives the same bits."""

    sparsifiers: tuple[Sparsifier, ...]
    total: Callable[..., Any]
    scale: float
    dtype: str  # an input that is itself computed may come wider than the passes saw it

    def __call__(self, box: Box, *tensors: Any) -> Any:
        import torch

        *tuned, base = (one.to(getattr(torch, self.dtype)) for one in tensors)
        deltas = deltas_of(*tuned, base)
        for sparsify, delta in zip(self.sparsifiers, deltas, strict=False):
            sparsify(box, delta)
        total = self.total(*deltas)
        return (total if self.scale == 1 else total.mul_(self.scale)).add_(base)


def deltas_of(*tensors: Any) -> list[Any]:
    """Subtract the last tensor from the others, in place. An infinity that they share, as in a mask, is no change."""
    *tuned, base = tensors
    if base.sum().isfinite():
        return [one.sub_(base) for one in tuned]
    return [(one - base).masked_fill_(one == base, 0) for one in tuned]


def positions_in(box: Box, device: Any) -> Any:
    """Return the position of each element of a box, as a new int64 tensor."""
    import torch

    positions = torch.full((), box.first, dtype=torch.int64, device=device)
    for length, stride in zip(box.size, dense_strides(box.whole), strict=True):
        positions = positions[..., None] + torch.arange(length, device=device) * stride
    return positions
