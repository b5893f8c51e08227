"""Casting floats to another dtype, apart from those that must keep their own."""

from __future__ import annotations

from ckptlab.models.precision import is_quantised, router_names
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize, main_dtype
from ckptlab.transforms import Options, matching
from ckptlab.transforms.like import base_of
from ckptlab.view.expressions import Expression, cast
from ckptlab.view.view import View


def cast_floats(view: View, options: Options) -> View:
    """Cast every training float, to `dtype` or as `like` has it. What is kept may have its old name or its new."""
    dtype, patterns = options["dtype"], options["keep_dtype"]
    names = {*view.states, *(tensor.name for _, _, tensor in view.items())} if patterns else set()
    kept = matching(view.path, names, "keep_dtype", patterns)
    of_base = _dtypes_like(base, dtype) if (base := base_of(options)) else {}
    if dtype is None and not of_base:
        return view
    for source in view.sources:
        kept |= router_names(source) if dtype and itemsize(dtype) < 4 else set()
    spared = {tensor for name, _, tensor in view.items() if name in kept or tensor.name in kept} if kept else set()

    def casted(name: str, one: Expression) -> Expression:
        is_left = one in spared or one.dtype not in TRAINING_FLOATS or is_quantised(one)
        return one if is_left else cast(one, of_base.get(name) or dtype or one.dtype)

    return view.changed(casted)


def _dtypes_like(base: View, dtype: str | None) -> dict[str, str]:
    """Return the dtype of each float of the base. With a `dtype`, only of those that it keeps wider than the rest."""
    floats = {name: one for name, one in base.in_state(None).tensors().items() if one.dtype in TRAINING_FLOATS}
    main = main_dtype((one.dtype, one.numel) for one in floats.values())
    narrow = max(itemsize(main), itemsize(dtype)) if main and dtype else 0
    return {name: one.dtype for name, one in floats.items() if itemsize(one.dtype) > narrow}
