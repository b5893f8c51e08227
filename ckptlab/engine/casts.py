"""Plain casts to and from bf16, with numpy. They keep up with a disk, so they are not worth torch's import."""

from __future__ import annotations

import numpy as np

from ckptlab.engine.compute import Compute
from ckptlab.storage.buffers import reused
from ckptlab.storage.dtypes import DTYPES
from ckptlab.view.expressions import Cast
from ckptlab.view.reads import ReadPlan

# From and to. numpy rounds to fp16 so slowly that torch's import soon pays.
PLAIN = {("float64", "bfloat16"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("bfloat16", "float32")}


def plain_source(compute: Compute) -> ReadPlan | None:
    """Return what a computation reads, if all that it does is a plain cast."""
    match compute.operands:
        case [Cast(inputs=[ReadPlan() as source], dtype=dtype)] if (source.dtype, dtype) in PLAIN:
            return None if compute.function else source
    return None


def plain_cast(source: ReadPlan, dtype: str) -> tuple[memoryview, bool] | None:
    """Return the bytes of the cast, which last until this thread's next, and whether all its values are finite.

    Return None if a value is NaN or overflows. Both are left to torch, whose bits for a NaN depend on the processor.
    """
    import ml_dtypes  # noqa: F401  # gives numpy its bfloat16

    info = DTYPES[dtype]
    source.fill(stored := reused("cast from", source.nbytes))
    values, result = stored.view(source.dtype), reused("cast to", source.numel * info.size)
    with np.errstate(all="ignore"):
        np.copyto(rounded := result.view(dtype), values, casting="unsafe")
        # As signed integers the largest bits are those of a positive value, and as unsigned those of a negative one.
        positive, negative = (int(result.view(f"{kind}{info.size}").max(initial=0)) for kind in "iu")
        is_finite = max(positive, negative - info.sign) < info.first_special
        return (result.data, is_finite) if is_finite or np.isinf(values[~np.isfinite(rounded)]).all() else None
