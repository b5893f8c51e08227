"""Handing a job's tasks to workers, and taking their results in order. Every job goes through here."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from ckptlab.basics.limits import current_limits
from ckptlab.engine.devices import Choice, Device
from ckptlab.engine.executors import POLL_SECONDS, executor_errors, workers_of
from ckptlab.engine.options import JobOptions
from ckptlab.engine.sharing import Delivery, NotDeliveredError, Shared
from ckptlab.engine.worker import Deferred, Outcome, Work, WorkerContext, at_hand, made
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.storage.files import File
from ckptlab.view.reads import ReadPlan

BATCHES_AHEAD = 4  # for each worker: one slow batch does not idle the others
BATCHES_EACH, MOST_BATCH_BYTES = 8, 8 * 2**30  # on an executor, where sending one costs milliseconds
MOST_FILES_TRIED = 64


T = TypeVar("T")
W = TypeVar("W", bound=Work | Deferred)


def batches(items: Iterable[T], limit: int, size: Callable[[T], int] = attrgetter("nbytes")) -> Iterator[tuple[T, ...]]:
    """Group items into batches of at most `limit` bytes. A larger item is a batch by itself."""
    batch, held = list[T](), 0
    for item in items:
        nbytes = size(item)
        if batch and held + nbytes > limit:
            yield tuple(batch)
            batch, held = [], 0
        batch.append(item)
        held += nbytes
    if batch:
        yield tuple(batch)


class Bundle(NamedTuple):
    """Small pieces of work as one, so that what they read is fetched together."""

    parts: tuple[Any, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def reads(self) -> Iterator[ReadPlan]:
        return (read for part in self.parts for read in part.reads)

    @property
    def has_arithmetic(self) -> bool:
        return any(part.has_arithmetic for part in self.parts)

    def run(self, device: Device) -> list[Any]:
        with at_hand(self.reads):
            return [part.run(device) for part in self.parts]


class _Sealed:
    """A call that Dask does not look into: it would walk every tuple of every task."""

    def __init__(self, call: Callable[[], Any], deliveries: Sequence[Delivery] = ()) -> None:
        self._call, self._deliveries, self.__name__ = call, deliveries, "ckptlab"

    def __call__(self) -> Any:
        for delivery in self._deliveries:
            delivery.hand_over()
        return self._call()


class Scheduler:
    """The workers of one job, which reads `sources` and handles about `nbytes`."""

    def __init__(self, options: JobOptions, sources: Sequence[File], nbytes: int, remote_output: bool = False) -> None:
        self._context, self._sources = WorkerContext(options.device, nbytes, current_limits()), sources
        self._workers = workers_of(options.executor, remote_output or not all(file.is_local for file in sources))
        share = min(MOST_BATCH_BYTES, nbytes // (BATCHES_EACH * self._workers.count))
        self._batch_bytes = 0 if self._workers.are_ours else share
        self._choices: dict[Choice, None] = {}
        self._deliveries: list[Delivery] = []
        self._errors = contextlib.nullcontext if self._workers.are_ours else executor_errors
        self.wanted = self._context.device.wanted
        self.read: set[File] = set()  # by the tasks so far
        if self._workers.are_ours:
            self._context.device.require_present()

    @property
    def choice(self) -> Choice:
        """Where the arithmetic ran, on all the workers, and why."""
        chosen = [choice for choice in self._choices if choice != Choice()] or [Choice()]
        chosen = chosen[-1:] if self._workers.are_ours else chosen
        names = dict.fromkeys(name for choice in chosen for name in choice.names)
        return Choice(tuple(names), "; ".join(dict.fromkeys(choice.reason for choice in chosen)))

    def require_access(self, witness: Callable[[], None] | None = None) -> None:
        """Have each worker try its device, files from all over the source, and the output's `witness`."""
        tried = self._sources[:: len(self._sources) // MOST_FILES_TRIED + 1]
        with self._errors():
            objections = self._workers.on_each(_Sealed(partial(self._context.objection, tried, witness)))
        for worker, objection in objections.items():
            if objection:
                advice = "Give every worker the same paths, credentials and devices, or drop the executor."
                raise CkptlabError(f"The worker {worker} {objection}. {advice}")

    def share(self, value: T) -> Shared[T]:
        """Send a value to every worker. One that is missed, or joins later, is sent it with the batch that it fails."""
        self._deliveries.append(Delivery(shared := Shared(value)))
        with self._errors():
            self._workers.on_each(_Sealed(bool, self._deliveries))
        return shared

    def results(self, pending: Iterable[W]) -> Generator[list[tuple[W, Any]], None, None]:
        """Yield the tasks that have finished, in order and with their results, at least ten times a second.

        Once it is closed no task runs, so the output may go.
        """
        waiting = batches(pending, self._batch_bytes)
        running = deque[tuple[tuple[W, ...], Future[Outcome]]]()
        with self._workers.executor() as executor:
            try:
                yield []
                while True:
                    for batch in islice(waiting, BATCHES_AHEAD * self._workers.count - len(running)):
                        running.append((batch, self._submit(executor, batch)))
                    if not running:
                        return
                    batch, future = running[0]
                    if not wait([future], POLL_SECONDS).done:
                        yield []
                    elif (results := self._results_of(future)) is None:
                        running[0] = batch, self._submit(executor, batch, self._deliveries)
                    else:
                        running.popleft()
                        yield list(zip(batch, results, strict=True))
            finally:
                if running:
                    self._stop([future for _, future in running])

    def _submit(
        self, executor: Executor, batch: Sequence[Work | Deferred], deliveries: Sequence[Delivery] = ()
    ) -> Future[Outcome]:
        if self._workers.are_ours:
            batch = tasks = [made(task) for task in batch]
            if any(task.has_arithmetic for task in tasks):
                self._context.device.start()  # on this thread, where Ctrl-C can stop torch's import
        with self._errors():
            return executor.submit(_Sealed(self._workers.packed(partial(self._context.run, batch)), deliveries))

    def _results_of(self, future: Future[Outcome]) -> list[Any] | None:
        """Return None if the batch must be sent again, with what is shared."""
        with self._errors():
            results, choice, read, error = future.result()
        if isinstance(error, NotDeliveredError):
            return None
        if error:
            raise error
        if choice.is_fallback and choice not in self._choices:
            warnings.warn(f"The job goes on with the CPU, as {choice.reason}.", CkptlabWarning, stacklevel=1)
        self._choices[choice] = None
        self.read |= read
        return results

    def _stop(self, futures: Sequence[Future[Outcome]]) -> None:
        self._context.close()
        wait([future for future in futures if not future.cancel()])
        self._workers.wait_until_quiet(_Sealed(self._context.close))
