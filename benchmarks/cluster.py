"""Race two Dask workers against two threads, once the cluster is up; and measure what a task costs the client.

The scheduler runs in this process, so its time counts as the client's.
"""

import os
import secrets
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, LocalCluster
from harness import arguments, machine, synthetic_zero

import ckptlab
from ckptlab.basics.limits import current_limits
from ckptlab.core.regions import spans
from ckptlab.engine.jobs import JobRunner, JobSpec
from ckptlab.engine.journal import Done
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scheduler import Scheduler
from ckptlab.engine.sharing import Shared
from ckptlab.engine.steps import Checksum
from ckptlab.engine.tasks import Plan, TaskRange
from ckptlab.formats.writers import writer_for
from ckptlab.storage.sinks import kernel
from ckptlab.storage.sinks.local import LocalSink
from ckptlab.storage.sinks.protected import Protected
from ckptlab.view.view import View

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
LOOPBACK |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
JOBS = {
    "merge": lambda ck, out, **how: ck.merge(out, sync=False, **how),
    "merge to bf16": lambda ck, out, **how: ck.merge(out, "bf16", sync=False, **how),
    "average": lambda ck, out, **how: ckptlab.average([ck, ck], out, sync=False, **how),
    "reshape, dp 4 to 3": lambda ck, out, **how: ck.reshape(dp=3).write(out, sync=False, **how),
    "deep check": lambda ck, out, **how: ck.check(deep=True, **how),
    "stats": lambda ck, out, **how: ck.stats(**how),
    "diff": lambda ck, out, **how: ckptlab.diff(ck, out.with_name("other"), **how),
}


def timed(job: str, source: Path, out: Path, executor: Any) -> tuple[float, float]:
    """Seconds on the clock, and of this process's processor time."""
    os.sync()
    shutil.rmtree(out, ignore_errors=True)
    ck, wall, own = ckptlab.open(source), time.perf_counter(), time.process_time()
    JOBS[job](ck, out, executor=executor, progress=False)
    return time.perf_counter() - wall, time.process_time() - own


def race_jobs(source: Path, out: Path, client: Client, rounds: int) -> None:
    print(f"{'':22}{'threads, s':>12}{'Dask, s':>10}{'ratio':>8}{'of the client, s':>18}")
    with ThreadPoolExecutor(2) as pool:
        threads = None if os.cpu_count() == 2 else pool  # our own are as many as the cores
        for job in JOBS:
            runs: dict[Any, list[tuple[float, float]]] = {threads: [], client: []}
            for number in range(rounds + 1):  # the first warms up, and neither always follows the other
                for executor in (threads, client)[:: (-1) ** number]:
                    runs[executor].append(timed(job, source, out, executor))
            (ours, _), (theirs, clients) = (map(statistics.median, zip(*r[1:], strict=True)) for r in runs.values())
            print(f"{job:22}{ours:12.2f}{theirs:10.2f}{theirs / ours:8.2f}{clients:18.2f}", flush=True)


class IdleSink(LocalSink):
    """Keeps a real journal, and makes no files: they would need terabytes of disk."""

    def begin(self) -> None:
        self._staging.mkdir()

    def put(self, name: str, offset: int, data: bytes) -> None:
        return


def time_a_trillion(hollow: Path, scratch: Path, client: Client) -> None:
    """Run the client's side of a whole reshape on the cluster. The workers answer each task without doing it."""

    def answer_at_once() -> None:
        class Answer(NamedTuple):
            shares: dict[Checksum, int]
            reads: tuple[()] = ()

            def run(self, device: object) -> Done:
                return Done(secrets.token_hex(16), kernel.boot_id(), self.shares, (), ())

        TaskRange.made = lambda task: Answer({Checksum(2**32, (64, 2**33)): task.number})

    client.run(answer_at_once)
    plan = ckptlab.open(hollow).reshape(dp=768)
    index, started = plan._index, time.process_time()
    files = list(writer_for(index, None)[1].files(View.of(index), plan._plan))
    total = sum(file.nbytes for file in files)
    print(f"\nThe hollow 1T from 1,024 ranks to 768: {time.process_time() - started:.1f} s to lay out its files")
    count = sum(-(-file.nbytes // current_limits().task_bytes) for file in files)
    print(f"They have {total / 1e12:.1f} TB, in {count:,} tasks")

    started, shared = time.process_time(), Shared(Plan(files, False))
    print(f"The plan has {len(shared.packed()) / 1e6:.1f} MB: {time.process_time() - started:.1f} s to pickle it")
    largest, started = max(range(len(files)), key=lambda at: files[at].nbytes), time.process_time()
    ranges = list(spans(0, files[largest].nbytes, current_limits().task_bytes))
    for start, stop in ranges:
        _ = TaskRange(shared, largest, 1, start, stop - start, None).made().digest
    print(f"{(time.process_time() - started) / len(ranges) * 1e3:.2f} ms of a worker's to make a task and its digest")

    options, sink = JobOptions(executor=client, progress=False), IdleSink(scratch / "idle", Protected(), sync=False)
    with sink.claimed():
        job = JobRunner(JobSpec("", files, index.sources), sink, Scheduler(options, index.sources, total), options)
        started = time.process_time()
        job.fill()
        seconds = time.process_time() - started
    each = seconds / count * 1e3
    print(f"{each:.3f} ms of the client's and the scheduler's for each task, the plan included: {seconds:.0f} s in all")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--no-jobs", action="store_true", help="only measure what a task costs")
    args = parser.parse_args()
    print(machine())
    warnings.simplefilter("ignore", ckptlab.CkptlabWarning)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, local_directory=scratch, **LOOPBACK)
        with cluster, Client(cluster) as client:
            if not args.no_jobs:
                source = synthetic_zero(Path(scratch, "source"), "--stage", 3)
                ckptlab.open(source).merge(Path(scratch, "other"), "bf16", progress=False)  # every tensor differs
                race_jobs(source, Path(scratch, "out"), client, args.rounds)
            hollow = synthetic_zero(Path(scratch, "hollow"), "--stage", 3, "--dp", 1024, "--size", "1t", "--hollow")
            time_a_trillion(hollow, Path(scratch), client)


if __name__ == "__main__":
    main()
