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
        return top_k.find_cuts(tensors, counts, passes)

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
        terms = [delta.mul_(weight) for delta, weight in zip(deltas, self.weights, strict=True)]
        sign = terms[0].clone()
        for term in terms[1:]:
            sign += term
        sign.ge_(0).mul_(2).sub_(1)
        total, divisor = sign.new_zeros((2, *sign.shape))
        for term, weight in zip(terms, self.weights, strict=True):
            agrees = (term * sign).gt_(0)
            total += term.mul_(agrees)
            divisor += agrees.mul_(weight)
        return total.div_(divisor.add_(sign.copy_(divisor).eq_(0))) if self.normalize else total
