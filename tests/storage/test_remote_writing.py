"""Writing to memory:// and to a real S3 server: the same bytes as on disk, sealed last, and nothing left on failure."""

import json
import subprocess
import sys
import threading

import pytest
import s3_server
import torch
from cases import case, contents
from sweeps import sweep

import ckptlab
from ckptlab import CkptlabError
from ckptlab.errors import CancelledError
from ckptlab.storage.remote import faults
from ckptlab.storage.remote import s3 as s3_store
from ckptlab.storage.sinks import lease, objects

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SOURCE = case("ds-zero3-buffers-dp3")
JOBS = {
    "merge": (SOURCE, "ck.merge(out, **options)"),
    "shards": (SOURCE, "ck.merge(out, 'bf16', 'torch', max_shard_size=2000, **options)"),
    "hf": (case("ds3d-llama-tp2-pp1-dp3-zero1"), "ck.merge(out, format='hf', **options)"),
    "average": (SOURCE, "ckptlab.average([ck, ck], out, [1, 2], **options)"),
    "deepspeed": (SOURCE, "ck.reshape(dp=2).write(out, verify=True, **options)"),
    "universal": (SOURCE, "ck.reshape().write(out, 'universal', **options)"),
    "dcp": (case("dcp-fsdp2-dp2-tp2"), "ck.reshape(dp=3, tp=1).write(out, verify=True, **options)"),
}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0.001,) * 3)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.25)


def run(job, ck, out, **options):
    return eval(JOBS[job][1], {"ckptlab": ckptlab, "ck": ck, "out": out, "options": {"progress": False} | options})


def assert_nothing_is_left(store, name="out"):
    assert (store.contents(name), store.unfinished_uploads()) == ({}, [])


@pytest.mark.parametrize("job", JOBS)
def test_from_store_to_store_equals_the_local_job(store, tmp_path, job):
    source = JOBS[job][0]
    local, remote = run(job, source.open(), tmp_path / "out"), run(job, store.open(source), f"{store.url}/out")
    assert store.contents("out") == contents(local.path)
    assert remote.files == tuple(f"{store.url}/out/{path.relative_to(local.path)}" for path in local.files)
    assert store.unfinished_uploads() == []


@pytest.mark.parametrize("size", sweep([301, 1000, 4096], [1000]))
@pytest.mark.parametrize("job", ["shards", "deepspeed", "dcp"])
def test_checksums_are_right_wherever_the_parts_end(memory, tmp_path, monkeypatch, set_limits, job, size):
    ck, seen = JOBS[job][0].open(), []
    local = run(job, ck, tmp_path / "out")
    set_limits(task_bytes=size)
    monkeypatch.setattr(objects, "LEAST_PART_BYTES", size // 2)
    run(job, ck, f"{memory.url}/out", progress=lambda *now: seen.append(now))
    assert memory.contents("out") == contents(local.path)
    assert seen == sorted(seen)
    assert seen[-1] == (local.bytes, local.bytes) or job == "deepspeed"  # whose links are copies here


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Several parts' worth."""
    path = tmp_path_factory.mktemp("large") / "model.pt"
    torch.manual_seed(0)
    torch.save({f"w{number}": torch.randn(rows, 1024) for number, rows in enumerate([1, 5000, 3, 4500, 3000])}, path)
    return path


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_parts_keep_to_the_limits_of_s3(s3, large, tmp_path, format, monkeypatch):
    sizes = {}
    monkeypatch.setattr(objects, "MOST_PARTS", 3)
    ck = ckptlab.open(large)
    original = s3_store.S3Store.put_part
    monkeypatch.setattr(s3_store.S3Store, "put_part", lambda *a: sizes.update({a[3]: len(a[4])}) or original(*a))
    ck.merge(f"{s3.url}/out", format=format, storage_options=s3.options, progress=False)
    assert s3.contents("out") == contents(ck.merge(tmp_path / "out", format=format, progress=False).path)
    assert sorted(sizes) == [1, 2, 3][: len(sizes)] and len(sizes) > 1
    assert min(sizes[number] for number in sorted(sizes)[:-1]) >= 5 * 2**20
    assert len({sizes[number] for number in sorted(sizes)[:-1]}) == 1 and sizes[max(sizes)] <= sizes[1]  # as R2 wants


@pytest.mark.parametrize(("job", "seal"), [("shards", "index.json"), ("deepspeed", "latest"), ("dcp", ".metadata")])
def test_the_file_that_makes_the_output_valid_comes_last(s3, proxy, job, seal):
    run(job, JOBS[job][0].open(), f"{s3.url}/out", storage_options=proxy.options)
    written = [one for one in proxy.requests if one.method in ("POST", "PUT") and objects.WORKSPACE not in one.key]
    published = [one.key for one in written if "partNumber" not in one.target and not one.target.endswith("?uploads")]
    assert len(published) > 2
    assert [key.endswith(seal) for key in published] == [False] * (len(published) - 1) + [True]


def test_an_output_that_fails_its_check_is_removed(store, monkeypatch):
    def refuse(*_):
        assert "latest" not in store.contents("out")
        raise CkptlabError("not sound")

    monkeypatch.setattr("ckptlab.api.writing.verify", refuse)
    with pytest.raises(CkptlabError, match="not sound"):
        run("deepspeed", store.open(SOURCE), f"{store.url}/out")
    assert_nothing_is_left(store)


def test_a_cancelled_job_aborts_its_uploads(store):
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        run("shards", store.open(SOURCE), f"{store.url}/out", cancel=cancel, progress=lambda a, b: a and cancel.set())
    assert_nothing_is_left(store)


def kind_of(request):
    query = sorted(part.partition("=")[0] for part in request.target.partition("?")[2].split("&"))
    return request.method, *query, request.is_copy


@pytest.mark.parametrize("fault", sweep([503, 500, "drop", "lose"], [503, "lose"]))
def test_every_kind_of_request_outlasts_a_passing_fault(s3, proxy, tmp_path, monkeypatch, fault):
    """The first request of each kind, to each key, fails."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 60)
    monkeypatch.setattr(faults, "PAUSES", (0.001,) * 5)
    failed, fresh = set(), run("merge", SOURCE.open(), tmp_path / "out")
    proxy.spoil = lambda one: None if (key := (kind_of(one), one.key)) in failed else failed.add(key) or fault
    ck = s3.open(SOURCE, storage_options=proxy.options)
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        run("merge", ck, f"{s3.url}/cancelled", cancel=cancel, progress=lambda *_: cancel.set())
    assert_nothing_is_left(s3, "cancelled")
    ck.merge(f"{s3.url}/out", max_shard_size=fresh.bytes // 2, progress=False)
    assert s3.contents("out") == contents(ck.merge(tmp_path / "two", max_shard_size=fresh.bytes // 2).path)
    assert s3.unfinished_uploads() == []
    run("merge", ck, f"{s3.url}/out", overwrite=True)
    assert (s3.contents("out"), s3.unfinished_uploads()) == (contents(fresh.path), [])
    ck.report(f"{s3.url}/report.json")
    assert s3.contents("report.json") == {"": ck.report(tmp_path / "report.json").read_bytes()}
    kinds = {(method, "uploadId" in rest, rest[-1]) for (method, *rest), _ in failed}
    assert kinds >= {(method, of_upload, False) for method in ("PUT", "POST", "DELETE") for of_upload in (True, False)}
    assert kinds >= {("GET", False, False), ("HEAD", False, False), ("PUT", False, True)}


def test_a_lasting_fault_aborts(s3, proxy):
    proxy.spoil = lambda one: 500 if "partNumber" in one.target and "00002" in one.key else None
    with pytest.raises(CkptlabError, match=r"out/pytorch_model-00002.* cannot be written"):
        run("shards", SOURCE.open(), f"{s3.url}/out", storage_options=proxy.options)
    assert_nothing_is_left(s3)


@pytest.mark.parametrize("job", ["merge", "deepspeed"])
def test_a_file_that_the_store_cuts_short_fails_the_job(store, monkeypatch, job):
    ck = store.open(SOURCE)
    put = (kind := type(ck._index.store)).put_part
    monkeypatch.setattr(kind, "put_part", lambda *args: put(*args[:-1], args[-1][:-1]))
    with pytest.raises(CkptlabError, match=r"bytes, though .* were written"):
        run(job, ck, f"{store.url}/out")
    assert_nothing_is_left(store)


def test_the_uploads_of_others_go_on(s3):
    key = f"{s3.url}/out/theirs.bin".removeprefix(f"s3://{s3_server.BUCKET}/")
    s3.fs.call_s3("create_multipart_upload", Bucket=s3_server.BUCKET, Key=key)
    run("merge", s3.open(SOURCE), f"{s3.url}/out", overwrite=True)
    assert [upload["Key"] for upload in s3.unfinished_uploads()] == [key]


def test_an_output_that_is_denied(s3, s3_port):
    with pytest.raises(CkptlabError, match=f"{s3.url}/out.*denied"):
        run("merge", SOURCE.open(), f"{s3.url}/out", storage_options=s3_server.options(s3_port, "reader"))


def test_an_earlier_output_is_replaced_only_on_request_and_once_the_new_one_is_whole(store, tmp_path, monkeypatch):
    ck, out = store.open(SOURCE), f"{store.url}/out"
    ck.reshape(dp=5).write(out, progress=False)
    before = store.contents("out")
    with pytest.raises(CkptlabError, match="already exists"):
        run("merge", ck, out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ckptlab.api.writing.verify", lambda *_: 1 / 0)
        run("deepspeed", ck, out, overwrite=True)
    assert store.contents("out") == before
    run("deepspeed", ck, out, overwrite=True)
    assert store.contents("out") == contents(run("deepspeed", SOURCE.open(), tmp_path / "out").path)


@pytest.mark.parametrize(
    "out", ["", "/checkpoint", "/checkpoint/global_step3/", "/checkpoint/merged", "/a/../checkpoint"]
)
def test_the_source_is_never_written_to(store, out):
    ck = store.open(SOURCE)
    before = store.contents("")
    for write in (ck.merge, ck.report):
        with pytest.raises(CkptlabError, match=r"never changed|no plain path"):
            write(f"{store.url}{out}".replace("s3:", "s3a:"), overwrite=True)
    assert store.contents("") == before


@pytest.mark.parametrize("out", ["s3://bucket", "hf://me/model/out", "simplecache::memory://out"])
def test_places_that_take_no_output(out):
    with pytest.raises(CkptlabError, match=r"no plain path|cannot be written to"):
        run("merge", SOURCE.open(), out, overwrite=True)


def test_a_second_job_on_one_output_is_refused_and_harms_nothing(store, tmp_path):
    ck, out, begun, go = store.open(SOURCE), f"{store.url}/out", threading.Event(), threading.Event()
    job = ckptlab.background(ck.merge, out, progress=lambda *_: begun.set() or go.wait(60))
    assert begun.wait(60)
    with pytest.raises(CkptlabError, match="Another job is writing"):
        run("merge", ck, out, overwrite=True)
    go.set()
    job.result()
    assert store.contents("out") == contents(run("merge", ck, tmp_path / "out").path)


VICTIM = """
import json, os, sys, threading, ckptlab, ckptlab.storage.sinks.lease as lease
source, out, options, format, share = sys.argv[1:]
lease.BEAT_SECONDS = 0.1
save, saved = lease.ObjectLog.save, threading.Event()
lease.ObjectLog.save = lambda log: (save(log), saved.set())
def die(done, total):
    if done >= float(share) * total:
        for _ in range(2):  # the first save of the journal may have begun before the last task ended
            saved.clear()
            assert saved.wait(60)
        os.kill(os.getpid(), 9)
ckptlab.open(source).merge(out, format=format, storage_options=json.loads(options), progress=die)
"""


@pytest.mark.parametrize(
    ("format", "share", "again"), [("safetensors", 0.3, None), ("torch", 0.6, None), ("torch", 0.3, "fp16")]
)
def test_a_killed_job_resumes_unless_its_options_have_changed(s3, large, tmp_path, format, share, again):
    command = [sys.executable, "-c", VICTIM, large, f"{s3.url}/out", json.dumps(s3.options), format, share]
    assert subprocess.run(list(map(str, command))).returncode == -9
    left = s3.contents("out")
    assert all(name.startswith(objects.WORKSPACE) and b"dummy-" not in data for name, data in left.items())
    ck = ckptlab.open(large)
    result = ck.merge(f"{s3.url}/out", again, format, storage_options=s3.options, progress=False)
    assert result.resumed_bytes == 0 if again else share * result.bytes <= result.resumed_bytes < result.bytes
    assert s3.contents("out") == contents(ck.merge(tmp_path / "out", again, format, progress=False).path)
    assert s3.unfinished_uploads() == []


@pytest.mark.parametrize("name", ["report.md", "report.json", "report.csv"])
def test_a_report_goes_to_a_url(store, tmp_path, name):
    ck, out = store.open(SOURCE), f"{store.url}/{name}"
    assert ck.report(out) == out
    local = ck.report(tmp_path / name)
    assert store.contents(name) == (contents(local) if local.is_dir() else {"": local.read_bytes()})
    with pytest.raises(CkptlabError, match="already exists"):
        ck.report(out)
    assert ck.reshape(dp=2).report(out, overwrite=True) == out
    assert any(b"transfers" in data.lower() for data in store.contents(name).values())
