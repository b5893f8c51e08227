"""The method `slerp`: a point on the arc from one model's tensor to the other's."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckptlab.engine.passes import Passes, Statistic
from ckptlab.engine.scan import ChunkResult, Scan
from ckptlab.errors import CkptlabError
from ckptlab.transforms.combine.linear import weighted_sum
from ckptlab.transforms.combine.method import Method, Terms
from ckptlab.view.expressions import Expression, either_library

# Both are mergekit's.
PARALLEL = 0.9995  # beyond this cosine, of either sign, the arc gives way to a straight line
LEAST_NORM = 1e-8  # a shorter tensor has no direction

ROW = 8192  # OpenBLAS gives a longer dot product to its own threads, which fight the job's workers


class Slerp(Method):
    name = "slerp"
    defaults: Mapping[str, Any] = {"t": None}

    def __init__(self, models: int, given: Mapping[str, Any]) -> None:
        super().__init__(models, given)
        if models != 2:
            cause = f"The method slerp goes between two models, not {models}"
            raise CkptlabError(f"{cause}. Give two, or choose another method.", None, "method")
        if self.settings["t"] is None:
            raise CkptlabError("The method slerp needs t. Give t=0.5 for the middle of the arc.", None, "t")
        self.passes = int(0 < self.settings["t"] < 1)

    def measure(self, tensors: Sequence[Terms], passes: Passes) -> Sequence[Any]:
        return passes.run([Statistic(Scan(_products, terms, error_scale=max), _cosine) for terms in tensors])

    def combined(self, name: str, terms: Terms, dtype: str, measured: Any) -> Expression:
        weights = [1 - self.settings["t"], self.settings["t"]]
        if measured is not None and abs(measured) <= PARALLEL:
            angle = math.acos(measured)
            # Rounding hides the last digits of the sums, which depend on the device and on how tasks are cut.
            weights = [float(np.float32(math.sin(weight * angle) / math.sin(angle))) for weight in weights]
        return weighted_sum(terms, weights, dtype)


@either_library
def _products(first: Any, second: Any) -> Any:
    """Return a.a, b.b and a.b in fp64. Places that are not finite are left out, so that they spoil no others."""
    library: Any = np if isinstance(first, np.ndarray) else importlib.import_module("torch")
    a, b = (library.asarray(one, dtype=library.float64, device=one.device) for one in (first, second))
    products = library.stack([_dot(a, a), _dot(b, b), _dot(a, b)])
    if library.isfinite(products).all() or (finite := library.isfinite(a) & library.isfinite(b)).all():
        return products
    return _products(a[finite], b[finite])


def _dot(a: Any, b: Any) -> Any:
    if not isinstance(a, np.ndarray):
        return a.dot(b)
    whole = len(a) - len(a) % ROW
    return np.vecdot(a[:whole].reshape(-1, ROW), b[:whole].reshape(-1, ROW)).sum() + a[whole:].dot(b[whole:])


def _cosine(chunks: Iterator[ChunkResult]) -> float:
    *squares, product = np.sum([chunk.result.tolist() for chunk in chunks], axis=0).tolist()
    return float(product / math.prod(norm if norm > LEAST_NORM else 1 for norm in map(math.sqrt, squares)))
