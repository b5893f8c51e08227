"""Listing the checkpoints under a folder, and where their bytes went."""

import json
import shutil

import pytest
from cases import case, fingerprint
from sweeps import corpus

import ckptlab
from ckptlab.cli import main


@pytest.fixture
def runs(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(case("ds-run-three-tags").path, tmp_path / name)
    (tmp_path / "b/global_step10/mp_rank_00_model_states.pt").write_bytes(b"")
    (tmp_path / "b/global_step11").mkdir()
    (tmp_path / "a/best").symlink_to("global_step9")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    return tmp_path


def test_the_newest_good_step_of_each_run(runs):
    before = fingerprint(runs / "b")
    rows = ckptlab.scan(runs)
    assert list(rows["verdict"]) == ["good"] * 5 + ["error"] * 2
    assert list(rows["path"][rows["newest_good"]]) == [str(runs / "a/global_step10"), str(runs / "b/global_step9")]
    assert rows.loc[0, ["format", "step", "dp", "zero_stage"]].tolist() == ["deepspeed", 2, 2, 2]
    assert rows.loc[0, "bytes"] == sum(path.stat().st_size for path in (runs / "a/global_step2").iterdir())
    assert "mp_rank_00_model_states.pt is empty" in rows.loc[5, "reason"]
    assert fingerprint(runs / "b") == before


@pytest.mark.parametrize("source", [one for one in corpus() if one.id != "ds-run-three-tags"])
def test_each_format_is_one_row_and_its_bytes_add_up(source):
    ck = source.open()
    rows = ckptlab.scan(source.folder / "checkpoint", hints=source.hints)
    assert rows[["format", "verdict", "newest_good"]].values.tolist() == [[ck.format, "good", True]]
    shares = [float(text.split()[-1].rstrip("%")) for bars in ck.plot.disk().data for text in bars.text]
    assert sum(shares) == pytest.approx(100, abs=0.4)


def test_a_trainers_steps_are_one_run(tmp_path):
    for step in (3, 20):
        shutil.copytree(case("ds-zero0-bf16-dp2").path, tmp_path / f"checkpoint-{step}")
    rows = ckptlab.scan(tmp_path)
    assert (set(rows["run"]), list(rows["newest_good"])) == ({str(tmp_path)}, [False, True])


def test_a_quick_scan_of_a_diverged_run_says_that_its_choice_is_unproved(capsys):
    quick, deep = (ckptlab.scan(ckptlab.bundled.run(), deep).query("newest_good").iloc[0] for deep in (False, True))
    assert (quick["step"], quick["checked"], deep["step"], deep["checked"]) == (60, "spot check", 50, "every byte")
    assert "deep scan" in quick["reason"]
    assert deep.isna()["reason"]
    main(["scan", str(ckptlab.bundled.run())])
    lines = capsys.readouterr().out.splitlines()
    assert ["spot check" in line for line in lines if line.endswith("*")] == [True]
    assert f"  {quick['reason']}" in lines


def test_the_command(runs, capsys):
    assert main(["scan", str(runs / "b"), "--deep"]) == 1
    assert "is empty" in capsys.readouterr().out
    assert main(["scan", str(runs / "b/global_step2"), "--json"]) == 0
    assert [row["step"] for row in json.loads(capsys.readouterr().out)["checkpoints"]] == [2]
    (runs / "nothing").mkdir()
    assert main(["scan", str(runs / "nothing")]) == 0
    assert "0 checkpoints" in capsys.readouterr().out
