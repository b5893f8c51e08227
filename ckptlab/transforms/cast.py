"""Casting floats to another dtype, apart from those that must keep their own."""

from __future__ import annotations

from ckptlab.basics.options import Kind, Option, words
from ckptlab.models.precision import is_quantised, router_names
from ckptlab.storage.dtypes import SHORT_NAMES, TRAINING_FLOATS, itemsize
from ckptlab.transforms import Options, Transform, matching
from ckptlab.view.expressions import Expression, cast
from ckptlab.view.view import View


def cast_floats(view: View, options: Options) -> View:
    """Cast every training float. What is kept may be named as in the source, or as in the output."""
    dtype, patterns = options["dtype"], options["keep_dtype"]
    names = {*view.states, *(tensor.name for _, _, tensor in view.items())} if patterns else set()
    kept = matching(view.path, names, "keep_dtype", patterns)
    if dtype is None:
        return view
    for source in view.sources:
        kept |= router_names(source) if itemsize(dtype) < 4 else set()
    spared = {tensor for name, _, tensor in view.items() if name in kept or tensor.name in kept} if kept else set()

    def changed(_: str, tensor: Expression) -> Expression:
        is_kept = tensor in spared or tensor.dtype not in TRAINING_FLOATS or is_quantised(tensor)
        return tensor if is_kept else cast(tensor, dtype)

    return view.changed(changed)


def _dtype(value: object) -> str:
    name = str(value).removeprefix("torch.").lower()
    if (name := SHORT_NAMES.get(name, name)) not in TRAINING_FLOATS:
        raise ValueError
    return name


DTYPE = Kind(f"one of {', '.join(SHORT_NAMES)}, or none to keep each", _dtype, "choice", (*SHORT_NAMES,))
OPTIONS = (
    Option("dtype", DTYPE, "Cast floats to this dtype. A value that overflows is an error.", label="Data type"),
    Option(
        "keep_dtype",
        words("GLOB"),
        "Do not cast the names, of the source or the output, that match.",
        label="Do not cast",
        example="*norm*",
        rare=True,
    ),
)
TRANSFORM = Transform(cast_floats, 50, OPTIONS)
