"""Which tensors a merge takes: by state, by name, and without the vocabulary's padding."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import replace

from ckptlab.basics.units import is_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, HintError, UnknownNameError
from ckptlab.formats.export.model import Model, Weight
from ckptlab.models.conventions import NO_CONVENTION, Convention
from ckptlab.models.precision import fp32_names, quantised_names
from ckptlab.models.splits import is_vocabulary
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize

Words = str | Sequence[str] | None
STATE_MARK = "::"


def words(option: str, given: Words) -> list[str]:
    listed = [given] if isinstance(given, str) else [] if given is None else given
    if not (isinstance(listed, list | tuple) and all(isinstance(word, str) for word in listed)):
        raise CkptlabError(f"The option {option} is {given!r:.80}. Give a string, or a list of them.")
    return list(dict.fromkeys(listed))


def selected(index: CheckpointIndex, states: Words = None, include: Words = None, exclude: Words = None) -> Model:
    """With several states, a tensor is called `name::state`."""
    table, wanted = index.table, words("states", states)
    if unknown := [state for state in wanted if state not in table.states]:
        raise UnknownNameError(f"{index.path} has no state {unknown[0]!r}. Use one of {table.states}.")
    kept = set(table.by_name) if include is None else _matching(index.path, table.by_name, "include", include)
    kept -= _matching(index.path, table.by_name, "exclude", exclude)
    tensors = {
        f"{name}{STATE_MARK}{state}" if len(wanted) > 1 else name: tensor
        for name in table.by_name
        for state in wanted or (None,)
        if name in kept and (tensor := table.pick(name, state)) is not None
    }
    if not tensors:
        narrowed = wanted or len(kept) < len(table.by_name)
        advice = "Check states, include and exclude." if narrowed else "Open the file or folder that has them."
        raise CkptlabError(f"{index.path} has no weights to merge. {advice}")
    return Model.of(index, tensors)


def _matching(path: str, among: Collection[str], option: str, patterns: Words) -> set[str]:
    found: set[str] = set()
    for pattern in words(option, patterns):
        names = {name for name in among if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not names:
            raise UnknownNameError(
                f"No name in {path} matches {option}={pattern!r}. A pattern covers a whole name, as '*.mlp.*' does."
            )
        found |= names
    return found


def spared(model: Model, dtype: str | None, keep_dtype: Words) -> Model:
    """Mark the weights that a cast to `dtype` leaves alone. A pattern may match a name of the source or the output."""
    index = model.index
    names = {name: weight.info.name for name, weight in model.weights.items()}
    kept = _matching(index.path, {*names, *names.values()}, "keep_dtype", keep_dtype)
    if dtype is None:
        return model
    kept |= quantised_names(index.table.tensors, index.metadata.get("config"))
    kept |= fp32_names(index.table.by_name) if itemsize(dtype) < 4 else set()
    marked = {
        weight: replace(weight, keeps_dtype=True)
        for name, weight in model.weights.items()
        if (name in kept or names[name] in kept) and weight.info.dtype in TRAINING_FLOATS and weight.info.dtype != dtype
    }
    return replace(model, weights={name: marked.get(weight, weight) for name, weight in model.weights.items()})


def trimmed(model: Model, size: bool | int) -> Model:
    """Cut to `size` tokens; if that is True, to the size that the source records."""
    index = model.index
    tokens = index.model.vocab_size if size is True else size
    if tokens is None:
        raise HintError(f"{index.path} does not record its vocabulary's size. Give it, as in trim_vocab=32000.")
    if not is_whole(tokens, 1):
        raise CkptlabError(f"The option trim_vocab is {size!r:.80}. Give True, or a number of tokens.")
    axes = _vocabulary_axes(model, index.model.family_for(index.table.by_name))
    if not axes:
        raise CkptlabError(f"No tensor to be merged from {index.path} is known as a vocabulary. Drop trim_vocab.")
    for weight, axis in axes.items():
        if weight.shape[axis] < tokens:
            raise CkptlabError(
                f"{index.path} has {weight.shape[axis]:,} tokens in {weight.info.name!r}, so it cannot be trimmed "
                f"to {tokens:,}. Give trim_vocab the tokenizer's size."
            )
    cut = {weight: weight.first(int(tokens), axis) for weight, axis in axes.items()}
    weights = {name: cut.get(weight, weight) for name, weight in model.weights.items()}
    return replace(model, weights=weights, config={**model.config, "vocab_size": int(tokens)})


def _vocabulary_axes(model: Model, family: Convention) -> dict[Weight, int]:
    axes = {}
    for key, weight in model.weights.items():
        name = key.partition(STATE_MARK)[0]
        if weight.shape and is_vocabulary(name, family):
            axes[weight] = 0
        elif weight.shape and is_vocabulary(name, NO_CONVENTION):  # a head that this family holds as any linear layer
            axes.setdefault(weight, min(family.output_axis, len(weight.shape) - 1))
    return axes
