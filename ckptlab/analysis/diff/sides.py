"""The two sides of a diff, and which tensor of one goes with which of the other."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptlab.analysis.diff.in_memory import index_of_state_dict
from ckptlab.analysis.stats import warn_of_assumptions
from ckptlab.engine.tensors import LazyTensors
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.models.conventions import Convention, unfused_norm_name
from ckptlab.models.layers import Layers, layers_in
from ckptlab.models.quantised import model_layers
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.transforms.common_names import in_common_names
from ckptlab.transforms.dequantize import real_values
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

Source = View | Mapping[Any, Any]


@dataclass(frozen=True)
class Side:
    view: View  # each name has one state

    @cached_property
    def tensors(self) -> dict[str, Expression]:
        return self.view.tensors()

    @cached_property
    def layers(self) -> Layers:
        saved = model_layers(self.view.index)
        return saved if self.view.states.keys() <= saved.of.keys() else layers_in(self.view.states)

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


def sides_of(a: Source, b: Source, state: str | None) -> tuple[Side, Side]:
    """Return the two sides of a diff, under common names. A state dict stands for whichever state is compared."""
    views = [real_values(_view(source)) for source in (a, b)]
    chosen = [_compared(source, view, state) for source, view in zip((a, b), views, strict=True)]
    for view in chosen:
        if not view.states:
            advice = f"Give a state of {view.index.table.states}."
            raise CkptlabError(f"{view.path} has no weights to compare. {advice}", view.path, "state")
        view.index.require_true_ties()
        warn_of_assumptions(view, _states(view))
    ours, theirs = map(Side, chosen)
    if all(map(theirs.own_name, ours.tensors)) or all(map(ours.own_name, theirs.tensors)):
        return ours, theirs
    common, obstacle = in_common_names(views, _states(chosen[0]) | _states(chosen[1]))
    ours, theirs = (Side(_compared(source, view, state)) for source, view in zip((a, b), common, strict=True))
    if obstacle and 2 * len(ours.tensors.keys() & theirs.tensors) < min(len(ours.tensors), len(theirs.tensors)):
        warnings.warn(f"The two sides' names could not be matched: {obstacle}", CkptlabWarning, stacklevel=3)
    return ours, theirs


def _view(source: Source) -> View:
    if isinstance(source, View):
        return source
    return source._view if isinstance(source, LazyTensors) else View.of(index_of_state_dict(source))


def _states(view: View) -> set[str]:
    return {state for held in view.states.values() for state in held}


def _compared(source: Source, view: View, state: str | None) -> View:
    """Return the view with only the state that is compared. A checkpoint's `state_dict` has chosen its own."""
    return view if isinstance(source, LazyTensors) else view.in_state(state if isinstance(source, View) else None)


def matches(a: Side, b: Side) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield every name of either side, with the names under which `a` and `b` hold that tensor."""
    listed = set()
    for name in a.tensors:
        listed.add(b.own_name(name))
        yield name, name, a.counterpart(name, b)
    for name in b.tensors:
        if name not in listed:
            yield name, b.counterpart(name, a), name
