"""Applying a method to every tensor of several models."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ckptlab.basics.units import some
from ckptlab.engine.passes import Passes
from ckptlab.formats.common.serving_files import serving_files
from ckptlab.formats.common.tokenizers import tokenizer_change
from ckptlab.models.config_changes import changed_settings
from ckptlab.transforms.combine.method import Method, Terms
from ckptlab.transforms.common_names import config_of_view
from ckptlab.transforms.counterparts import Counterparts
from ckptlab.view.expressions import Expression, cast, concat, narrow
from ckptlab.view.view import View


class Combination(Counterparts):
    """The models, and then the base if the method has one. They have common names, each with one state."""

    verb = "combined"
    advice = "Give models of one architecture, or leave such tensors out with exclude."
    vocabulary_advice = "To keep the tokens that they share, give their number as trim_vocab."
    integer_advice = "Leave it out with exclude."

    def __init__(self, views: Sequence[View], method: Method) -> None:
        super().__init__(views)
        self._method = method
        self._inputs = {ours: self._widened(ours) for ours in self._terms if self._has_mean(ours) and ours.numel}

    def view(self) -> View:
        """Return the view of the result. If the method has passes, its values are not yet the real ones."""
        return self.joined(self._expression).assuming(self._differences())

    def measured(self, view: View, passes: Passes) -> View:
        """Make the method's passes, and return `view` with its real values."""
        found = self._method.measure(list(self._inputs.values()), passes)
        measured = dict(zip(self._inputs, found, strict=True))
        return replace(view, expression=functools.partial(self._expression, measured=measured))

    def _expression(self, name: str, state: str, measured: dict[Expression, Any] | None = None) -> Expression:
        ours = self.model.expression(name, state)
        if ours not in self._inputs:
            return self._terms[ours][-1]
        dtypes = {term.dtype for term in self._terms[ours]}
        terms = self._inputs[ours]
        dtype = ours.dtype if len(dtypes) == 1 else terms[0].dtype
        combined = self._method.combined(self._tied[ours][0], terms, dtype, measured and measured[ours])
        if combined.shape == ours.shape:
            return combined
        tokens = combined.shape[0]
        return concat([combined, cast(narrow(ours, 0, tokens, ours.shape[0] - tokens), dtype)])

    def _differences(self) -> Iterator[str]:
        """Say where another model's tokenizer or settings are not those that the output gets."""
        config, tokenizer = config_of_view(self.model), serving_files(self.model.sources)
        for other in (view for view in self._views if view is not self.model):
            pair, theirs = f"{other.path} and {self.model.path}", serving_files(other.sources)
            if tokenizer.has_vocabulary and tokenizer_change(theirs.files, tokenizer.files) == "vocabulary":
                yield f"{pair} have different tokenizers. Their embeddings are combined by row, not by token."
            own = config_of_view(other)
            if "model_type" in own and "model_type" in config and (changed := changed_settings(own, config)):
                yield f"{pair} differ in {some(list(changed))}. The output has the settings of the second."

    def _widened(self, ours: Expression) -> Terms:
        """Return the terms to compute with. Where they are padded differently, no padding enters the statistics."""
        terms = self._terms[ours]
        if any(term.shape != ours.shape for term in terms):
            tokens = min(filter(None, (view.index.model.vocab_size for view in self._views)))
            terms = [narrow(term, 0, 0, tokens) for term in terms]
        wide = "float64" if any(term.dtype == "float64" for term in terms) else "float32"
        return tuple(cast(term, wide) for term in terms)
