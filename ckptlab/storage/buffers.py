"""Memory that a worker uses again and again: fresh pages, and slices larger than the cache, halve its speed."""

from __future__ import annotations

import threading
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

_local = threading.local()


def reused(purpose: Hashable, nbytes: int) -> NDArray[np.uint8]:
    """Return a buffer. This thread's next call for the same purpose gives the same memory."""
    buffers: dict[Hashable, NDArray[np.uint8]] = vars(_local).setdefault("buffers", {})
    if purpose not in buffers or len(buffers[purpose]) < nbytes:
        buffers[purpose] = np.empty(max(nbytes, 2 * len(buffers.get(purpose, ()))), np.uint8)  # unused pages are free
    return buffers[purpose][:nbytes]
