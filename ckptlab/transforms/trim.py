"""Cutting the padding off the vocabulary."""

from __future__ import annotations

from dataclasses import replace

from ckptlab.errors import CkptlabError, HintError
from ckptlab.models.precision import is_quantised
from ckptlab.models.splits import convention_of, vocabulary_axis
from ckptlab.transforms import Options
from ckptlab.view.expressions import Expression, narrow
from ckptlab.view.view import View


def trim(view: View, options: Options) -> View:
    """Cut the embedding, the head and whatever is tied to them."""
    if (size := options["trim_vocab"]) is False:
        return view
    path, tokens = view.path, view.config.get("vocab_size", view.index.model.vocab_size) if size is True else int(size)
    if tokens is None:
        advice = "Give it, as in trim_vocab=32000."
        raise HintError(f"{path} does not record its vocabulary's size. {advice}", path, "trim_vocab")
    convention, cut = convention_of(view.index.table.by_name, view.index.model), dict[Expression, Expression]()
    for name, _, tensor in view.items():
        if tensor not in cut and (axis := vocabulary_axis(name, tensor.shape, convention)) is not None:
            if tensor.shape[axis] < tokens:
                cause = f"has {tensor.shape[axis]:,} tokens in {name!r}, so it cannot be trimmed to {tokens:,}"
                raise CkptlabError(f"{path} {cause}. Give trim_vocab the tokenizer's size.", path, "trim_vocab")
            if is_quantised(tensor):
                cause = f"{path} holds {name!r} quantised, so it cannot be trimmed"
                raise CkptlabError(f"{cause}. Add dequantize=True.", path, "dequantize")
            cut[tensor] = narrow(tensor, axis, 0, tokens)
    if not cut:
        cause = f"No tensor to be merged from {path} is known as a vocabulary"
        raise CkptlabError(f"{cause}. Drop trim_vocab.", path, "trim_vocab")
    return replace(view, config={**view.config, "vocab_size": tokens}).changed(lambda _, one: cut.get(one, one))
