"""From the arguments of `Checkpoint.merge` to a job. Averages and combinations go the same way."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ckptlab.analysis import checks
from ckptlab.api.inventory import Inventory
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabWarning
from ckptlab.formats.named_model import read_model
from ckptlab.pipeline.merge import Merge, merge_options
from ckptlab.storage.folders import PathLike
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.urls import is_url
from ckptlab.transforms import MODEL
from ckptlab.view.view import View


def merge_view(view: View, out: PathLike, **options: Any) -> JobResult:
    """Merge any view. The arguments are those of `Checkpoint.merge`."""
    merge, output, job = prepared_merge(view, out, **options)
    return merge.run(output, job)


def prepared_merge(
    view: View,
    out: PathLike,
    overwrite: bool = False,
    sync: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Merge, Output, JobOptions]:
    """Sort the arguments of `merge_view`, and lay the merge out. Only headers are read."""
    output = Output(out, overwrite, sync, storage_options, view.index.store)
    job = JobOptions(**{one.name: options.pop(one.name) for one in fields(JobOptions) if one.name in options})
    models = {
        one.name: model_view(options[one.name], one.name, output)
        for one in merge_options()
        if one.kind is MODEL and options.get(one.name) is not None
    }
    options |= models
    for source in (*view.sources, *(model.index for model in models.values())):
        checks.require_sound(source)
    is_export = options.get("format") == "hf" or "like" in models
    if not is_export:  # an export is checked against its own config, which the user may give
        for finding in checks.model_findings(view.index):
            if finding.severity == "error":
                warnings.warn(finding.message, CkptlabWarning, stacklevel=3)
    return Merge(view, options), output, job


def model_view(given: View | Inventory | PathLike, option: str, output: Output) -> View:
    """Return the view of the model that an option names: an open checkpoint, a path, a URL or a Hub id."""
    if isinstance(given, View):
        return given
    if isinstance(given, Inventory):
        return given._view
    return View.of(read_model(given, option, output.options_for(given) if is_url(given) else None))
