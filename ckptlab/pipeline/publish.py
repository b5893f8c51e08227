"""The one way from laid-out files to an output, for merges and reshapes alike."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptlab.basics.units import some
from ckptlab.engine.jobs import JobResult, JobSpec, Measuring, run_job
from ckptlab.engine.options import JobOptions
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabWarning
from ckptlab.formats.replacing import seals_among, stale_files
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks.base import Sink
from ckptlab.view.view import View


def publish(
    what: str,
    view: View,
    files: Sequence[OutputFile],
    assumptions: Sequence[str],
    sink: Sink,
    options: JobOptions,
    check: Callable[[Folder], None] | None = None,
    measuring: Measuring | None = None,
) -> JobResult:
    """Fill the files from `view`, and move them into place if `check` does not raise."""
    cautions: list[str] = []

    def warn(text: str) -> None:
        if text not in cautions:  # the folder is seen twice
            cautions.append(text)
            warnings.warn(text, CkptlabWarning, stacklevel=2)

    for source in view.sources:
        source.find_whole()
        source.require_true_ties()
    find_stale = functools.partial(stale_files, warn=warn)
    result = run_job(
        JobSpec(what, files, view.files, assumptions, check, seals_among(files), find_stale, measuring), sink, options
    )
    # A buffer may well hold an infinity, as an attention mask does.
    if non_finite := [name for name in result.non_finite if name not in view.index.training.buffers]:
        text = f"{sink.out} was written with NaN or infinity in {some(non_finite)}. Run a deep check of the source."
        warnings.warn(text, CkptlabWarning, stacklevel=4)
    read = set(view.files)  # one source may read what another leaves
    unused = dict.fromkeys(u.text for source in view.sources for u in source.unused if u.names or u.file not in read)
    return replace(result, non_finite=tuple(non_finite), unused=tuple(unused), cautions=tuple(cautions))
