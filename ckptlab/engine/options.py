"""How a job is to run, whatever it does."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from ckptlab.basics.progress import Progress
from ckptlab.errors import CancelledError


@dataclass(frozen=True)
class JobOptions:
    device: Any = "auto"
    progress: bool | Progress = True
    cancel: threading.Event | None = None
    executor: Any = None

    def stop_if_cancelled(self, what: str, out: object = None) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError(f"{what} was cancelled." + (f" Nothing was written to {out}." if out else ""))
