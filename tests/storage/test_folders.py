"""Folders as people have them give the same result as clean ones."""

import shutil
from pathlib import Path

import pytest
from cases import case
from damage import contents
from sweeps import sweep

import ckptlab

NAMES = [
    "ds-zero2-bf16-dp4-accum2",
    "megatron-legacy-uneven-pp3",
    "megatron-dist-moe-ep2",
    "dcp-safetensors-dp2-tp2",
    "hf-sharded-safetensors",
    "paddle-v2-distcp-dp2",
    "torch-llama2-tp2",
]


def step_of(run):
    return Path(ckptlab.open(run).path)


def no_latest(run):
    for path in run.glob("latest*"):
        path.unlink()


def edited_text(run):
    for path in run.glob("latest*"):
        path.write_text(f" {path.read_text().strip()} \r\n", "utf-8-sig")
    for path in run.rglob("*.json"):
        path.write_text(path.read_text(), "utf-16", newline="\r\n")


def renamed_step(run):
    step = step_of(run)
    step.rename(step.with_name("best"))
    return step.with_name("best") if step == run else run


def litter(run):
    for path in list(run.rglob("*")):
        for name in (f"._{path.name}", ".DS_Store", "Thumbs.db", "notes.txt"):
            path.with_name(name).write_bytes(b"\0\5\26\7")


def odd_path(run):
    return run.rename(run.with_name("lr=3e-4 [best] (模型) é*?"))


def links(run):
    for number, path in enumerate([path for path in run.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(run.parent / f"blob{number}"))
    run.with_name("link").symlink_to(run)
    return run.with_name("link")


def read_only(run):
    for path in [run, *run.rglob("*")]:
        path.chmod(0o555)


def one_ranks_file(run):
    return ckptlab.open(run)._index.records[-1].file.path


def per_node(run):
    other = shutil.copytree(run, run.with_name("node1"))
    for number, path in enumerate(sorted(path.relative_to(run) for path in run.rglob("*") if path.is_file())):
        ((run, other)[number % 2] / path).unlink()
    return [run, other]


def home(run):
    return f"~/{run.name}"


def relative(run):
    return f"./{run.name}/"


HABITS = [no_latest, edited_text, renamed_step, litter, odd_path, links, read_only, one_ranks_file, per_node, home]


@pytest.mark.parametrize("habit", [*HABITS, relative])
@pytest.mark.parametrize("name", sweep(NAMES, NAMES[:3]))
def test_same_as_the_clean_folder(name, habit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    clean, run = ckptlab.open(case(name).path), shutil.copytree(case(name).path, tmp_path / "run")
    ck = ckptlab.open(habit(run) or run)
    assert (ck.format, ck.step, ck.topology) == (clean.format, clean.step, clean.topology)
    assert contents(ck) == contents(clean)
    findings = ck.check()
    assert set(findings["code"][findings["severity"] != "info"]) <= ({"bad-latest"} if habit is renamed_step else set())


def test_an_earlier_step_is_not_taken_for_a_renamed_one(tmp_path):
    run = case("ds-run-three-tags").copy(tmp_path).path
    shutil.rmtree(run / "global_step10")
    (run / "global_step9").rename(run / "best")
    with pytest.raises(ckptlab.CkptlabError, match="global_step2, best"):
        ckptlab.open(run)


def test_two_runs_are_listed(tmp_path):
    for name in ("baseline", "tuned"):
        shutil.copytree(case(NAMES[0]).path, tmp_path / name)
    for verb in (ckptlab.open, ckptlab.check):
        with pytest.raises(ckptlab.CkptlabError, match="baseline, tuned"):
            verb(tmp_path)
