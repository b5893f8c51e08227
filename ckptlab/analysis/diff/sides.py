"""The two sides of a diff, and which tensor of one goes with which of the other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptlab.analysis.diff.in_memory import index_of_state_dict
from ckptlab.analysis.stats import warn_of_assumptions
from ckptlab.engine.tensors import LazyTensors
from ckptlab.errors import CkptlabError
from ckptlab.models.conventions import Convention, unfused_norm_name
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.transforms.dequantize import real_values
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View


@dataclass(frozen=True)
class Side:
    view: View  # each name has one state

    @cached_property
    def tensors(self) -> dict[str, Expression]:
        return self.view.tensors()

    @cached_property
    def _convention(self) -> Convention:
        return convention_of(self.tensors, self.view.index.model)

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {unfused_norm_name(name): name for name in self.tensors}

    @cached_property
    def _names(self) -> dict[Expression, list[str]]:
        names: dict[Expression, list[str]] = {}
        for name, tensor in self.tensors.items():
            names.setdefault(tensor, []).append(name)
        return names

    def own_name(self, name: str) -> str | None:
        return name if name in self.tensors else self._by_plain_name.get(unfused_norm_name(name))

    def counterpart(self, name: str, other: Side) -> str | None:
        """Return what `other` calls this side's `name`; failing that, any name that is tied to it here."""
        return next(filter(None, map(other.own_name, (name, *self._names[self.tensors[name]]))), None)

    def has_vocabulary(self, name: str) -> bool:
        return any(is_vocabulary(one, self._convention) for one in self._names[self.tensors[name]])


def side_of(source: View | Mapping[Any, Any], state: str | None) -> Side:
    """Return one side of a diff. A state dict's tensors stand for whichever state is compared."""
    if isinstance(source, View):
        view = source.in_state(state)
    else:
        view = source._view if isinstance(source, LazyTensors) else View.of(index_of_state_dict(source)).in_state(None)
    view = real_values(view)
    if not view.states:
        advice = f"Give a state of {view.index.table.states}."
        raise CkptlabError(f"{view.path} has no weights to compare. {advice}", view.path, "state")
    warn_of_assumptions(view, (state for held in view.states.values() for state in held))
    return Side(view)


def matches(a: Side, b: Side) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield every name of either side, with the names under which `a` and `b` hold that tensor."""
    listed = set()
    for name in a.tensors:
        listed.add(b.own_name(name))
        yield name, name, a.counterpart(name, b)
    for name in b.tensors:
        if name not in listed:
            yield name, b.counterpart(name, a), name
