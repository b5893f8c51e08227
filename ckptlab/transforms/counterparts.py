"""Matching the tensors of several checkpoints of one model, across namings, ties and vocabulary padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ckptlab.basics.units import plural
from ckptlab.core.shards import Shard
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.errors import CkptlabError
from ckptlab.models.precision import is_quantised
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms.common_names import in_common_names
from ckptlab.view.expressions import Expression, sharded
from ckptlab.view.view import View

COUNTER_DTYPES = ("int64", "bool")  # narrower integers, and 8-bit floats, may be quantised weights


class Counterparts:
    """The tensors of several views, matched to those of `model`, which is the first with the fewest ties."""

    # The words of a refusal.
    verb = "averaged"
    advice = "Give checkpoints of one model."
    vocabulary_advice = "If the rest is padding, open both with the same hint vocab_size."
    integer_advice = "Add dequantize=True."

    def __init__(self, views: Sequence[View], states: Sequence[str] = ()) -> None:
        """`states` are those that will be asked for, beside the weights."""
        views, self._obstacle = in_common_names(views, states)
        self._views = views
        held = {view: view.in_state(None).tensors() for view in views}
        self.model = max(views, key=lambda view: (len({*held[view].values()}), len(held[view])))
        self._convention = convention_of(self.model.states, self.model.index.model)
        self._tied: dict[Expression, list[str]] = {}
        for name, _, tensor in self.model.items():
            self._tied.setdefault(tensor, []).append(name)
        self._terms = {tensor: self._matched(tensor, None) for tensor in held[self.model].values()}
        for position, other in enumerate(views):
            used = {terms[position] for terms in self._terms.values()}
            if extra := [name for name, tensor in held[other].items() if tensor not in used]:
                raise self._mismatch(other, f"only the second has {extra[0]!r}")

    def joined(self, expression: Callable[[str, str], Expression]) -> View:
        """Return the view that has the model's names, reads every source, and makes its tensors by `expression`."""
        views = dict.fromkeys([self.model, *self._views])
        sources = tuple(source for view in views for source in view.sources)
        assumptions = tuple(assumption for view in views for assumption in view.assumptions)
        steps = tuple(step for view in views for step in view.provenance)
        return replace(self.model, sources=sources, assumptions=assumptions, expression=expression, provenance=steps)

    def _has_mean(self, tensor: Expression) -> bool:
        return tensor.dtype in TRAINING_FLOATS and not is_quantised(tensor)

    def _mismatch(self, other: View, cause: str, hint: str | None = None) -> CkptlabError:
        advice = self.vocabulary_advice if hint else self.advice
        advice += f" Their names could not be matched: {self._obstacle}" * bool(self._obstacle)
        message = f"{self.model.path} and {other.path} cannot be {self.verb}, as {cause}. {advice}"
        return CkptlabError(message, other.path, *filter(None, [hint]))

    def _matched(self, ours: Expression, state: str | None) -> list[Expression]:
        return [self._counterpart(ours, state, other) for other in self._views]

    def _counterpart(self, ours: Expression, state: str | None, other: View) -> Expression:
        name, *aliases = names = self._tied[ours]
        found = {other.tensor(one, state) for one in names if one in other.states and other.state_of(one, state)}
        if len(found) > 1:
            raise self._mismatch(other, f"only the first ties {name!r} to {aliases[0]!r}")
        if not found:
            raise self._mismatch(other, f"only the first has the {state or 'weight'} of {name!r}")
        theirs = found.pop()
        if ours.dtype != theirs.dtype and not {ours.dtype, theirs.dtype} <= {*TRAINING_FLOATS}:
            raise self._mismatch(other, f"{name!r} is {ours.dtype} in the first and {theirs.dtype} in the second")
        if (a := ours.shape) != (b := theirs.shape):
            cause = f"{name!r} has the shapes {a} and {b}"
            if not (a and b and a[1:] == b[1:] and is_vocabulary(name, self._convention)):
                raise self._mismatch(other, cause)
            sizes = {one.index.model.vocab_size for one in (self.model, other)} - {None}
            if len(sizes) != 1 or min(a[0], b[0]) < (sizes.pop() or 0):
                raise self._mismatch(other, cause, "vocab_size")
        return theirs

    def counters(self, joined: View, options: JobOptions) -> list[str]:
        """Require what has no mean to be the same everywhere, unless it is a counter. Return what is then assumed."""
        pairs = [
            (view, term, terms[-1])
            for ours, terms in self._terms.items()
            if not self._has_mean(ours)
            for view, term in zip(self._views, terms[:-1], strict=False)
        ]
        scans = [Scan(np.array_equal, (sharded(a, Shard.entire(b.shape)), b), raw=True) for _, a, b in pairs]
        chunks = run_scans("Comparing", scans, joined.files, replace(options, device="cpu", progress=False))
        differing = [pairs[chunk.scan] for chunk in chunks if not chunk.result]
        for view, term, _ in differing:
            if term.dtype not in COUNTER_DTYPES:
                raise CkptlabError(
                    f"{view.path} and {self._views[-1].path} cannot be {self.verb}, as {term.name!r} differs and is "
                    f"quantised or an integer ({term.dtype}), so it has no mean. {self.integer_advice}",
                    view.path,
                )
        names = list(dict.fromkeys(term.name for _, term, _ in differing))
        which = f"{plural(len(names), 'integer buffer')}, such as {names[0]!r}" if names else ""
        return [f"The checkpoints differ in {which}; the values of the last are kept."] * bool(names)
