"""Memory that a worker uses again and again: fresh pages, and slices larger than the cache, halve its speed."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ckptlab.engine.gather import Gather

SLICE_BYTES = 2**20

_local = threading.local()


def filled(gathers: Sequence[Gather]) -> list[NDArray[np.uint8]]:
    """The bytes of each, in buffers that this thread's next call fills again."""
    buffers: dict[int, NDArray[np.uint8]] = vars(_local).setdefault("buffers", {})
    for slot, gather in enumerate(gathers):
        if slot not in buffers or len(buffers[slot]) < gather.nbytes:
            buffers[slot] = np.empty(gather.nbytes, np.uint8)
        gather.fill(buffers[slot][: gather.nbytes])
    return [buffers[slot][: gather.nbytes] for slot, gather in enumerate(gathers)]
