"""How a job is to run, whatever it does."""

from __future__ import annotations

import threading
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from ckptlab.basics.options import check_fields, kind, option
from ckptlab.basics.progress import Progress
from ckptlab.engine.devices import DEVICE
from ckptlab.errors import CancelledError

PROGRESS = kind("True, False or a function", lambda value: callable(value) or value in (True, False), None)
EVENT = kind("a threading.Event", lambda value: hasattr(value, "is_set"), None)
EXECUTOR = kind(
    "a distributed.Client or a concurrent.futures.Executor",
    lambda value: isinstance(value, Executor) or (hasattr(value, "gather") and hasattr(value, "nthreads")),
    None,
    metavar="ADDRESS",
)


@dataclass(frozen=True)
class JobOptions:
    device: Any = option(DEVICE, "Where arithmetic runs: `auto`, `cpu`, `cuda`, `cuda:N` or `cuda:0,cuda:1`.", "auto")
    progress: bool | Progress = option(PROGRESS, "A bar, none, or a function of the bytes done and in all.", True)
    cancel: threading.Event | None = option(EVENT, "A `threading.Event`. Setting it stops the job, with no output.")
    executor: Any = option(EXECUTOR, "Run on a Dask cluster's workers, or on another executor.", flag="--scheduler")

    def __post_init__(self) -> None:
        check_fields(self)

    def stop_if_cancelled(self, what: str, out: object = None) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError(f"{what} was cancelled." + (f" Nothing was written to {out}." if out else ""))
