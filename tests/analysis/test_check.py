"""Verdicts: on particular faults, and in the shell."""

import json
import pickle
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import case, raw
from damage import verdicts
from safetensors.torch import save_file

import ckptlab
from ckptlab.analysis.checks import floats
from ckptlab.cli import main
from ckptlab.core.regions import ranges
from ckptlab.errors import CancelledError

ROOT = Path(__file__).parents[2]
ZERO2 = case("ds-zero2-bf16-dp4-accum2")


def deep(path):
    return ckptlab.check(path, deep=True, progress=False)


def test_findings_do_not_depend_on_where_slices_end(set_limits):
    ck = case("ds3d-bloom-tp2-pp2-dp2-drift").open()
    whole = ck.check(deep=True, progress=False)
    set_limits(slice_bytes=400, task_bytes=1024)
    assert ck.check(deep=True, progress=False).equals(whole)


def test_every_fault_is_reported(tmp_path):
    copy = ZERO2.copy(tmp_path)
    lost, empty = copy.file("*rank_1_mp*"), copy.file("*rank_3_mp*")
    lost.unlink()
    empty.write_bytes(b"")
    rows = ckptlab.check(copy.path).set_index("code")
    assert set(rows.index) == {"missing-file", "damaged-file", "gap", "bad-latest"}
    assert list(rows.loc["missing-file", ["file", "rank"]]) == [str(lost), 1]
    assert list(rows.loc["damaged-file", ["file", "rank"]]) == [str(empty), 3]
    with pytest.raises(ckptlab.CkptlabError) as caught:
        copy.open()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("text", ["global_step4", "", "unfinished"])
def test_latest_names_a_bad_save(text, tmp_path):
    run = ZERO2.copy(tmp_path).path
    (run / "unfinished").mkdir()
    (run / "latest").write_text(text)
    assert ckptlab.check(run).set_index("code").loc["bad-latest", "file"] == str(run / "latest")
    assert ckptlab.check(run, tag="global_step3").empty


def test_what_is_no_checkpoint_gets_no_verdict(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ckptlab.CkptlabError):
            ckptlab.check(path)


@pytest.mark.parametrize(("code", "change"), [("gap", -1), ("overlap", 1)])
def test_a_fault_in_the_cover_of_a_moment_stops_jobs(code, change, tmp_path):
    index = ZERO2.open()._index
    numbers, rows = ranges(0 * index.table.counts, index.table.counts)
    table = index.table.with_runs(rows, numbers, numbers + 1)  # a row for each piece
    stop = table.stop.copy()
    tensor = next(t for t, info in enumerate(table.tensors) if info.state == "exp_avg" and len(table.primaries(t)) > 1)
    stop[table.primaries(tensor)[0]] += change
    ck = ckptlab.Checkpoint(replace(index, table=replace(table, stop=stop, width=stop - table.start + table.lead)))
    assert ck.check()[["code", "name"]].values.tolist() == [[code, table.tensors[tensor].name]]
    for job in (ck.merge, ck.reshape(dp=2).write):
        with pytest.raises(ckptlab.CkptlabError, match="exp_avg"):
            job(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["model.safetensors", "weights.pt"])
@pytest.mark.parametrize(
    ("empty", "expected"), [("a", {("error", "not-gathered")}), ("ab", {("error", "placeholders")})]
)
def test_even_one_empty_weight_is_an_error(name, empty, expected, tmp_path):
    save = save_file if name.endswith("safetensors") else torch.save
    save({f"{key}.weight": torch.zeros(0 if key in empty else 3) for key in "abc"}, tmp_path / name)
    assert verdicts(ckptlab.check(tmp_path)) == verdicts(ckptlab.check(tmp_path / name)) == expected


@pytest.mark.parametrize(("name", "pattern"), [(ZERO2.name, "*model_states.pt"), ("dcp-fsdp2-dp2-tp2", "__1_0.distcp")])
def test_records_without_pieces_are_summed(name, pattern, tmp_path):
    copy = case(name).copy(tmp_path)
    path = copy.file(pattern)
    path.write_bytes(path.read_bytes().replace(b"OrderedDict", b"OrderedDicu", 1))
    findings = deep(copy.path)
    (row,) = findings[findings["code"] == "bad-checksum"].itertuples()
    assert row.file == str(path)
    assert "data.pkl" in row.message


def test_dead_storage_may_hold_anything(tmp_path):
    torch.save({"weight": torch.tensor([1.0, 2.0, torch.nan])[:2]}, tmp_path / "model.pt")
    assert deep(tmp_path).empty


@pytest.mark.parametrize("dtype", [name for name in floats.LAYOUTS if "complex" not in name])
def test_bits_are_counted_as_torch_counts(dtype):
    values = torch.tensor([0.0, -0.0, 1, -1, -2, torch.nan, -torch.nan, torch.inf, -torch.inf]).to(
        getattr(torch, dtype)
    )
    wide = values.double()
    counts = [wide.isnan().sum(), wide.isinf().sum(), (wide.isfinite() & (wide < 0)).sum()]
    assert floats.census(raw(values).numpy(), dtype).tolist() == counts
    assert [floats.looks_wrong(raw(one).numpy(), dtype, False) for one in values] == (~wide.isfinite()).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_is_torchs(dtype):
    values = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    ours = floats.narrowed(raw(values).numpy(), "float32", dtype)
    assert np.array_equal(ours, raw(values.to(getattr(torch, dtype))).numpy())


def test_progress_and_cancel():
    seen, cancel = [], threading.Event()
    ZERO2.open().check(deep=True, progress=lambda done, total: seen.append(done / total))
    assert seen == sorted(seen)
    assert seen[-1] == 1
    with pytest.raises(CancelledError):
        ZERO2.open().check(deep=True, progress=lambda *_: cancel.set(), cancel=cancel)


def test_a_deep_check_needs_no_torch():
    code = "import sys, ckptlab; ckptlab.check(sys.argv[1], True); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, ZERO2.path], check=True, capture_output=True)


def test_the_command(tmp_path, capsys):
    copy = ZERO2.copy(tmp_path)
    assert main(["check", str(copy.path), "--deep"]) == 0
    assert "0 errors" in capsys.readouterr().out
    copy.file("*rank_1_mp*").unlink()
    assert main(["check", str(copy.path), "--json"]) == 1
    assert "missing-file" in [row["code"] for row in json.loads(capsys.readouterr().out)["findings"]]
    assert main(["check", str(tmp_path / "absent")]) == 2


def test_the_page_lists_every_code():
    package = ROOT / "ckptlab"
    others = package / "api/checking.py", package / "core/overlap.py"
    ours = "".join(path.read_text() for path in [*package.glob("analysis/checks/*.py"), *others])
    readers = "".join(path.read_text() for path in package.glob("formats/**/*.py"))
    codes = {*re.findall(r'"([a-z]+(?:-[a-z]+)+|gap|overlap|assumption)"', ours)}
    codes |= {*re.findall(r'\b(?:[fF]ault\(\s*|warning=)"([a-z-]+)"', readers)}
    page = (ROOT / "docs/checks.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \| (?:error|warning|info) ", page, re.MULTILINE)) == codes
