"""The two sides of a diff, and which tensor of one goes with which of the other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckptlab.analysis.diff.in_memory import index_of_state_dict
from ckptlab.analysis.stats import require_state, warn_of_assumptions
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard
from ckptlab.core.table import TensorInfo
from ckptlab.engine.tensors import LazyTensors
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import Input, Values
from ckptlab.models.conventions import FUSED_NORMS, Convention
from ckptlab.models.splits import is_vocabulary
from ckptlab.sharding.planning import family_for


class ComparedTensor(NamedTuple):
    index: CheckpointIndex
    number: int

    @property
    def info(self) -> TensorInfo:
        return self.index.table.tensors[self.number]

    def box(self, size: Shape, offset: Shape | None = None) -> Input:
        shard = Shard.box(self.info.shape, offset or (0,) * len(size), size)
        return Input(Values.of(self.index, self.number, shard), self.index)


@dataclass(frozen=True)
class Side:
    index: CheckpointIndex
    numbers: Mapping[str, int]  # each name's tensor

    @cached_property
    def convention(self) -> Convention:
        return family_for(self.index, self.numbers)

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {_plain(name): name for name in self.numbers}

    @cached_property
    def _names(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, number in self.numbers.items():
            names.setdefault(number, []).append(name)
        return names

    def tensor(self, name: str) -> ComparedTensor:
        return ComparedTensor(self.index, self.numbers[name])

    def own_name(self, name: str) -> str | None:
        return name if name in self.numbers else self._by_plain_name.get(_plain(name))

    def counterpart(self, name: str, other: Side) -> str | None:
        """What `other` calls this side's `name`; failing that, any name that is tied to it here."""
        return next(filter(None, map(other.own_name, (name, *self._names[self.numbers[name]]))), None)

    def has_vocabulary(self, name: str) -> bool:
        return any(is_vocabulary(one, self.convention) for one in self._names[self.numbers[name]])


def _plain(name: str) -> str:
    """Transformer Engine names a norm after the projection that it is fused with."""
    for fused, own in FUSED_NORMS.items():
        name = name.replace(f".{fused}", f".{own}")
    return name


def side_of(source: CheckpointIndex | Mapping[Any, Any], state: str | None) -> Side:
    """A state dict has one tensor for each name, which stands for whichever state is compared."""
    if isinstance(source, CheckpointIndex):
        require_state(source, state)
        side = Side(source, source.table.select(state))
    elif isinstance(source, LazyTensors) and all(
        values == Values.of(source._index, values.tensor) for values in source._values.values()
    ):
        side = Side(source._index, {name: values.tensor for name, values in source._values.items()})
    else:
        index = index_of_state_dict(source)
        side = Side(index, index.table.select())
    if not side.numbers:
        states = side.index.table.states
        raise CkptlabError(f"{side.index.path} has no weights to compare. Give a state of {states}.")
    warn_of_assumptions(side.index, {side.index.table.tensors[n].state for n in side.numbers.values()})
    return side


def matches(a: Side, b: Side) -> Iterator[tuple[str, str | None, str | None]]:
    """Every name of either side, with the names under which `a` and `b` hold that tensor."""
    listed = set()
    for name in a.numbers:
        listed.add(b.own_name(name))
        yield name, name, a.counterpart(name, b)
    for name in b.numbers:
        if name not in listed:
            yield name, b.counterpart(name, a), name
