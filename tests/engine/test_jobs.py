"""Jobs: killed and resumed, in the background, interrupted, and in each other's way."""

import errno
import fcntl
import os
import random
import signal
import subprocess
import sys
import threading

import pytest
from cases import case, contents, fingerprint

import ckptlab
from ckptlab import CkptlabError
from ckptlab.engine import journal
from ckptlab.errors import CancelledError
from ckptlab.storage.sinks import kernel

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SOURCE = case("ds-zero3-buffers-dp3")
TASK_BYTES = 1000
JOBS = {
    "merge": "ck.merge(out, **options)",
    "reshape": "ck.reshape(dp=2).write(out, **options)",  # zips, whose CRCs are combined across tasks
    "average": "ckptlab.average([ck, ck], out, [1, 2], 'bf16', **options)",
}
VICTIM = """
import os, sys, ckptlab
source, out, job, signal, share = sys.argv[1:]
ck = ckptlab.open(source)
options = {"sync": False, "overwrite": True}
options["progress"] = lambda done, total: done >= float(share) * total and os.kill(os.getpid(), int(signal))
exec(job)
"""


@pytest.fixture(autouse=True)
def small_tasks(set_limits):
    set_limits(task_bytes=TASK_BYTES)


def kill(out, share, job=JOBS["merge"], source=SOURCE, how=signal.SIGKILL):
    environment = os.environ | {"CKPTLAB_LIMITS": f"task_bytes={TASK_BYTES}"}
    command = [sys.executable, "-c", VICTIM, source.path, out, job, int(how), share]
    assert subprocess.run(list(map(str, command)), capture_output=True, env=environment).returncode == -how


def run(out, job=JOBS["merge"], source=SOURCE, **options):
    options = {"progress": False, "sync": False} | options
    return eval(job, {"ckptlab": ckptlab, "ck": source.open(), "out": out, "options": options})


@pytest.mark.parametrize(("job", "kills"), [("merge", 2), ("reshape", 3), ("average", 1)])
def test_a_job_killed_at_seeded_points_resumes_to_the_same_bytes(tmp_path, job, kills):
    seeded = random.Random(job)
    shares = sorted(seeded.uniform(0.2, 0.9) for _ in range(kills))
    for share in shares:
        kill(tmp_path / "out", share, JOBS[job])
        assert not (tmp_path / "out").exists()
    result = run(tmp_path / "out", JOBS[job])
    assert shares[-1] * result.bytes <= result.resumed_bytes < result.bytes
    assert os.listdir(tmp_path) == ["out"]
    assert contents(tmp_path / "out") == contents(run(tmp_path / "unbroken", JOBS[job]).path)


@pytest.mark.parametrize("change", ["source", "options", "version", "restart", "journal", "files"])
def test_work_that_cannot_be_trusted_is_done_again(tmp_path, monkeypatch, change):
    source, left = SOURCE.copy(tmp_path), tmp_path / ".out.partial"
    kill(tmp_path / "out", 0.5, source=source)
    (file,) = left.glob("output*/*")
    file.write_bytes(bytes(file.stat().st_size - (change == "files")))
    if change == "source":
        os.utime(source.file("*pp_rank_2_*optim*"))
    elif change == "version":
        monkeypatch.setattr(journal, "VERSION", journal.VERSION + 1)
    elif change == "restart":
        monkeypatch.setattr(kernel, "boot_id", lambda: "another")
    elif change == "journal":
        (left / "journal").write_bytes((left / "journal").read_bytes().replace(b'"shares"', b'"sharks"', 1))
    options = {"source": source, "dtype": "bf16" if change == "options" else None}
    assert run(tmp_path / "out", **options).resumed_bytes == 0
    assert contents(tmp_path / "out") == contents(run(tmp_path / "unbroken", **options).path)


def test_a_job_on_zips_within_files_resumes(tmp_path):
    source = case("dcp-fsdp2-dp2-tp2")
    kill(tmp_path / "out", 0.5, source=source)
    result = run(tmp_path / "out", source=source)
    assert result.resumed_bytes >= result.bytes / 2
    assert contents(result.path) == contents(run(tmp_path / "unbroken", source=source).path)


def test_other_weights_of_an_average_are_other_work(tmp_path):
    steps = [str(case("ds-run-three-tags").path / f"global_step{step}") for step in (2, 9)]
    first, second = (f"ckptlab.average({steps}, out, {weights}, **options)" for weights in ([1, 2], [2, 1]))
    kill(tmp_path / "out", 0.8, first)
    assert contents(run(tmp_path / "out", second).path) == contents(run(tmp_path / "unbroken", second).path)


def test_what_was_synced_survives_a_restart(tmp_path, monkeypatch):
    job = "p = options['progress']; import time; ck.merge(out, progress=lambda *a: time.sleep(0.02) or p(*a))"
    kill(tmp_path / "out", 0.9, job)
    monkeypatch.setattr(kernel, "boot_id", lambda: "another")
    synced = b'{"synced": ' in (tmp_path / ".out.partial" / "journal").read_bytes()
    assert (run(tmp_path / "out").resumed_bytes > 0) == synced
    assert contents(tmp_path / "out") == contents(run(tmp_path / "unbroken").path)


def test_ctrl_c_cleans_up(tmp_path):
    kill(tmp_path / "out", 0.3, how=signal.SIGINT)
    assert os.listdir(tmp_path) == []


@pytest.fixture
def paused(tmp_path):
    """A background merge that has begun, and the event that lets it go on."""
    begun, go = threading.Event(), threading.Event()
    job = ckptlab.background(SOURCE.open().merge, tmp_path / "out", progress=lambda *_: begun.set() or go.wait())
    assert begun.wait(30)
    yield job, go
    go.set()


def test_a_second_job_on_one_output_is_refused_and_harms_nothing(tmp_path, paused):
    job, go = paused
    with pytest.raises(CkptlabError, match="Another job is writing"):
        run(tmp_path / "out", overwrite=True)
    assert job.status == "running"
    go.set()
    assert job.result().bytes == job.bytes == job.bytes_done
    assert (job.status, job.seconds_left) == ("finished", 0)
    assert "Wrote" in repr(job)
    assert contents(tmp_path / "out") == contents(run(tmp_path / "unbroken").path)


def test_a_background_job_that_is_cancelled_cleans_up(tmp_path, paused):
    job, go = paused
    ended = threading.Event()
    job.on_end(lambda _: ended.set())
    job.cancel()
    go.set()
    with pytest.raises(CancelledError):
        job.result()
    assert ended.wait(30)
    assert (job.status, os.listdir(tmp_path)) == ("cancelled", [])


def test_a_background_job_keeps_its_error(tmp_path):
    job = ckptlab.background(SOURCE.open().merge, tmp_path / "out", dtype="int8")
    with pytest.raises(CkptlabError, match="int8"):
        job.result()
    assert job.status == "failed"


def test_a_source_that_changes_after_it_was_read_fails_the_job(tmp_path):
    source = SOURCE.copy(tmp_path)
    file = source.file("*pp_rank_1_*optim*")
    before = fingerprint(run(tmp_path / "out").path)
    with pytest.raises(CkptlabError, match=f"{file.name} has changed"):
        run(tmp_path / "out", source=source, overwrite=True, progress=lambda a, b: a == b and os.utime(file))
    assert fingerprint(tmp_path / "out") == before


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_a_sync_that_fails_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(CkptlabError, match="Free some space"):
        run(tmp_path / "out", sync=True)
    assert os.listdir(tmp_path) == []


def test_without_locks_a_job_runs_but_takes_over_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    assert run(tmp_path / "first").path.exists()
    (tmp_path / ".out.partial").mkdir()
    with pytest.raises(CkptlabError, match="has no locks"):
        run(tmp_path / "out")
