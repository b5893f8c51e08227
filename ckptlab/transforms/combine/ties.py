"""The method `ties`: each delta keeps its largest elements, and only those that agree with the elected sign count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.engine.passes import Passes
from ckptlab.transforms.combine import top_k
from ckptlab.transforms.combine.method import Terms
from ckptlab.transforms.combine.task_arithmetic import Sparsifier, TaskArithmetic


class Ties(TaskArithmetic):
    name = "ties"
    defaults: Mapping[str, Any] = {"weights": None, "density": 1.0, "normalize": True, "scale": 1.0}

    def __init__(self, models: int, given: Mapping[str, Any]) -> None:
        super().__init__(models, given)
        self.passes = top_k.PASSES if self.settings["density"] < 1 else 0

    def total(self) -> Callable[..., Any]:
        return ElectedSum(tuple(self.weights), self.settings["normalize"])

    def measure(self, tensors: Sequence[Terms], passes: Passes) -> Sequence[Any]:
        counts = [max(1, int(self.settings["density"] * terms[0].numel)) for terms in tensors]
        return top_k.find_thresholds(tensors, counts, passes)

    def sparsifiers(self, name: str, measured: Any) -> Sequence[Sparsifier]:
        return measured or ()


@dataclass(frozen=True)
class ElectedSum:
    """Adds the weighted deltas that have the sign of their sum. A sum of zero is positive, and a zero never counts.

    Masks are floats of 0 and 1: on the CPU they are several times as quick as `where`, and they let no NaN vanish.
    """

    weights: tuple[float, ...]
    normalize: bool  # divide by the sum of the weights that counted

    def __call__(self, *deltas: Any) -> Any:
        import torch

        terms = [delta.mul_(weight) for delta, weight in zip(deltas, self.weights, strict=True)]
        sign, agrees, divisor = terms[0].new_empty((3, *terms[0].shape))
        total = terms[0]
        for term in terms[1:]:
            total = torch.add(total, term, out=sign)
        torch.ge(total, 0, out=sign).mul_(2).sub_(1)
        torch.mul(terms[0], sign, out=divisor).gt_(0)
        total = terms[0].mul_(divisor).add_(0)  # the sum starts from zero, so it is never a negative zero
        divisor.mul_(self.weights[0])
        for term, weight in zip(terms[1:], self.weights[1:], strict=True):
            torch.mul(term, sign, out=agrees).gt_(0)
            # A product with a mask is exact, so it does not matter whether a device fuses it with the sum.
            total.addcmul_(term, agrees)
            divisor.add_(agrees, alpha=weight)
        return total.div_(divisor.add_(torch.eq(divisor, 0, out=sign))) if self.normalize else total
