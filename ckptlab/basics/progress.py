"""Progress bars, in a terminal or a notebook. tqdm is imported only when a bar is due."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Progress = Callable[[int, int], None]  # bytes done, bytes in all
PATIENCE_SECONDS = 2.0


def _bar(**options: Any) -> Any:
    from tqdm.auto import tqdm

    return tqdm(**options)


def slow_loop(items: Sequence[T], what: str) -> Iterator[T]:
    """Yield `items`, with a bar once the loop has run long enough to be wondered about."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > deadline:
            yield from _bar(iterable=items[done:], desc=what, initial=done, total=len(items), unit="file", leave=False)
            return
        yield item


@contextlib.contextmanager
def reporting(progress: bool | Progress, what: str, total: int, initial: int = 0) -> Iterator[Progress]:
    """Give what a job reports to: the caller's own function, a bar for True, or nothing for False."""
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        with _bar(desc=what, total=total, initial=initial, unit="B", unit_scale=True) as bar:
            yield lambda done, total: bar.update(done - bar.n)
