"""Race two Dask workers against two threads, once the cluster is up; and measure what a task costs the client.

The scheduler runs in this process, so its time counts as the client's.
"""

import os
import pickle
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path
from typing import Any

from distributed import Client, LocalCluster
from harness import arguments, machine, synthetic_zero

import ckptlab
from ckptlab.engine.journal import digest
from ckptlab.engine.tasks import tasks_of
from ckptlab.formats.writers import writer_for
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


def time_sending(client: Client, count: int = 1000) -> None:
    executor, started = client.get_executor(pure=False), time.process_time()
    for _ in range(count // 8):
        wait([executor.submit(int) for _ in range(8)])
    print(f"{(time.process_time() - started) / count * 1e3:.2f} ms to send a batch through the scheduler")


def time_planning(hollow: Path) -> None:
    """All that the client does for a task but to send it. The job itself would need terabytes of disk."""
    plan = ckptlab.open(hollow).reshape(dp=768)
    index, started = plan._index, time.process_time()
    files = list(writer_for(index, None)[1].files(View.of(index), plan._plan))
    print(f"\nThe hollow 1T from 1,024 ranks to 768: {time.process_time() - started:.1f} s to lay out its files")
    print(f"They have {sum(file.nbytes for file in files) / 1e12:.1f} TB")
    size, count, started = 0, 0, time.process_time()
    for task in (task for file in islice(files, 0, None, 61) for task in tasks_of(file)):
        pickle.dumps(task), digest(task)
        size, count = size + task.nbytes, count + 1
    each = (time.process_time() - started) / count
    print(f"{each * 1e3:.2f} ms to make, pickle and journal a task of {size / count / 2**20:.1f} MiB")


def main() -> None:
    args = arguments(__doc__).parse_args()
    print(machine())
    warnings.simplefilter("ignore", ckptlab.CkptlabWarning)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source = synthetic_zero(Path(scratch, "source"), "--stage", 3)
        ckptlab.open(source).merge(Path(scratch, "other"), "bf16", progress=False)  # every tensor differs
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, local_directory=scratch, **LOOPBACK)
        with cluster, Client(cluster) as client:
            race_jobs(source, Path(scratch, "out"), client, args.rounds)
            time_sending(client)
        time_planning(synthetic_zero(Path(scratch, "hollow"), "--stage", 3, "--dp", 1024, "--size", "1t", "--hollow"))


if __name__ == "__main__":
    main()
