"""Combining fine-tunes into one model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.merging import model_view, prepared_merge
from ckptlab.basics.options import checked
from ckptlab.engine.jobs import JobResult, Measuring
from ckptlab.errors import CkptlabError
from ckptlab.pipeline.merge import merge_options
from ckptlab.storage.folders import PathLike
from ckptlab.storage.sinks.outputs import Output
from ckptlab.transforms.combine import METHODS, OPTIONS
from ckptlab.transforms.combine.combination import Combination
from ckptlab.transforms.combine.inputs import APPLIED, prepared_inputs


def combine(
    models: Iterable[Checkpoint | PathLike],
    out: PathLike,
    method: str = "linear",
    *,
    base: Checkpoint | PathLike | None = None,
    weights: Iterable[float] | str | None = None,
    t: float | None = None,
    density: float | None = None,
    seed: int | None = None,
    scale: float | None = None,
    normalize: bool | None = None,
    **options: Any,
) -> JobResult:
    """Combine models of one architecture, in any mix of layouts, formats and namings, into the new folder `out`.

    Each model is a path, a URL, a Hub id or an open checkpoint. `method` is "linear", with `weights`; "slerp", with
    `t`; or "task_arithmetic", "ties", "dare_linear" or "dare_ties", which add each model's changes to `base`, by its
    weight. The last three keep a share `density` of the changes, and DARE draws them by `seed`. `scale` multiplies the
    combined changes, and `normalize` divides by the sum of the weights.

    A setting that the method does not take is refused. Arithmetic is in fp32, and is rounded once.
    The other `options` are those of `Checkpoint.merge`.
    """
    given = {name: value for name, value in locals().items() if name not in ("models", "out", "options")}
    return Combining(models, out, given | options).run()


class Combining:
    """A combination that is laid out. Making one refuses what does not fit, and reads only headers."""

    def __init__(self, models: Iterable[Checkpoint | PathLike], out: PathLike, given: Mapping[str, Any]) -> None:
        listed = list(models) if isinstance(models, Iterable) and not isinstance(models, str | os.PathLike) else []
        if not listed:
            raise CkptlabError(f"There is no list of models to combine into {out}. Give their paths in a list.", out)
        options = dict(given)
        settings = checked(OPTIONS, {one.name: options.pop(one.name, None) for one in OPTIONS}, None)
        self._method = method = METHODS[settings.pop("method")](len(listed), settings)

        stored = Output(out, storage_options=options.get("storage_options"))
        views = [model_view(one, "models", stored) for one in listed]
        for name in (name for name in ("base", "like") if options.get(name) is not None):
            options[name] = model_view(options[name], name, stored)
        declared = merge_options()
        values = checked(declared, {one.name: options.get(one.name) for one in declared}, None)
        self._combination = Combination(prepared_inputs(views, method, values), method)

        applied = {name: options.pop(name) for name in APPLIED if options.get(name) is not None}
        recorded = {"base": applied["base"].path} if "base" in applied else {}
        recorded |= {name: values[name] for name in applied if name not in ("base", "adapter_config") and values[name]}
        self._view = self._combination.view().recording(
            method.name, [one.path for one in views], **method.settings, **recorded
        )
        self.merge, self.output, self.job = prepared_merge(self._view, out, **options)

    def run(self) -> JobResult:
        combination, passes = self._combination, self._method.passes
        view = self._view.assuming(combination.counters(self._view, self.job))
        merge = self.merge.of(view) if view.assumptions != self._view.assumptions else self.merge
        measuring = Measuring(passes, lambda made: merge.of(combination.measured(view, made)).files)
        return merge.run(self.output, self.job, measuring if passes else None)
