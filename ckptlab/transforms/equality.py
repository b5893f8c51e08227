"""Comparing two tensors' values while a view is made, as for a tied weight that was saved twice."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.storage.files import File
from ckptlab.view.expressions import Expression, narrow
from ckptlab.view.view import View

PROBES, PROBED_ROWS = 8, 4


def are_equal(a: Expression, b: Expression, view: View) -> bool:
    """Say whether two tensors are equal in every element."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and _all_agree(((a, b),), tuple(view.files))


def are_copies(a: Expression, b: Expression, view: View) -> bool:
    """Say whether two tensors are one tied weight, which FSDP saves as two.

    A few rows tell most untied pairs apart. The rest are read whole, as a run may have trained only its new tokens.
    """
    if a == b or (a.shape, a.dtype) != (b.shape, b.dtype) or not a.shape:
        return a == b
    rows = min(PROBED_ROWS, a.shape[0])
    starts = {(a.shape[0] - rows) * probe // (PROBES - 1) for probe in range(PROBES)}
    probes = tuple((narrow(a, 0, start, rows), narrow(b, 0, start, rows)) for start in starts)
    return _all_agree(probes, tuple(view.files)) and are_equal(a, b, view)


@functools.lru_cache(4)  # the explorer lays a merge out anew with each change to its form
def _all_agree(pairs: tuple[tuple[Expression, Expression], ...], files: tuple[File, ...]) -> bool:
    scans = [
        Scan(np.array_equal, (a, b), raw=True) if a.is_copy and b.is_copy else Scan(_equal, (a, b)) for a, b in pairs
    ]
    chunks = list(run_scans("Comparing", scans, files, JobOptions("cpu", progress=False)))
    return all(chunk.result for chunk in chunks)


def _equal(a: Any, b: Any) -> Any:
    return (a == b).all()
