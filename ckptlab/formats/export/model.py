"""The model that a merge writes: weights by name, each a view of a source's tensor. No data is read here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Block, Shard, with_axis
from ckptlab.core.table import TensorInfo
from ckptlab.formats.output import Computed, Input, NewTensor, Values
from ckptlab.storage.dtypes import TRAINING_FLOATS

Runs = tuple[tuple[int, int], ...]  # of rows: the first, and how many


class Formula(NamedTuple):
    """How a weight is computed, as `Computed` takes it."""

    function: Callable[..., Any]
    inputs: tuple[Input, ...]
    rows: int | None


@dataclass(frozen=True, eq=False)
class Weight:
    """Tied names share one of these."""

    index: CheckpointIndex
    tensor: int
    shard: Shard  # what it takes of the tensor
    formula: Callable[[Weight], Formula] | None = None  # given the weight as it is at last, after any trimming
    transposed: bool = False  # by its formula
    keeps_dtype: bool = False  # a cast leaves it alone

    @property
    def info(self) -> TensorInfo:
        return self.index.table.tensors[self.tensor]

    @property
    def shape(self) -> Shape:
        return self.shard.shape[::-1] if self.transposed else self.shard.shape

    def input(self, by: Any = "rows", dtype: str | None = None) -> Input:
        return Input(Values.of(self.index, self.tensor, self.shard, dtype), self.index, by)

    def first(self, count: int, axis: int = 0) -> Weight:
        """Of a weight that starts at its tensor's corner."""
        size = with_axis(self.shard.shape, axis, count)
        return replace(self, shard=Shard.box(self.shard.whole, (0,) * len(size), size))

    def rows(self, runs: Runs) -> Weight:
        """These rows of a whole tensor, one run after another."""
        whole, blocks, filled = self.shard.whole, [], 0
        rest = (0,) * (len(whole) - 1)
        for start, count in runs:
            blocks.append(Block((start, *rest), with_axis(whole, 0, count), (filled, *rest)))
            filled += count
        return replace(self, shard=Shard(whole, with_axis(whole, 0, filled), tuple(blocks)))

    def laid_out(self, job: CheckpointIndex, dtype: str | None) -> NewTensor:
        """Only floats are cast."""
        dtype = dtype if dtype and self.info.dtype in TRAINING_FLOATS and not self.keeps_dtype else self.info.dtype
        if self.formula is None and self.index is job:
            return NewTensor.of(Values.of(job, self.tensor, self.shard, dtype))
        function, inputs, rows = self.formula(self) if self.formula else Formula(unchanged, (self.input(),), None)
        return NewTensor(dtype, self.shape, Computed(self.info.name, function, inputs, dtype, self.shard.numel, rows))


def unchanged(values: Any) -> Any:
    return values


@dataclass(frozen=True)
class Model:
    index: CheckpointIndex  # the source of most of its weights
    weights: Mapping[str, Weight]
    config: Mapping[str, Any] = field(default_factory=dict)  # what its config.json must say, whatever the source's does
    assumptions: Sequence[str] = ()

    @classmethod
    def of(cls, index: CheckpointIndex, tensors: Mapping[str, int]) -> Model:
        whole = cache(lambda tensor: Weight(index, tensor, Shard.entire(index.table.tensors[tensor].shape)))
        return cls(index, {name: whole(tensor) for name, tensor in tensors.items()})

    def tensors(self, dtype: str | None) -> dict[str, NewTensor]:
        laid_out = cache(lambda weight: weight.laid_out(self.index, dtype))
        return {name: laid_out(weight) for name, weight in self.weights.items()}
