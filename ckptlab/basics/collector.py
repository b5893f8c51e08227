"""Pausing Python's collector of cycles, which scans all objects again and again while millions are being made."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause it for work that leaves few cycles behind. Other garbage is freed at once, as ever."""
    if was_running := gc.isenabled():  # otherwise a pause that another thread just ended would last for ever
        gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
