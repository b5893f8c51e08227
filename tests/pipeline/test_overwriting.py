"""Writing into a folder that exists: only the earlier output is replaced, wherever the job is stopped."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cases import case, contents, fingerprint
from safetensors.torch import load_file, save_file
from sweeps import sweep

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.storage.remote.store import Store
from ckptlab.storage.sinks import lease
from ckptlab.storage.sinks.handover import INCOMING

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

ZERO, HUB, LORA = case("ds-zero3-buffers-dp3"), case("hf-sharded-safetensors"), case("hf-peft-lora")
MEGATRON, SCOPE = case("megatron-dist-tp2-pp2-tied-distopt"), case("modelscope-plug-tp2-dp2")
FLAT = case("dcp-titan-tied")
QUICK = {"progress": False, "sync": False}


def merge(source=ZERO, **options):
    return lambda out, **more: source.open().merge(out, **options, **QUICK, **more).path


def write(source=ZERO, format=None, **degrees):
    return lambda out, **more: source.open().reshape(**degrees).write(out, format, **QUICK, **more).path


def report(**degrees):
    return lambda out, **more: (ZERO.open().reshape(**degrees) if degrees else ZERO.open()).report(out, **more)


def fill(folder, names):
    for name in names:
        with contextlib.suppress(OSError):  # one name may be in the way of another
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"the only copy of {name}")


def copy(folder):
    return lambda out: shutil.copytree(folder, out)


def saved_again(path):
    torch.save({"trained": torch.ones(2)}, path)


def paths_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


ZERO_LORA, SETTINGS = case("ds-zero3-lora-dp3"), {"lora_alpha": 8, "use_rslora": False}
EXTRACT, FOLD = (merge(ZERO_LORA, lora=mode, adapter_config=SETTINGS) for mode in ("extract", "fold"))
EARLIER_AND_LATER = {
    "deepspeed-universal": (write(), write(format="universal")),
    "universal-dcp": (write(format="universal"), write(format="dcp")),
    "dcp-merged": (write(format="dcp"), merge()),
    "dcp-megatron": (write(format="dcp"), write(MEGATRON)),
    "dcp-deepspeed": (write(format="dcp"), write()),
    "megatron-deepspeed": (write(MEGATRON), write()),
    "extract-fold": (EXTRACT, FOLD),
    "fold-extract": (FOLD, EXTRACT),
    "shards-extract": (merge(max_shard_size=9000), EXTRACT),
    "shards": (merge(max_shard_size=2000), merge(max_shard_size=9000)),
    "container": (merge(max_shard_size=2000), merge(format="torch")),
    "hf": (merge(HUB, format="hf"), merge(HUB, format="hf", max_shard_size=9000)),
    "adapter": (merge(LORA, lora="extract"), merge(LORA, lora="extract", dtype="bf16")),
    "deepspeed": (write(dp=5), write(dp=2, zero_stage=2)),
    "modelscope": (write(SCOPE), write(SCOPE, tp=1)),
    "universal": (write(format="universal"), write(case("ds-zero3-lora-dp3"), "universal")),
    "dcp": (write(format="dcp", dp=5), write(format="dcp", dp=2)),
    "megatron": (write(MEGATRON, "megatron-legacy"), write(MEGATRON, "megatron-legacy", tp=1, pp=1)),
    "megatron-kinds": (write(MEGATRON), write(MEGATRON, "megatron-legacy")),
    "report": (report(), report(dp=2)),
}
MINE = ["notes.txt", ".git/HEAD", "metadata.json", "data.csv", "model.safetensors.bak", "best/model.safetensors"]
MINE += ["model.bin", "pytorch_model.safetensors"]


@pytest.mark.parametrize("kind", EARLIER_AND_LATER)
def test_an_earlier_output_is_replaced_and_the_rest_stays(tmp_path, kind):
    earlier, later = EARLIER_AND_LATER[kind]
    out, fresh = earlier(tmp_path / "out"), later(tmp_path / "fresh")
    for folder in (out, fresh):
        fill(folder, [*MINE, *(f"{path.name}/notes.txt" for path in fresh.iterdir() if path.is_dir())])
    later(out, overwrite=True)
    for script in (path for path in out.glob("zero_to_*.py") if not (fresh / path.name).exists()):
        script.unlink()  # a copy of the source's, so nothing shows who put it there
    assert (paths_in(out), contents(out)) == (paths_in(fresh), contents(fresh))
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out"]


@pytest.mark.parametrize("seed", sweep(range(40), range(12)))
def test_no_job_changes_a_file_that_it_does_not_replace(tmp_path, seed):
    step = f"global_step{ZERO.open().step}"
    job, may_go = [
        (merge(max_shard_size=9000), {"model.safetensors", "model-00007-of-00009.safetensors", "pytorch_model.bin"}),
        (write(dp=2), {f"{step}/zero_pp_rank_7_mp_rank_00_model_states.pt"}),
        (write(format="dcp", dp=2), {"__7_0.distcp"}),
        (report(), set()),
    ][seed % 4]
    names = [*MINE, "model.safetensors", "model-00007-of-00009.safetensors", "pytorch_model.bin", "__7_0.distcp"]
    names += ["latest", "config.json", "manifest.json", "zero_pp_rank_7_mp_rank_00_model_states.pt", "common.pt", step]
    seeded, out = random.Random(seed), tmp_path / "out"
    places = ["", "", "", f"{step}/", "global_step900/", f"{step}/old/", "ranks.csv/"]
    fill(out, [seeded.choice(places) + seeded.choice(names) for _ in range(seeded.randint(1, 9))])
    fill(tmp_path / "elsewhere", names)
    for link in (os.symlink, os.link):
        with contextlib.suppress(OSError):
            link(tmp_path / "elsewhere" / seeded.choice(["", "latest"]), out / seeded.choice(names))
    before, outside = contents(out), fingerprint(tmp_path / "elsewhere")
    try:
        job(out, overwrite=True)
    except CkptlabError:
        assert contents(out) == before
    else:
        kept = {name: data for name, data in before.items() if name not in may_go}
        assert contents(out) == kept | contents(job(tmp_path / "fresh"))
    assert fingerprint(tmp_path / "elsewhere") == outside


@pytest.mark.parametrize(
    ("earlier", "later", "named"),
    [
        (copy(ZERO.path), merge(), "latest"),
        (lambda out: (copy(ZERO.path)(out) / "latest").unlink(), merge(), "global_step"),
        (copy(ZERO.path), write(format="universal"), "latest"),
        (copy(FLAT.open().path), merge(), "distcp"),
        (copy(FLAT.open().path), write(MEGATRON), "distcp"),
        (lambda out: copy(FLAT.open().path)(out / "pytorch_model_fsdp_0"), write(MEGATRON), "pytorch_model_fsdp_0"),
        (copy(MEGATRON.path), write(), "latest_checkpointed"),
        (copy(LORA.open().path), merge(), "adapter_config.json"),
        (copy(HUB.open().path), merge(LORA, lora="extract"), "model-00001"),
        (lambda out: copy(case("ds-run-three-tags").path / "global_step9")(write()(out) / "step9"), merge(), "step9"),
        (lambda out: shutil.copytree(next(write()(out).glob("g*")), out / "again"), merge(), "again"),
        (lambda out: saved_again(next(write()(out).rglob("*optim_states.pt"))), merge(), "latest"),
        (
            lambda out: save_file(load_file(path := merge()(out) / "model.safetensors"), path, {"format": "pt"}),
            EXTRACT,
            "model.safetensors",
        ),
        (lambda out: fill(merge()(out), ["adapter_config.json"]), write(format="dcp"), "adapter_config.json"),
        (lambda out: shutil.copytree(case("hf-trainer").open().path, out), merge(), "optimizer.pt"),
        (lambda out: shutil.copytree(case("paddle-inference").path, out), merge(), "Paddle"),
    ],
)
def test_what_would_be_read_with_the_output_is_refused_before_starting(tmp_path, monkeypatch, earlier, later, named):
    earlier(tmp_path / "out")
    before = fingerprint(tmp_path)
    monkeypatch.delattr(os, "pwrite")
    with pytest.raises(CkptlabError, match=f"holds .*{named}.*would be read"):
        later(tmp_path / "out", overwrite=True)
    assert fingerprint(tmp_path) == before


def test_our_own_output_gives_way_to_another_format_in_a_store(memory, tmp_path):
    for job in (write(MEGATRON), write(MEGATRON, "dcp"), merge()):
        job(memory.url + "/out", overwrite=True)
    assert memory.contents("out") == contents(merge()(tmp_path / "fresh"))


def test_flat_dcp_and_the_trainers_never_share_a_folder(tmp_path):
    copy(FLAT.open().path)(tmp_path / "step" / "pytorch_model_fsdp_0")
    flat, trainers = write(format="dcp"), write(SimpleNamespace(open=lambda: ckptlab.open(tmp_path / "step")))
    for number, job in enumerate((flat, trainers, flat)):
        assert contents(job(tmp_path / "out", overwrite=True)) == contents(job(tmp_path / str(number)))
    with pytest.raises(CkptlabError, match=r"holds \.metadata"):
        trainers(copy(FLAT.open().path)(tmp_path / "saved"), overwrite=True)
    with pytest.raises(CkptlabError, match="holds pytorch_model_fsdp_0"):
        flat(tmp_path / "step", overwrite=True)


def exporting(folder, companions):
    shutil.copytree(HUB.open().path, folder, ignore=shutil.ignore_patterns("generation_config.json", "token*"))
    for name in companions:
        (folder / name).write_text(f'{{"of": "{folder.name}"}}')
    return lambda out, **more: ckptlab.open(folder).merge(out, format="hf", **QUICK, **more).path


TOKENIZER = ["chat_template.jinja", "generation_config.json", "tokenizer.json"]


def test_a_new_tokenizer_replaces_the_whole_of_the_earlier_models(tmp_path):
    out, later = exporting(tmp_path / "a", TOKENIZER)(tmp_path / "out"), exporting(tmp_path / "b", ["vocab.json"])
    assert contents(later(out, overwrite=True)) == contents(later(tmp_path / "fresh"))


def test_a_tokenizer_of_no_earlier_model_is_neither_removed_nor_mixed_in(tmp_path):
    fill(out := tmp_path / "out", TOKENIZER)
    with pytest.raises(CkptlabError, match=f"holds {', '.join(TOKENIZER)}, which would be read"):
        exporting(tmp_path / "b", ["vocab.json"])(out, overwrite=True)
    assert sorted(os.listdir(out)) == TOKENIZER


def test_a_tokenizer_stays_for_a_job_without_one_and_is_named_if_it_was_another_models(tmp_path):
    fill(out := tmp_path / "out", TOKENIZER)
    mine, job = contents(out), exporting(tmp_path / "b", [])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CkptlabWarning)
        job(out, overwrite=True)
        assert not caught
        job(out, overwrite=True)
    assert [f"keeps {', '.join(TOKENIZER)}," in str(one.message) for one in caught] == [True]
    assert mine.items() <= contents(out).items()


def test_other_steps_stay_in_a_store(store, tmp_path):
    run = case("ds-run-three-tags")
    out, fresh = store.holding(run), write(dp=2)(tmp_path / "fresh")
    for dp in (4, 2):
        write(dp=dp)(out, overwrite=True, storage_options=store.options)
    with pytest.raises(CkptlabError, match="would be read"):
        merge()(out, overwrite=True, storage_options=store.options)
    assert store.contents("checkpoint") == contents(run.path) | contents(fresh)


@pytest.mark.parametrize("option", ["config", "adapter_config"])
def test_a_file_of_settings_is_a_source(tmp_path, option):
    (path := tmp_path / f"{option}.json").write_text("{}")
    job = merge(HUB, format="hf") if option == "config" else merge(LORA, lora="extract")
    with pytest.raises(CkptlabError, match="holds the source"):
        job(tmp_path, overwrite=True, **{option: path})
    assert contents(tmp_path) == {path.name: b"{}"}


def test_the_working_folder_of_a_new_volume_can_be_the_output(tmp_path, monkeypatch, memory):
    monkeypatch.chdir(tmp_path)
    os.mkdir("lost+found")
    merge()(memory.url)
    ckptlab.open(memory.url).merge(".", **QUICK)
    assert sorted(os.listdir()) == ["lost+found", "model.safetensors"]


def stopping_at(patch, count, owner, names, stop):
    """Call `stop` in place of the call of that number, among all the calls of these functions."""
    calls = itertools.count()
    for name in names:
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, real=real, **k: stop() if next(calls) == count else real(*a, **k))


def fail(*_):
    raise OSError(errno.EIO, "Input/output error")


def interrupt():
    raise KeyboardInterrupt


def weights(path):
    return {name: tensor.tolist() for name, tensor in ckptlab.open(path).state_dict().items()}


STEPS = ["rename", "replace", "link", "unlink", "rmdir"]
REPLACEMENTS = {
    "file": (merge(dtype="bf16"), merge()),
    "shards": (merge(dtype="bf16", max_shard_size=6000), merge(max_shard_size=12000)),
    "ranks": (write(dp=2), write(dp=1)),
}


@pytest.mark.parametrize(("kind", "has_links"), [*((kind, True) for kind in REPLACEMENTS), ("shards", False)])
def test_a_kill_at_any_step_leaves_a_whole_output_that_the_next_job_tidies(tmp_path, monkeypatch, kind, has_links):
    """The disk is copied before each step, which is all that a kill there would leave."""
    earlier, later = REPLACEMENTS[kind]
    out, fresh, kills = earlier(tmp_path / "live" / "out"), later(tmp_path / "fresh"), []
    for folder in (out, fresh):
        fill(folder, ["notes.txt"])
    either = [(contents(one), weights(one)) for one in (out, fresh)]
    with monkeypatch.context() as patch:
        for name in STEPS:
            real = getattr(os, name) if has_links or name != "link" else fail

            def step(*args, real=real, **options):
                kills.append(shutil.copytree(out.parent, tmp_path / str(len(kills))) / "out")
                return real(*args, **options)

            patch.setattr(os, name, step)
        later(out, overwrite=True)
    assert len(kills) > 3
    for number, left in enumerate(kills):
        for hidden in list(left.parent.rglob(".*partial")) * (number % 2):  # the manual says that it may be deleted
            shutil.rmtree(hidden)
        assert not has_links or weights(left) in [values for _, values in either]
        with pytest.raises(CkptlabError, match="already exists"):
            later(left)
        if not list(left.glob(".*partial/output*")):
            assert contents(left) in [files for files, _ in either]
        later(left, overwrite=True)
        assert (paths_in(left), contents(left), os.listdir(left.parent)) == (paths_in(fresh), contents(fresh), ["out"])


@pytest.mark.parametrize("stop", [fail, interrupt])
def test_a_step_that_fails_leaves_a_whole_output(tmp_path, monkeypatch, stop):
    earlier, later = REPLACEMENTS["shards"]
    old, new = earlier(tmp_path / "old"), later(tmp_path / "new")
    either, stops = [weights(old), weights(new)], []
    while len(stops) == (count := len(os.listdir(tmp_path)) - 2):
        out = shutil.copytree(old, tmp_path / str(count))
        with monkeypatch.context() as patch, contextlib.suppress(CkptlabError, KeyboardInterrupt):
            stopping_at(patch, count, os, STEPS, lambda: stops.append(1) or stop())
            later(out, overwrite=True)
        assert weights(out) in either
        assert stop is fail or not (out / INCOMING).exists()
        assert contents(later(out, overwrite=True)) == contents(new)
    assert len(stops) > 5


def test_other_steps_open_while_a_new_one_is_not_yet_in_place(tmp_path, monkeypatch):
    out = shutil.copytree(case("ds-run-three-tags").path, tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(CkptlabError, match="not yet in place"):
        stopping_at(patch, 0, Path, ["unlink"], fail)
        write(dp=2)(out, overwrite=True)
    assert (ckptlab.open(out).step, ckptlab.open(out, tag="global_step9").step) == (ZERO.open().step, 9)


def test_a_file_written_since_a_job_was_stopped_is_not_replaced(tmp_path, monkeypatch):
    earlier, later = REPLACEMENTS["shards"]
    out = earlier(tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(CkptlabError, match=f"Keep .*{INCOMING}"):
        stopping_at(patch, 0, Path, ["unlink"], fail)
        later(out, overwrite=True)
    (mine := out / "model.safetensors.index.json").write_text("mine")
    os.utime(mine, (0, mine.stat().st_mtime + 1))
    with pytest.raises(CkptlabError, match="is newer than"):
        later(out)
    assert mine.read_text() == "mine"


def test_a_store_that_goes_down_at_any_step_keeps_a_whole_output(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.001)
    monkeypatch.setattr(lease.Lease, "_beat", lambda *_: None)
    earlier, later = merge(dtype="bf16", max_shard_size=9000), merge(max_shard_size=25000)
    old, new = earlier(tmp_path / "old"), later(tmp_path / "new")
    either, real = [weights(old), weights(new)], Store.call
    for count in itertools.count():
        out, changes = earlier(f"{memory.url}/{count}"), itertools.count()

        def call(store, path, verb, *args, changes=changes, count=count, **options):
            if verb in ("written", "removed") and "/parts" not in path and next(changes) >= count:
                raise CkptlabError("down")
            return real(store, path, verb, *args, **options)

        with monkeypatch.context() as patch, contextlib.suppress(CkptlabError):
            patch.setattr(Store, "call", call)
            later(out, overwrite=True)
        with pytest.raises(CkptlabError, match="already exists"):
            later(out)
        assert weights(out) in either
        later(out, overwrite=True)
        assert memory.contents(str(count)) == contents(new)
        memory.fs.rm(out, recursive=True)
        if next(changes) <= count:
            break
    assert count > 10


def test_an_output_that_an_earlier_version_moved_aside_is_put_back(tmp_path):
    before = contents(merge()(tmp_path / ".out.partial" / "replaced"))
    with pytest.raises(CkptlabError, match="already exists"):
        merge(dtype="bf16")(tmp_path / "out")
    assert (os.listdir(tmp_path), contents(tmp_path / "out")) == (["out"], before)


def mounted(folder, mounts, *words):
    """Run the command line where each folder of `mounts` is also at its value. No other process sees the mounts."""
    unshare = ["unshare", "--mount", "--map-root-user", "--propagation", "private"]
    binds = "".join(
        f"(test -e {to} || mkdir -p {to}) && mount -n --bind {place} {to} && " for place, to in mounts.items()
    )
    if not shutil.which("unshare") or subprocess.run([*unshare, "sh", "-c", f"{binds}true"], cwd=folder).returncode:
        pytest.skip("a private mount namespace is not allowed here")
    command = [*unshare, "sh", "-c", f'{binds}exec "$@"', "sh", sys.executable, "-m", "ckptlab", *words, "--overwrite"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("place", "out"), [("run", "run"), ("run", "run/merged"), ("run", "."), ("run/g*", "run")])
def test_a_source_is_known_through_a_second_mount(tmp_path, place, out):
    before = fingerprint(shutil.copytree(ZERO.path, tmp_path / "host" / "run"))
    mounts = {"host": "in"} if place == "run" else {f"host/{place}": f"in/global_step{ZERO.open().step}"}
    source = "in/run" if place == "run" else next(iter(mounts.values()))
    done = mounted(tmp_path, mounts, "reshape", source, f"host/{out}", "--dp", "2")
    assert "never changed" in done.stderr
    assert fingerprint(tmp_path / "host" / "run") == before


def test_an_output_may_be_a_mount_point_but_not_span_two(tmp_path):
    fresh, words = write(dp=2)(tmp_path / "fresh"), ["reshape", str(ZERO.path), "out", "--dp", "2"]
    write(dp=4)(tmp_path / "volume")
    assert mounted(tmp_path, {"volume": "out"}, *words).returncode == 0
    assert contents(tmp_path / "volume") == contents(fresh)
    step = f"global_step{ZERO.open().step}"
    assert "a mount of its own" in mounted(tmp_path, {f"volume/{step}": f"out/{step}"}, *words).stderr
    assert contents(tmp_path / "volume") == contents(fresh)


@pytest.mark.parametrize("name", ["config.json", "pytorch_model.bin"])
def test_a_mounted_file_is_refused_before_anything_is_removed(tmp_path, name):
    out = merge(HUB, format="hf")(tmp_path / "my out \\é")
    for folder in (tmp_path, out):
        fill(folder, [name])
    before, words = contents(out), ["merge", str(HUB.path), out.name, "--format", "hf"]
    assert f"{name} is a mount of its own" in mounted(tmp_path, {name: f"'{out.name}/{name}'"}, *words).stderr
    assert contents(out) == before
