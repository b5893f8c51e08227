"""Matching the tensors of checkpoints that are to be averaged, across ties and vocabulary padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ckptlab.basics.units import plural
from ckptlab.core.index import Assumption, CheckpointIndex
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.blends import Blend, Term
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import Input, Values
from ckptlab.models.conventions import guessed_convention
from ckptlab.models.precision import quantised_names
from ckptlab.models.splits import is_vocabulary
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.sinks.protected import Protected

COUNTER_DTYPES = ("int64", "bool")  # narrower integers, and 8-bit floats, may be quantised weights


class Matching:
    """The output has the names, shapes and settings of the `model`: the first of those with the fewest ties."""

    def __init__(self, indexes: Sequence[CheckpointIndex], weights: Sequence[float]) -> None:
        self._indexes, self._weights = indexes, weights
        self.model = max(indexes, key=lambda one: (len({*one.table.select().values()}), len(one.table.select())))
        self._names: dict[int, list[str]] = {}
        for name, states in self.model.table.by_name.items():
            for tensor in states.values():
                self._names.setdefault(tensor, []).append(name)
        quantised = quantised_names(self.model.table.tensors, self.model.metadata.get("config"))
        self._has_mean = [
            info.dtype in TRAINING_FLOATS and info.name not in quantised for info in self.model.table.tensors
        ]
        self._convention = guessed_convention({info.name: info.shape for info in self.model.table.tensors})
        self._matches = {tensor: self._match(tensor) for tensor in dict.fromkeys(self.model.table.select().values())}
        for position, other in enumerate(indexes):
            used = {terms[position].tensor for terms in self._matches.values()}
            if extra := [name for name, tensor in other.table.select().items() if tensor not in used]:
                raise self._mismatch(other, f"only the second has {extra[0]!r}")

    def _mismatch(
        self, other: CheckpointIndex, cause: str, advice: str = "Give checkpoints of one model."
    ) -> CkptlabError:
        return CkptlabError(f"{self.model.path} and {other.path} cannot be averaged, as {cause}. {advice}")

    def _match(self, tensor: int) -> list[Term]:
        pairs = zip(self._indexes, self._weights, strict=True)
        return [Term(other, self._counterpart(tensor, other), weight) for other, weight in pairs]

    def _counterpart(self, tensor: int, other: CheckpointIndex) -> int:
        ours, names = self.model.table.tensors[tensor], self._names[tensor]
        state = None if ours.state in (WEIGHT, MASTER) else ours.state
        found = {other.table.pick(name, state) for name in names if name in other.table.by_name}
        if len(found) > 1:
            raise self._mismatch(other, f"only the first ties {names[0]!r} to {names[1]!r}")
        if (index := next(iter(found), None)) is None:
            raise self._mismatch(other, f"only the first has the {state or 'weight'} of {ours.name!r}")
        theirs = other.table.tensors[index]
        if ours.dtype != theirs.dtype and not {ours.dtype, theirs.dtype} <= {*TRAINING_FLOATS}:
            raise self._mismatch(other, f"{ours.name!r} is {ours.dtype} in the first and {theirs.dtype} in the second")
        if ours.shape != theirs.shape:
            self._require_padding(ours.name, ours.shape, theirs.shape, other)
        return index

    def _require_padding(
        self, name: str, ours: tuple[int, ...], theirs: tuple[int, ...], other: CheckpointIndex
    ) -> None:
        cause = f"{name!r} has the shapes {ours} and {theirs}"
        if not (ours and theirs and ours[1:] == theirs[1:] and is_vocabulary(name, self._convention)):
            raise self._mismatch(other, cause)
        sizes = {one.model.vocab_size for one in (self.model, other)} - {None}
        if len(sizes) != 1 or min(ours[0], theirs[0]) < (sizes.pop() or 0):
            raise self._mismatch(other, cause, "If the rest is padding, open both with the same hint vocab_size.")

    def terms(self, tensor: int) -> list[Term]:
        terms = self._matches.get(tensor) or self._match(tensor)
        if not self._has_mean[tensor]:
            return [terms[-1]._replace(weight=1.0)]
        return [term for term in terms if term.weight]

    def common_dtype(self) -> str | None:
        """One that loses nothing, if a tensor's dtype differs among the checkpoints."""
        dtypes = ({t.index.table.tensors[t.tensor].dtype for t in terms} for terms in self._matches.values())
        mixed = {dtype for found in dtypes if len(found) > 1 for dtype in found}
        return None if not mixed else "float64" if "float64" in mixed else "float32"

    def blend(self, options: JobOptions) -> Blend:
        assumptions = dict.fromkeys(assumption for one in self._indexes for assumption in one.assumptions)
        changed: dict[str, Any] = {
            "protected": Protected.union(one.protected for one in self._indexes),
            "assumptions": [*assumptions, *self._counters(options)],
        }
        kept = {field.name: getattr(self.model, field.name) for field in fields(CheckpointIndex) if field.init}
        return Blend(**kept | changed, terms=self.terms, parts=self._indexes)

    def _counters(self, options: JobOptions) -> list[Assumption]:
        """What has no mean must be the same everywhere, unless it is a counter."""
        tensors = self.model.table.tensors
        pairs = [
            (tensors[tensor], term, terms[-1])
            for tensor, terms in self._matches.items()
            if not self._has_mean[tensor]
            for term in terms[:-1]
        ]
        scans = [Scan(np.array_equal, (_input(a, b), _input(b, b)), raw=True) for _, a, b in pairs]
        chunks = run_scans("Comparing", self.model, scans, replace(options, device="cpu", progress=False))
        differing = [pairs[chunk.scan] for chunk in chunks if not chunk.result]
        for info, term, last in differing:
            if info.dtype not in COUNTER_DTYPES:
                raise CkptlabError(
                    f"{term.index.path} and {last.index.path} cannot be averaged, as {info.name!r} differs and "
                    f"is quantised or an integer ({info.dtype}), so it has no mean. Give unquantised checkpoints."
                )
        if not (names := list(dict.fromkeys(info.name for info, _, _ in differing))):
            return []
        which = f"{plural(len(names), 'integer buffer')}, such as {names[0]!r}"
        return [Assumption(f"The checkpoints differ in {which}; the values of the last are kept.")]


def _input(term: Term, shaped_as: Term) -> Input:
    return Input(Values.of(shaped_as.index, shaped_as.tensor)._replace(tensor=term.tensor), term.index)
