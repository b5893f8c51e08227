"""Where tasks run: on our own threads, on a `concurrent.futures.Executor`, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ckptlab.errors import CkptlabError
from ckptlab.storage.urls import without_secrets

R = TypeVar("R")
MAX_THREADS = 8
POLL_SECONDS = 0.1
QUIET_SECONDS = 30  # the longest that a stopped job waits for a cluster's running tasks


def threads(remote: bool = False) -> int:
    """Return how many threads to use. Those that wait for a network need no core of their own."""
    return MAX_THREADS if remote else min(MAX_THREADS, max(2, os.cpu_count() or 1))


class Workers:
    """Our own threads."""

    are_ours = True

    def __init__(self, count: int) -> None:
        self.count = count

    @contextlib.contextmanager
    def executor(self) -> Iterator[Executor]:
        with ThreadPoolExecutor(self.count, "ckptlab") as pool:
            yield pool

    def on_each(self, call: Callable[[], R]) -> dict[str, R]:
        """Run the call on each worker, and return the results by the workers' names."""
        return {}

    def packed(self, call: Callable[[], R]) -> Callable[[], R]:
        """Return the call in the form that is cheapest to submit."""
        return call

    def wait_until_quiet(self, is_busy: Callable[[], bool]) -> None:
        """Wait for the tasks that still run though their futures were cancelled."""


class _Lent(Workers):
    are_ours = False

    def __init__(self, executor: Executor, count: int | None = None) -> None:
        super().__init__(count or getattr(executor, "_max_workers", None) or threads())
        self._executor = executor

    @contextlib.contextmanager
    def executor(self) -> Iterator[Executor]:
        yield self._executor

    def on_each(self, call: Callable[[], R]) -> dict[str, R]:
        """Submit a call for each worker. One that happens to get none fails at its first task instead."""
        futures = [self._executor.submit(call) for _ in range(self.count)]
        return {"of the executor": next(filter(None, results := [f.result() for f in futures]), results[0])}


class _DaskExecutor(Executor):
    """A Dask client as an executor. Dask's own fails a task whose worker dies while its result is being fetched."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit(self, call: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        import asyncio

        async def result(task: Any) -> Any:
            try:
                # The client joins the fetches of all its users, so cancelling ours must not reach it.
                return await asyncio.shield(self._client.gather(task, asynchronous=True))
            finally:
                task.release()  # which also withdraws a task that has not run

        task = self._client.submit(call, *args, pure=False, **kwargs)
        return asyncio.run_coroutine_threadsafe(result(task), self._client.loop.asyncio_loop)


class _Cluster(_Lent):
    def __init__(self, client: Any) -> None:
        if not (count := sum(client.nthreads().values())):
            raise CkptlabError("The Dask cluster has no workers. Start some, or wait until they have joined.")
        super().__init__(_DaskExecutor(client), count)
        self._client = client

    def on_each(self, call: Callable[[], R]) -> dict[str, R]:
        """Pass over a worker whose connection is lost, since Dask gives its tasks to the others."""
        results = self._client.run(_call, call, on_error="return")
        for error in (one for one in results.values() if isinstance(one, Exception) and not isinstance(one, OSError)):
            raise error
        return {worker: result for worker, result in results.items() if not isinstance(result, OSError)}

    def packed(self, call: Callable[[], R]) -> Callable[[], R]:
        """Pickle it here, or the scheduler would unpickle every task and pickle it again."""
        from distributed.protocol.pickle import dumps

        return functools.partial(_call_pickled, dumps(call))

    def wait_until_quiet(self, is_busy: Callable[[], bool]) -> None:
        deadline = time.monotonic() + QUIET_SECONDS
        with contextlib.suppress(Exception):  # a cluster that is gone runs nothing
            while any(self.on_each(is_busy).values()) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def _call(call: Callable[[], R]) -> R:
    return call()


def _call_pickled(call: bytes) -> Any:
    return pickle.loads(call)()


def workers_of(executor: Any, remote: bool) -> Workers:
    if executor is None:
        return Workers(threads(remote))
    if isinstance(executor, Executor):
        return _Lent(executor)
    with executor_errors():
        return _Cluster(executor)


@contextlib.contextmanager
def executor_errors() -> Iterator[None]:
    try:
        yield
    except CkptlabError:
        raise
    except Exception as error:
        raise CkptlabError(
            f"The executor failed ({type(error).__name__}: {without_secrets(str(error))[:300]}). See that its workers "
            "are running, and have this version of ckptlab and enough memory."
        ) from error


def aside(work: Callable[[], R]) -> Future[R]:
    """Start a call on a thread of its own, which nobody has to wait for."""
    future = Future[R]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="ckptlab-aside", daemon=True).start()
    return future
