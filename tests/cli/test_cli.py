"""The command line."""

import json
import subprocess
import sys

import pytest
from cases import assert_same, case
from safetensors.torch import load_file

import ckptlab
from ckptlab.cli import main

THIRDS = case("ds3d-gpt-qkv-thirds-tp2")


def test_inspect_prints_the_layout_the_assumptions_and_tables(capsys):
    assert main(["inspect", str(THIRDS.path)]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("tp=2 pp=1 dp=1 ZeRO-1", "Assumed:", "embedding", "tp_rank"))


def test_inspect_as_json(capsys):
    assert main(["inspect", str(THIRDS.path), "--json", "--show", "tensors"]) == 0
    facts = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (facts["version"], facts["step"], facts["topology"]["tp"]) == (1, 3, 2)
    assert facts["tensors"][0]["shape"] == [48, 16]


def test_inspect_shows_the_shards_of_a_name_a_state_or_a_rank(capsys):
    shards = ckptlab.open(THIRDS.path).shards
    name = shards["name"][0]
    for words, query in (
        (["--rank", "0"], "rank == 0"),
        (["--name", name, "--state", "master"], "name == @name and state == 'master'"),
        (["--rank", "9"], "rank == 9"),
    ):
        assert main(["inspect", str(THIRDS.path), "--json", *words]) == 0
        wanted = shards.query(query).to_json(orient="records")
        assert json.loads(capsys.readouterr().out)["shards"] == json.loads(wanted)


def test_a_merge_imports_nothing_that_only_other_commands_need(tmp_path):
    script = "import sys; from ckptlab.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "merge", THIRDS.path, tmp_path / "out"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert (tmp_path / "out").is_dir()
    assert not loaded & {"pandas", "torch", "ckptlab.transforms.combine", "ckptlab.api.plan", "ckptlab.report"}


def test_merge_with_a_hint_and_a_cast(tmp_path):
    options = ["--hint", "qkv_layout=blocks", "--dtype", "bf16", "--no-sync"]
    assert main(["merge", str(THIRDS.path), str(tmp_path / "out"), *options]) == 0
    want = {name: value.bfloat16() for name, value in THIRDS.weights().items()}
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), want)


def test_merge_warns_of_an_assumption_in_one_line(tmp_path, capsys):
    assert main(["merge", str(THIRDS.path), str(tmp_path / "out")]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ckptlab: warning: ")


@pytest.mark.parametrize(
    "words",
    [[], ["inspect", "nowhere"], ["inspect", str(THIRDS.path), "--hint", "colour=red"], ["merge", str(THIRDS.path)]],
)
def test_bad_input_is_one_line_and_exit_2(words):
    done = subprocess.run([sys.executable, "-m", "ckptlab", *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_reshape_previews_without_an_output_and_exits_1_on_an_error(capsys):
    assert main(["reshape", str(THIRDS.path), "--tp", "3"]) == 1
    assert "tp=3 does not divide the 4 attention heads" in capsys.readouterr().out


def test_reshape_writes_what_its_dry_run_lists(tmp_path, capsys):
    words = ["reshape", str(THIRDS.path), str(tmp_path / "out"), "--dp", "3", "--hint", "qkv_layout=blocks", "--json"]
    assert main([*words, "--dry-run"]) == 0
    listed = {row["file"]: row["bytes"] for row in json.loads(capsys.readouterr().out)["files"]}
    assert main([*words, "--no-sync"]) == 0
    assert {name: (tmp_path / "out" / name).stat().st_size for name in listed} == listed
