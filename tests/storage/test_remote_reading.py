"""Reading from memory:// and from a real S3 server: as from disk, in few requests, and loudly when the store fails."""

import json
import runpy
import traceback
from collections import Counter
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from cases import CASES, assert_same, case, identical
from safetensors.torch import load_file
from sweeps import corpus

import ckptlab
from ckptlab import CkptlabError
from ckptlab.cli import main
from ckptlab.errors import PathNotFoundError, StoreError
from ckptlab.storage.remote import faults, ranges
from ckptlab.storage.urls import without_secrets

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SOURCE = case("ds-zero3-buffers-dp3")
A_FILE_OF_EACH_KIND = (
    SOURCE.name,
    "dcp-titan-tied",
    "hf-sharded-safetensors",
    "paddle-distcp-tp2-sharding2-split-bf16",
    "paddle-static-sharding2-combined",
    "torch-legacy",
)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0.001,) * 3)


@pytest.fixture
def small_ranges(monkeypatch):
    """Or each of these tiny files would be fetched whole."""
    for name, size in {"END_BYTES": 512, "BEHIND_BYTES": 64, "AHEAD_BYTES": 256, "NEAR_BYTES": 128}.items():
        monkeypatch.setattr(ranges, name, size)


@pytest.mark.parametrize("case", corpus(A_FILE_OF_EACH_KIND))
def test_a_checkpoint_reads_as_it_does_from_disk(store, case):
    local, remote = case.open(), store.open(case)
    assert (remote.format, remote.step, remote.topology) == (local.format, local.step, local.topology)
    assert (repr(remote.metadata), len(remote.assumptions)) == (repr(local.metadata), len(local.assumptions))
    for frame in ("tensors", "layers", "shards", "ranks"):
        pd.testing.assert_frame_equal(getattr(remote, frame), getattr(local, frame))
    assert_same(remote.state_dict(), case.weights())
    states = local.tensors[["name", "state"]].itertuples(index=False)
    assert [key for key in states if not identical(remote.tensor(*key), local.tensor(*key))] == []
    found = [ck.check(deep=True, progress=False)[["severity", "code", "name"]] for ck in (remote, local)]
    pd.testing.assert_frame_equal(*found)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_reads_the_same_in_many_small_ranges(memory, small_ranges, case, tmp_path):
    result = memory.open(case).merge(tmp_path / "out", progress=False, sync=False)
    assert_same(load_file(result.files[0]), case.weights())


def test_scan_check_and_diff_take_urls(store):
    run = case("ds-run-three-tags")
    url, options = store.holding(run), {"storage_options": store.options, "progress": False}
    columns = ["format", "step", "bytes", "verdict", "newest_good"]
    pd.testing.assert_frame_equal(ckptlab.scan(store.url, **options)[columns], ckptlab.scan(run.path)[columns])
    assert set(ckptlab.diff(url, run.path, **options)["kind"]) == {"equal"}
    store.fs.rm(f"{url}/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")
    assert "missing-file" in set(ckptlab.check(url, **options)["code"])


def test_a_step_a_file_and_folders_of_nodes_open(store):
    url, name = store.holding(SOURCE), SOURCE.file("*pp_rank_2_*optim*").name
    assert_same(SOURCE.open(f"{url}/global_step3/{name}", storage_options=store.options).state_dict(), SOURCE.weights())
    store.fs.mv(f"{url}/global_step3/{name}", f"{store.url}/node1/global_step3/{name}")
    nodes = [f"{url}/global_step3/", f"{store.url}/node1/global_step3"]
    assert_same(SOURCE.open(nodes, storage_options=store.options).state_dict(), SOURCE.weights())


@pytest.mark.parametrize("stage", [2, 3])
def test_opening_takes_one_listing_and_a_few_small_reads(s3, proxy, tmp_path, stage):
    script = Path(__file__).parents[2] / "benchmarks/synthetic_zero.py"
    runpy.run_path(str(script))["write"](tmp_path / "run", stage, dp=2, size="10m", hollow=False, step=1)
    s3.fs.put(str(tmp_path / "run"), s3.url, recursive=True)
    ck = ckptlab.open(s3.url, storage_options=proxy.options)
    assert sum(request.is_listing for request in proxy.requests) == 1
    assert max(Counter(request.key for request in proxy.requests).values()) <= 4
    assert sum(request.nbytes for request in proxy.requests) < ck.files["bytes"].sum() / 100


def test_a_tree_too_large_for_one_listing_is_listed_by_folder(s3, proxy, monkeypatch):
    url = s3.holding(SOURCE)
    s3.fs.pipe({f"{url}/logs/{number}": b"" for number in range(1001)})
    monkeypatch.setattr("ckptlab.storage.remote.s3.DEEP_PAGES", 1)
    assert_same(SOURCE.open(url, storage_options=proxy.options).state_dict(), SOURCE.weights())
    assert sum(request.is_listing for request in proxy.requests) == 3


@pytest.mark.parametrize("fault", [500, 503, "cut"])
def test_passing_faults_are_tried_again(s3, proxy, small_ranges, fault):
    tries = Counter()

    def first_try(request):
        tries[request.target] += 1
        return fault if tries[request.target] == 1 else None

    proxy.spoil = first_try
    assert_same(s3.open(SOURCE, storage_options=proxy.options).state_dict(), SOURCE.weights())
    assert len(tries) > 5


@pytest.mark.parametrize(
    ("fault", "words"), [(503, "try again"), ("cut", "try again"), (403, "denied"), (404, "not exist")]
)
def test_a_lasting_fault_names_the_object_and_is_not_called_damage(s3, proxy, fault, words):
    url, name = s3.holding(SOURCE), SOURCE.file("*pp_rank_1_*optim*").name
    proxy.spoil = lambda request: fault if name in request.key else None
    with pytest.raises(CkptlabError, match=f"{url}/global_step3/{name} .*{words}"):
        ckptlab.check(url, storage_options=proxy.options)


def test_a_listing_that_fails_does_not_make_an_older_step_the_newest(s3, proxy, monkeypatch):
    url = s3.holding(case("ds-run-three-tags"))
    s3.fs.rm(f"{url}/latest")
    monkeypatch.setattr("ckptlab.storage.remote.s3.DEEP_PAGES", 0)
    proxy.spoil = lambda request: 500 if "global_step10" in request.target else None
    with pytest.raises(StoreError, match="global_step10 cannot be listed"):
        ckptlab.open(url, storage_options=proxy.options)


def test_a_short_read_is_an_error(memory, monkeypatch):
    url, kind = memory.holding(SOURCE), type(memory.fs)
    whole = kind.cat_file
    monkeypatch.setattr(
        kind, "cat_file", lambda fs, path, **span: whole(fs, path, **span)[: -1 if ".pt" in path else None]
    )
    with pytest.raises(StoreError, match=r"states.pt cannot be read.*bytes came of the"):
        ckptlab.open(url)


@pytest.mark.parametrize("work", ["merge", "read", "stats", "check"])
def test_an_object_that_changes_is_an_error(store, small_ranges, tmp_path, work):
    ck, path = store.open(SOURCE), SOURCE.file("*pp_rank_1_*optim*")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    store.fs.pipe_file(f"{ck.path}/{path.name}", bytes(data))
    calls = {
        "merge": lambda: ck.merge(tmp_path / "out", progress=False),
        "read": lambda: dict(ck.state_dict()),
        "stats": lambda: ck.stats(progress=False),
        "check": lambda: ck.check(deep=True, progress=False),
    }
    with pytest.raises(CkptlabError, match=f"{path.name} has changed"):
        calls[work]()
    assert list(tmp_path.iterdir()) == []


def test_a_path_that_is_not_there(store):
    with pytest.raises(PathNotFoundError, match=f"{store.url}/nothing"):
        ckptlab.open(f"{store.url}/nothing", storage_options=store.options)


def test_an_error_holds_no_credentials(s3, monkeypatch):
    options = s3.options | {"secret": "a-wrong-secret"}
    with pytest.raises(CkptlabError, match="denied") as denied:
        s3.open(SOURCE, storage_options=options)

    def tattle(*_, **__):
        raise OSError(f"{options['key']} signed https://127.0.0.1/a?Signature=c2lnbg with {options['secret']}")

    monkeypatch.setattr("s3fs.S3FileSystem.call_s3", tattle)
    with pytest.raises(StoreError, match="signed") as told:
        ckptlab.open(s3.url, storage_options=options)
    for error in (denied.value, told.value):
        shown = "".join(traceback.format_exception(error, limit=0))
        assert [secret for secret in (options["key"], options["secret"], "c2lnbg") if secret in shown] == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss@host/run", "sftp://host/run"),
        ("https://host/model.pt?X-Amz-Signature=abc&b=c", "https://host/model.pt"),
        ("hf://org/model@refs/pr/1/a.bin", "hf://org/model@refs/pr/1/a.bin"),
        ("/runs/what?x=1", "/runs/what?x=1"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("protocol", "advice"), [("s3", r"'ckptlab\[s3\]'"), ("hf", r"'ckptlab\[hub\]'"), ("gs", "gcsfs")]
)
def test_a_missing_driver_gives_the_install_command(monkeypatch, protocol, advice):
    def missing(name):
        raise ImportError(name)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(CkptlabError, match=f"pip install {advice}"):
        ckptlab.open(f"{protocol}://bucket/run")


def test_the_shell_takes_storage_options(s3, capsys):
    url = s3.holding(SOURCE)
    flags = [f"--storage-option={key}={json.dumps(value)}" for key, value in s3.options.items()]
    commands = [["inspect", url], ["check", url], ["scan", s3.url], ["diff", url, str(SOURCE.path)]]
    commands += [["merge", url, f"{s3.url}/out"], ["report", url, f"{s3.url}/report.json"]]
    assert [main([*words, "--json", *flags]) for words in commands] == [0] * len(commands)
    printed = "".join(capsys.readouterr()) + s3.contents("report.json")[""].decode()
    assert f"{s3.url}/out/model.safetensors" in printed
    assert "dummy-" not in printed
