"""Jobs on a local Dask cluster and on other executors: the same results as on threads, even if a worker is killed."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from unittest import mock

import dask
import forks
import pandas as pd
import pytest
import torch
from cases import case, contents
from distributed import Client, LocalCluster
from distributed.exceptions import WorkerStartTimeoutError
from sweeps import sweep

import ckptlab
from ckptlab import CkptlabError
from ckptlab.basics.limits import current_limits
from ckptlab.cli import main
from ckptlab.engine import executors, sharing
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scheduler import Scheduler
from ckptlab.errors import CancelledError
from ckptlab.storage.sinks import kernel

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

RUN = case("ds-run-three-tags")


def history(ck, other, out, **how):
    with mock.patch("ckptlab.api.series.spot_check", return_value=None):  # opening makes it, with no executor
        opened = ckptlab.open_run(os.path.dirname(ck.path))
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(out)):  # so that every step is read
        return opened.history(**how)


JOBS = {
    "merge": lambda ck, other, out, **how: ck.merge(out, "bf16", **how),
    "reshape": lambda ck, other, out, **how: ck.reshape(dp=3).write(out, verify=True, **how),
    "average": lambda ck, other, out, **how: ckptlab.average([ck, other], out, [1, 2], **how),
    "combine": lambda ck, other, out, **how: ckptlab.combine([ck], out, "ties", base=other, density=0.3, **how),
    "check": lambda ck, other, out, **how: ck.check(deep=True, **how),
    "stats": lambda ck, other, out, **how: ck.stats(**how),
    "diff": lambda ck, other, out, **how: ckptlab.diff(ck, other, **how),
    "history": history,
}


@pytest.fixture(autouse=True)
def small_tasks(set_limits):
    set_limits(task_bytes=4000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    quiet = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    quiet |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    folder = str(tmp_path_factory.mktemp("dask"))
    settings = {"multiprocessing-method": forks.context().get_start_method(), "profile.enabled": False}
    with (
        dask.config.set({f"distributed.worker.{key}": value for key, value in settings.items()}),
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=folder, **quiet) as started,
    ):
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as connected:
        try:
            connected.wait_for_workers(2, timeout=30)
        except WorkerStartTimeoutError:  # now and then Dask does not replace a worker that a test has killed
            for count in (0, 2):
                cluster.scale(count)
                cluster.sync(cluster._correct_state)
            connected.wait_for_workers(2, timeout=120)
        yield connected


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With a NaN, for the deep check to find."""
    copy = RUN.copy(tmp_path_factory.mktemp("source"))
    path = copy.file("global_step10/*pp_rank_1_*optim*")
    moment = RUN.open().state_dict("exp_avg")
    data = path.read_bytes()
    found = next(raw for one in moment.values() if (raw := one.flatten()[-4:].numpy().tobytes()) in data and any(raw))
    path.write_bytes(data.replace(found, torch.full((4,), torch.nan).numpy().tobytes(), 1))
    return copy


def run(job, source, out, **how):
    return JOBS[job](source.open(), source.open(tag="global_step2"), out, **{"progress": False} | how)


def assert_equal(got, want):
    if isinstance(want, pd.DataFrame):
        assert len(want)
        pd.testing.assert_frame_equal(got, want, check_exact=True)
    else:
        assert contents(got.path) == contents(want.path)
        assert (got.bytes, got.device, got.device_reason) == (want.bytes, want.device, want.device_reason)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_on_dask_equals_one_on_threads_and_reads_nothing_here(client, source, tmp_path, monkeypatch, job):
    want, seen = run(job, source, tmp_path / "threads"), []
    monkeypatch.setattr("ckptlab.engine.worker.fetched", None)  # in this process alone, so that no task can run in it
    assert_equal(run(job, source, tmp_path / "dask", executor=client, progress=lambda *now: seen.append(now)), want)
    assert seen[-1][0] == seen[-1][1] > seen[0][0]


def test_a_task_runs_under_the_limits_of_its_job_wherever_it_runs(client):
    class Asking:  # local, so that it is sent by value
        nbytes, reads, has_arithmetic = 1, (), False

        def run(self, device):
            return current_limits().slice_bytes

    for executor, size in [(None, 123), (client, 456), (client, 789)]:
        with ckptlab.limits(slice_bytes=size):
            scheduler = Scheduler(JobOptions("cpu", executor=executor), [], 1)
        assert [result for done in scheduler.results([Asking()]) for _, result in done] == [size]


def test_a_result_that_is_reported_lost_once_it_has_been_fetched_still_counts(client, tmp_path, monkeypatch):
    """The scheduler says so when a worker dies just after it has answered."""
    gather = client._gather

    async def gather_and_lose(futures, *args, **kwargs):
        results = await gather(futures, *args, **kwargs)
        for future in futures if isinstance(futures, list) else [futures]:
            future._state.lose()
        return results

    monkeypatch.setattr(client, "_gather", gather_and_lose)
    assert_equal(run("merge", RUN, tmp_path / "dask", executor=client), run("merge", RUN, tmp_path / "threads"))


@pytest.mark.parametrize("job", sweep(JOBS, ["reshape", "combine", "check"]))
def test_a_worker_that_is_killed_midway_changes_nothing(client, source, tmp_path, job):
    victims = list(client.run(os.getpid).values())[:1]

    def kill(done, total):
        if done and victims:
            assert done < total
            os.kill(victims.pop(), signal.SIGKILL)

    got = run(job, source, tmp_path / "dask", executor=client, progress=kill)
    assert victims == []
    assert_equal(got, run(job, source, tmp_path / "threads"))


@pytest.mark.parametrize("job", ["merge", "reshape"])
def test_workers_read_and_write_s3_themselves(client, s3, tmp_path, job):
    JOBS[job](s3.open(RUN), None, f"{s3.url}/out", executor=client, progress=False)
    assert s3.contents("out") == contents(run(job, RUN, tmp_path / "out").path)


class Twice(ThreadPoolExecutor):
    """Sends each call as to another process, runs it twice, and notes how much went each way."""

    def __init__(self):
        super().__init__(2)
        self.sizes = []

    def submit(self, call):
        sent = pickle.dumps(call)

        def twice():
            answer = [pickle.dumps(pickle.loads(sent)()) for _ in range(2)][-1]
            self.sizes.append(len(sent) + len(answer))
            return pickle.loads(answer)

        return super().submit(twice)


@pytest.mark.parametrize("job", JOBS)
def test_tasks_may_run_twice(source, tmp_path, job):
    with Twice() as executor:
        assert_equal(run(job, source, tmp_path / "twice", executor=executor), run(job, source, tmp_path / "once"))


class Forgetful(Twice):
    """Each call finds a worker that has just joined."""

    def submit(self, call):
        sharing._shared_here.cache_clear()
        (future := super().submit(call)).exception()
        return future


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("ds-zero3-buffers-dp3", "deepspeed"),
        ("ds-zero3-buffers-dp3", "universal"),
        ("dcp-fsdp2-dp2-tp2", "dcp"),
        ("megatron-dist-tp2-pp2-tied-distopt", "megatron-dist"),
        ("megatron-dist-tp2-pp2-tied-distopt", "megatron-legacy"),
    ],
)
def test_the_plan_of_each_writer_reaches_a_worker_that_joins_late(tmp_path, set_limits, name, format):
    set_limits(task_bytes=2**16)
    write = partial(case(name).open().reshape().write, format=format, progress=False, sync=False)
    with Forgetful() as executor:
        assert_equal(write(tmp_path / "late", executor=executor), write(tmp_path / "threads"))


@pytest.mark.parametrize("as_executor", [False, True])
def test_the_plan_passes_through_dasks_scheduler_to_workers_that_lack_it(client, tmp_path, monkeypatch, as_executor):
    for kind in (executors._Lent, executors._Cluster):
        monkeypatch.setattr(kind, "on_each", lambda *_: {})
    got = run("merge", RUN, tmp_path / "dask", executor=client.get_executor(pure=False) if as_executor else client)
    assert_equal(got, run("merge", RUN, tmp_path / "threads"))


def test_the_client_makes_no_steps_for_a_job_on_dask(client, tmp_path, monkeypatch):
    want = run("reshape", RUN, tmp_path / "threads")
    monkeypatch.setattr("ckptlab.engine.tasks.Layout", None)  # in this process alone
    assert_equal(run("reshape", RUN, tmp_path / "dask", executor=client), want)


@pytest.mark.parametrize("job", [job for job in JOBS if job not in ("reshape", "combine", "history")])
def test_tasks_go_in_batches_and_carry_no_tensor_data(tmp_path, set_limits, job):
    set_limits(task_bytes=2**19)
    for name in "ab":
        torch.save({"w": torch.randn(2048, 4096)}, tmp_path / f"{name}.pt")
    with Twice() as executor:
        a, b = (ckptlab.open(tmp_path / f"{name}.pt") for name in "ab")
        JOBS[job](a, b, tmp_path / "out", executor=executor, progress=False)
    assert 8 < len(executor.sizes) < 64
    assert sum(executor.sizes) < 2**25 / 100


def test_the_passes_of_a_combination_send_little_back(tmp_path):
    for name in "ab":
        torch.save({"w": torch.randn(2048, 4096)}, tmp_path / f"{name}.pt")
    with Twice() as executor, ckptlab.limits(task_bytes=2**24):
        JOBS["combine"](tmp_path / "a.pt", tmp_path / "b.pt", tmp_path / "out", executor=executor, progress=False)
    assert sum(executor.sizes) < 2**26 / 100


def test_a_pool_of_processes_serves_and_one_that_breaks_is_an_error(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_equal(run("reshape", RUN, tmp_path / "pool", executor=pool), run("reshape", RUN, tmp_path / "threads"))
        victims = [pool.submit(os.getpid).result()]
        with pytest.raises(CkptlabError, match="The executor failed"):
            run(
                "reshape",
                RUN,
                tmp_path / "out",
                executor=pool,
                progress=lambda *_: victims and os.kill(victims.pop(), 9),
            )
    assert sorted(os.listdir(tmp_path)) == ["pool", "threads"]


def test_a_job_on_dask_that_is_cancelled_cleans_up(client, tmp_path):
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        run("reshape", RUN, tmp_path / "out", executor=client, cancel=cancel, progress=lambda a, b: a and cancel.set())
    assert os.listdir(tmp_path) == []


VICTIM = """
import os, sys, ckptlab, distributed
source, out, address = sys.argv[1:]
die = lambda done, total: done >= total / 2 and os.kill(os.getpid(), 9)
with ckptlab.limits(task_bytes=4000):
    ckptlab.open(source).reshape(dp=3).write(out, executor=distributed.Client(address), progress=die)
"""


def test_a_job_on_dask_that_is_killed_resumes(client, tmp_path):
    assert forks.status(VICTIM, RUN.path, tmp_path / "out", client.scheduler.address) == -9
    result = run("reshape", RUN, tmp_path / "out", executor=client)
    assert result.bytes / 2 <= result.resumed_bytes < result.bytes
    assert_equal(result, run("reshape", RUN, tmp_path / "unbroken"))


def test_a_worker_on_another_machine_syncs_what_it_wrote(tmp_path, monkeypatch):
    here, real, synced = threading.get_ident(), os.fsync, []
    monkeypatch.setattr(kernel, "boot_id", lambda: "here" if threading.get_ident() == here else "there")
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(threading.current_thread().name) or real(fd))
    with ThreadPoolExecutor(1, "far") as far:
        result = RUN.open().merge(tmp_path / "out", executor=far, progress=False)
    assert synced.count("far_0") >= result.bytes / current_limits().task_bytes


@pytest.mark.parametrize("job", JOBS)
def test_a_worker_that_cannot_see_the_source_is_an_error_before_the_start(client, memory, tmp_path, job):
    ck, seen = memory.open(RUN), []  # this process's memory
    with pytest.raises(CkptlabError, match=r"worker tcp://127.0.0.1:\d+ cannot see the source: memory://"):
        JOBS[job](ck, ck, tmp_path / "out", executor=client, progress=lambda *now: seen.append(now))
    assert (seen, os.listdir(tmp_path)) == ([], [])


def test_a_worker_that_joins_without_the_source_does_not_make_it_damaged():
    ck, tried = RUN.open(), threading.Event()

    class Blind(ThreadPoolExecutor):
        def submit(self, call):
            def run():
                if not tried.is_set():
                    return tried.set()
                with mock.patch("os.open", side_effect=FileNotFoundError):
                    return call()

            (future := super().submit(run)).exception()
            return future

    with Blind(1) as executor, pytest.raises(CkptlabError, match="is gone"):
        ck.check(deep=True, executor=executor, progress=False)


def test_a_worker_that_cannot_see_the_output_or_the_device(client, memory, tmp_path):
    with pytest.raises(CkptlabError, match="cannot see the output"):
        run("merge", RUN, f"{memory.url}/out", executor=client)
    assert memory.contents("out") == {}
    with pytest.raises(CkptlabError, match="has no such device"):
        run("merge", RUN, tmp_path / "out", executor=client, device="cuda:99")


def test_what_cannot_run_on_an_executor(client, tmp_path):
    with pytest.raises(CkptlabError, match="option executor="):
        run("merge", RUN, tmp_path / "out", executor="tcp://127.0.0.1:1")
    with pytest.raises(CkptlabError, match="no worker can see it"):
        ckptlab.diff(RUN.open(), RUN.weights(), executor=client)


def test_the_shell_takes_a_scheduler(client, tmp_path, monkeypatch):
    want, flag = run("merge", RUN, tmp_path / "threads"), ["--scheduler", client.scheduler.address]
    monkeypatch.setattr("ckptlab.engine.worker.fetched", None)
    assert main(["merge", str(RUN.path), str(tmp_path / "out"), "--dtype", "bf16", *flag]) == 0
    assert contents(tmp_path / "out") == contents(want.path)
    assert main(["check", str(RUN.path), "--deep", *flag]) == 0
    assert main(["diff", str(RUN.path), str(RUN.path / "global_step2"), *flag]) == 1


def test_a_dead_scheduler_is_refused_before_dask_waits_for_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("distributed.Client", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["merge", str(RUN.path), str(tmp_path / "out"), "--scheduler", address]) == 2
    assert f"No Dask scheduler answers at {address}" in capsys.readouterr().err
