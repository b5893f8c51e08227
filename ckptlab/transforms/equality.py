"""Comparing two tensors' values while a view is made, as for a tied weight that was saved twice."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.view.expressions import Expression, narrow
from ckptlab.view.view import View

PROBES, PROBED_ROWS = 8, 4


def are_equal(a: Expression, b: Expression, view: View) -> bool:
    """Say whether two tensors are equal in every element."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and _all_agree([(a, b)], view)


def are_copies(a: Expression, b: Expression, view: View) -> bool:
    """Say whether two tensors are one tied weight, by rows from all over them. FSDP saves a tie as two."""
    if a == b or (a.shape, a.dtype) != (b.shape, b.dtype) or not a.shape:
        return a == b
    rows = min(PROBED_ROWS, a.shape[0])
    starts = {(a.shape[0] - rows) * probe // (PROBES - 1) for probe in range(PROBES)}
    return _all_agree([(narrow(a, 0, start, rows), narrow(b, 0, start, rows)) for start in starts], view)


def _all_agree(pairs: Iterable[tuple[Expression, Expression]], view: View) -> bool:
    scans = [
        Scan(np.array_equal, (a, b), raw=True) if a.is_copy and b.is_copy else Scan(_equal, (a, b)) for a, b in pairs
    ]
    chunks = list(run_scans("Comparing", scans, view.files, JobOptions("cpu", progress=False)))
    return all(chunk.result for chunk in chunks)


def _equal(a: Any, b: Any) -> Any:
    return (a == b).all()
