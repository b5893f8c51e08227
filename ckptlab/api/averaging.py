"""The weighted mean of several checkpoints."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable
from typing import Any

from ckptlab.api.checkpoint import Checkpoint, open
from ckptlab.api.merging import merge_view
from ckptlab.basics.options import checked, literal
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import PathLike
from ckptlab.transforms.average import Average
from ckptlab.transforms.dequantize import dequantize
from ckptlab.transforms.select import STATES


def average(
    checkpoints: Iterable[Checkpoint | PathLike],
    out: PathLike,
    weights: Iterable[float] | str | None = None,
    dtype: Any = None,
    **options: Any,
) -> JobResult:
    """Write the weighted mean of several steps or runs of one model, in any mix of layouts and formats.

    Each is a path or an open checkpoint. `weights` are divided by their sum, and are equal by default. Sums are in
    fp32. `dtype` and the other options are those of `Checkpoint.merge`; `storage_options` serve every URL.
    """
    single = isinstance(checkpoints, str | os.PathLike) or not isinstance(checkpoints, Iterable)
    given = [] if single else list(checkpoints)
    if not given:
        raise CkptlabError(f"There is no list of checkpoints to average into {out}. Give their paths in a list.", out)
    shares = shares_of(weights, len(given))
    stored = options.get("storage_options")
    opened = [one if isinstance(one, Checkpoint) else open(one, storage_options=stored) for one in given]
    states = checked([STATES], {"states": options.get("states")}, out)["states"]
    mean = Average([dequantize(one._view, options) for one in opened], shares, states or ())
    view = mean.view(JobOptions(cancel=options.get("cancel"), executor=options.get("executor")))
    is_chosen = dtype is not None or options.get("like") is not None
    return merge_view(view, out, dtype=dtype if is_chosen else mean.common_dtype(), **options)


def shares_of(weights: Iterable[Any] | None, count: int) -> list[float]:
    if isinstance(weights, str):
        weights = [literal(word) for word in weights.replace(",", " ").split()]
    given: list[Any] = [1.0] * count if weights is None else list(weights) if isinstance(weights, Iterable) else []
    if len(given) != count or not all(isinstance(weight, numbers.Real) and float(weight) >= 0 for weight in given):
        advice = f"Give a number from 0 for each of {count} checkpoints."
        raise CkptlabError(f"The weights {weights!r} do not fit. {advice}", None, "weights")
    total = sum(map(float, given))
    if not 0 < total < math.inf:
        raise CkptlabError(f"The weights {given!r} add up to {total}. Give finite numbers, not all 0.", None, "weights")
    return [float(weight) / total for weight in given]
