"""A blend is a checkpoint whose values are the means of several others. It is written as any checkpoint is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.formats.output import Computed, Input, Values
from ckptlab.storage.files import File


class Term(NamedTuple):
    index: CheckpointIndex
    tensor: int
    weight: float


@dataclass(frozen=True, kw_only=True)
class Blend(CheckpointIndex):
    """Its table gives the names and shapes. A job reads the `terms` of a tensor in place of its pieces."""

    terms: Callable[[int], list[Term]]
    parts: Sequence[CheckpointIndex]

    @property
    def sources(self) -> list[File]:
        return [file for part in self.parts for file in part.sources]


@dataclass(frozen=True)
class OfMeans:
    """`function` of arguments that are each a weighted sum of the next few tensors; with none, the only sum."""

    weights: tuple[tuple[float, ...], ...]
    function: Callable[..., Any] | None = None
    dtypes: tuple[str, ...] = ()  # that `function` takes

    def __call__(self, *tensors: Any) -> Any:
        import torch

        rest = iter(tensors)
        means = [_sum(list(islice(rest, len(weights))), weights) for weights in self.weights]
        if self.function is None:
            return means[0]
        # Floats stay wide, so that they are rounded once, and where an overflow is caught.
        wide = [
            torch.promote_types(mean.dtype, getattr(torch, name)) for mean, name in zip(means, self.dtypes, strict=True)
        ]
        return self.function(*(mean.to(dtype) for mean, dtype in zip(means, wide, strict=True)))


def _sum(tensors: list[Any], weights: tuple[float, ...]) -> Any:
    """Each product is rounded before it is added, so that every device gives the same bits. It uses up `tensors`."""
    if weights == (1.0,):
        return tensors[0]
    total = tensors[0].mul_(weights[0])
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        total += tensor.mul_(weight)
    return total


def unblended(index: CheckpointIndex, segment: Values | Computed) -> Values | Computed:
    """`segment`, reading from the checkpoints that a blend is made of."""
    inputs = segment.inputs if isinstance(segment, Computed) else (Input(segment),)
    if not any(isinstance(one.index or index, Blend) for one in inputs):
        return segment
    groups = [_terms(one.index or index, one) for one in inputs]
    sources = tuple(source for group in groups for source, _ in group)
    weights = tuple(tuple(weight for _, weight in group) for group in groups)
    if isinstance(segment, Computed):
        function = OfMeans(weights, segment.function, tuple(one.values.dtype for one in inputs))
        return segment._replace(function=function, inputs=sources)
    name = index.table.tensors[segment.tensor].name
    return Computed(name, OfMeans(weights), sources, segment.dtype, segment.stop - segment.start)


def _terms(index: CheckpointIndex, source: Input) -> list[tuple[Input, float]]:
    if not isinstance(index, Blend):
        return [(source, 1.0)]
    terms = index.terms(source.values.tensor)
    stored = [term.index.table.tensors[term.tensor].dtype for term in terms]
    dtype = stored[0] if len(terms) == 1 else "float64" if "float64" in stored else "float32"
    return [
        (Input(source.values._replace(tensor=term.tensor, dtype=dtype), term.index, source.by), term.weight)
        for term in terms
    ]
