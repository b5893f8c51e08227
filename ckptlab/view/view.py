"""A view is a model as it is wanted: an expression for each name and state."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptlab.core.index import Assumption, CheckpointIndex
from ckptlab.core.table import MASTER, WEIGHT, state_order
from ckptlab.errors import UnknownNameError
from ckptlab.storage.files import File
from ckptlab.view import derived
from ckptlab.view.expressions import Expression


class Step(NamedTuple):
    """One thing that was done to make a view, which its output records."""

    method: str
    sources: Sequence[str]  # paths and URLs
    settings: Mapping[str, Any]  # whatever JSON can hold


@dataclass(frozen=True, eq=False)
class View:
    """A model's tensors. An expression is made only when it is asked for, as a model may have over 100,000."""

    index: CheckpointIndex  # the checkpoint whose settings describe the model
    sources: tuple[CheckpointIndex, ...]  # every checkpoint that it reads
    states: Mapping[str, Collection[str]]  # of each name, in model order
    expression: Callable[[str, str], Expression]  # of a name and one of its states
    assumptions: tuple[Assumption, ...]
    config: Mapping[str, Any] = field(default_factory=dict)  # what its config must say, whatever the saved one does
    provenance: tuple[Step, ...] = ()
    served_from: tuple[CheckpointIndex, ...] = ()  # whose tokenizer and the like go with it, if not just the sources'

    @classmethod
    def of(cls, index: CheckpointIndex, ranks: int = 1) -> View:
        """Return the view of a checkpoint's model. Of a weight that tensor ranks sum, it has one of `ranks` shares."""
        return cls(
            index, (index,), derived.states_of(index), derived.expressions_of(index, ranks), (*index.assumptions,)
        )

    @property
    def path(self) -> str:
        return self.index.path

    @property
    def files(self) -> list[File]:
        """The files that a job on this view rests on."""
        return [file for source in self.sources for file in source.sources]

    def state_of(self, name: str, state: str | None = None) -> str | None:
        """Return `state` if `name` has it. No state means the most precise copy of the weight."""
        held = self.states[name]
        wanted = state or (MASTER if MASTER in held else WEIGHT)
        return wanted if wanted in held else None

    def tensor(self, name: str, state: str | None = None) -> Expression:
        if name not in self.states:
            raise unknown_name(self.path, name, self.states)
        if (found := self.state_of(name, state)) is None:
            advice = f"Use a state of {list(self.states[name])}."
            raise UnknownNameError(f"{self.path} has no {state or 'weight'} of {name!r}. {advice}", self.path, "state")
        return self.expression(name, found)

    def in_state(self, state: str | None) -> View:
        """Return the view of the names that have `state`, each with that state alone."""
        self.require_state(state)
        return replace(self, states={name: (one,) for name in self.states if (one := self.state_of(name, state))})

    def tensors(self) -> dict[str, Expression]:
        """Return the expression of every name, in a view whose names have one state each."""
        return {name: self.expression(name, *held) for name, held in self.states.items()}

    def items(self) -> Iterator[tuple[str, str, Expression]]:
        return ((name, state, self.expression(name, state)) for name, held in self.states.items() for state in held)

    def require_state(self, state: str | None, option: str = "state") -> None:
        if state is not None and not any(state in held for held in self.states.values()):
            known = sorted({one for held in self.states.values() for one in held}, key=state_order)
            raise UnknownNameError(f"{self.path} has no state {state!r}. Use one of {known}.", self.path, option)

    def changed(self, change: Callable[[str, Expression], Expression]) -> View:
        """Return the view in which each tensor is `change(name, tensor)`."""
        return replace(self, expression=lambda name, state: change(name, self.expression(name, state)))

    def without(self, names: Container[str]) -> View:
        return replace(self, states={name: held for name, held in self.states.items() if name not in names})

    def renamed(self, new: Mapping[str, str]) -> View:
        """Return the view in which each name that is a key of `new` has that key's value as its name."""
        old = {name: before for before, name in new.items()}
        states = {new.get(name, name): held for name, held in self.states.items()}
        return replace(self, states=states, expression=lambda name, state: self.expression(old.get(name, name), state))

    def with_weights(self, names: Iterable[str], weight: Callable[[str], Expression]) -> View:
        """Return the view that has just these weights."""
        return replace(self, states=dict.fromkeys(names, (WEIGHT,)), expression=lambda name, _: weight(name))

    def assuming(self, texts: Iterable[str]) -> View:
        return replace(self, assumptions=(*self.assumptions, *map(Assumption, texts)))

    def recording(self, method: str, sources: Iterable[str] | None = None, **settings: Any) -> View:
        """Return the view whose output says that `method` made it: from `sources`, or from all that the view reads."""
        paths = dict.fromkeys(source.path for source in self.sources) if sources is None else sources
        return replace(self, provenance=(*self.provenance, Step(method, tuple(paths), settings)))

    def assumed(self, states: Iterable[str]) -> list[str]:
        """Return the assumptions on which the tensors of these states rest."""
        has_optimizer = not {*states} <= {WEIGHT, MASTER}
        return list(dict.fromkeys(one.text for one in self.assumptions if has_optimizer or not one.optimizer_only))


def unknown_name(where: str, name: str, known: Iterable[str]) -> UnknownNameError:
    close = difflib.get_close_matches(str(name), list(known), 1)
    advice = f"Did you mean {close[0]!r}?" if close else "The names are in `tensors`."
    return UnknownNameError(f"{where} has no tensor {name!r}. {advice}")
