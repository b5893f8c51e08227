import functools
import json
import re
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from sweeps import sweep

import ckptlab
from ckptlab import CkptlabError, bundled
from ckptlab.formats.paddle.static import shard_owners
from ckptlab.formats.programs import program_files
from ckptlab.storage.containers import paddle_dump, paddle_program
from ckptlab.storage.folders import locate

ARCHIVES = Path(__file__).parents[1] / "programs"
JOBS = sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz"))
FAULTS = {
    "broken-broadcast-twice": "sent-twice",
    "broken-fill-after-broadcast": "overwritten",
    "broken-missing-broadcast": "not-broadcast",
    "broken-no-sync-after-broadcast": "no-comm-sync",
    "broken-no-sync-after-dp": "no-comm-sync",
    "broken-no-sync-after-reduce": "no-comm-sync",
    "broken-no-sync-before-reduce": "no-calc-sync",
    "broken-wrong-root": "ranks-disagree",
}


@pytest.fixture(scope="module")
def unpack(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
            for member in archive:
                (folder / member.name).write_bytes(archive.extractfile(member).read())
        return folder

    return folder_of


@pytest.fixture
def copy(unpack, tmp_path):
    def files_of(name, pattern="main_sharding_*"):
        for path in unpack(name).glob(pattern):
            shutil.copy(path, tmp_path)
        return tmp_path

    return files_of


def edit(path, change):
    """`change` edits a dump's lines in place."""
    lines = path.read_text().splitlines()
    change(lines)
    path.write_text("\n".join(lines))


def first(lines, pattern):
    return next(number for number, line in enumerate(lines) if re.search(pattern, line))


def plain(frame, columns):
    return [[None if value is pd.NA else value for value in row] for row in frame[columns].astype(object).to_numpy()]


@pytest.mark.parametrize("pattern", ["*.pdmodel", "main_sharding_*"])
@pytest.mark.parametrize(
    "name", sweep(JOBS, ["pp2-optsharding2-fused", "sharding2-amp", "sharding2-tp2", "v3-sharding2-dp2"])
)
def test_a_job_is_read_as_paddle_reads_it(unpack, copy, name, pattern):
    expected = json.loads((unpack(name) / "expected.json").read_text())
    programs = ckptlab.open_programs(copy(name, pattern))
    ops, owners = programs.ops, programs.owners
    fused = {mb: programs.fuse(float(mb)) for mb in expected["ranks"][0]["fusion"]["groups_by_size_mb"]}
    columns = ["block", "type", "op", "variable", "bytes", "ring", "root"]
    for rank in expected["ranks"]:
        number = rank["rank"]
        assert plain(ops[ops["rank"] == number], columns) == [[op[key] for key in columns] for op in rank["comm_ops"]]
        shards = rank["global_param2device"]
        sizes = {parameter["name"]: parameter["bytes"] for parameter in rank["parameters"]}
        own = owners[owners["rank"] == number]
        mine = {name: at for name, at in shards.items() if at == rank["shard_index"]}
        assert dict(plain(own, ["variable", "sharding_rank"])) == mine
        assert dict(plain(own[own["cast_of"].isna()], ["variable", "bytes"])).items() <= sizes.items()
        assert shard_owners(list(sizes.values()), max(shards.values()) + 1) == [shards[key] for key in sizes]
        for mb, groups in fused.items():
            assert groups[groups["rank"] == number]["variables"].tolist() == rank["fusion"]["groups_by_size_mb"][mb]
    degrees = [f"{axis} {expected[axis]}" for axis in ("tp", "sharding", "pp", "dp") if expected[axis] > 1]
    assert f"  {', '.join(degrees)}\n" in repr(programs)

    findings = programs.check()
    if expected["damaged_rank"] is None:
        assert findings.empty
    else:
        assert set(findings["rank"]) == {expected["damaged_rank"]}
        assert all(file.startswith(f"{programs.path}/") for file in findings["file"])
        assert FAULTS[name] in set(findings["code"])


def test_a_dump_gives_the_same_program(unpack):
    folder = unpack("sharding2-dp2-merge4")
    text = paddle_dump.load(locate(folder / "main_sharding_1")[1])
    binary = paddle_program.load(locate(folder / "rank_1.pdmodel")[1])
    assert len(text.blocks) == 3
    for ours, theirs in zip(text.blocks, binary.blocks, strict=True):
        assert (ours.index, ours.parent, ours.variables) == (theirs.index, theirs.parent, theirs.variables)
        assert [(op.type, op.inputs, op.outputs) for op in ours.ops] == [
            (op.type, op.inputs, op.outputs) for op in theirs.ops
        ]


def test_a_cast_follows_its_parameter(copy):
    owners = ckptlab.open_programs(copy("sharding2-amp")).owners.set_index("variable")
    cast = owners.loc["linear_0.w_0.cast_fp16", ["gradient", "rank", "bytes", "cast_of"]]
    assert list(cast) == ["linear_0.w_0.cast_fp16@GRAD", 0, 16 * 48 * 2, "linear_0.w_0"]


def move(lines, pattern, before):
    line = lines.pop(first(lines, pattern))
    lines.insert(first(lines, before), line)


def swap_reduces(lines):
    at = first(lines, "= c_reduce_sum")
    lines[at], lines[at + 1] = lines[at + 1], lines[at]


def all_reduce_instead(lines):
    at = first(lines, "= c_reduce_sum")
    lines[at] = lines[at].replace("c_reduce_sum", "c_allreduce_sum")


def read_gradient(lines, name, after):
    lines.insert(first(lines, after) + 1, f"{{Out=['spare']}} = scale(inputs={{X=['{name}']}}, op_role = 1)")


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("sharding2", swap_reduces, "ranks-disagree"),
        ("sharding2", all_reduce_instead, "wrong-op"),
        ("sharding2", lambda lines: move(lines, "= c_reduce_sum", "= c_broadcast"), "not-computed"),
        ("sharding2", lambda lines: read_gradient(lines, "embedding_0.w_0@GRAD", "= adam"), "not-owner"),
        ("sharding2-amp", lambda lines: move(lines, "= c_allreduce_max", "= c_reduce_sum"), "early-scalar"),
        (
            "sharding2-dp2",
            lambda lines: read_gradient(lines, "linear_12.b_0@GRAD", "linear_12.b_0@GRAD.*= c_sync_comm_stream"),
            "early-read",
        ),
        ("sharding2-dp2-fused", lambda lines: lines.pop(first(lines, "FusedGrad.*= c_sync_calc")), "no-calc-sync"),
        ("sharding2-dp2-fused", lambda lines: lines.pop(first(lines, "c_sync_comm.*ring_id = 2")), "no-comm-sync"),
        ("v3-sharding2-dp2", lambda lines: lines.pop(first(lines, "c_sync_comm.*ring_id = 2")), "no-comm-sync"),
        ("sharding2-dp2-merge4", lambda lines: lines.pop(first(lines, "= c_allreduce_sum")), "ranks-disagree"),
        ("sharding2-tp2", lambda lines: lines.pop(first(lines, "= mp_allreduce_sum")), "ranks-disagree"),
        ("pp2-optsharding2-fused", lambda lines: lines.pop(first(lines, "send_v2")), "ranks-disagree"),
    ],
)
def test_other_damage_is_found(copy, name, change, code):
    folder = copy(name)
    edit(folder / "main_sharding_1", change)
    findings = ckptlab.open_programs(folder).check()
    assert code in set(findings[findings["severity"] == "error"]["code"])


def test_traffic_follows_the_ring_algorithm(copy):
    traffic = ckptlab.open_programs(copy("sharding2")).traffic()
    assert list(traffic) == ["rank", "axis", "op", "what", "calls", "payload_bytes", "wire_bytes"]
    assert traffic.groupby("rank")["payload_bytes"].sum().tolist() == [96_296, 96_296]
    assert (traffic["wire_bytes"] * 2 == traffic["payload_bytes"]).all()


@pytest.mark.parametrize(("name", "repeated"), [("sharding2-dp2-merge4", "sharding"), ("pp2-optsharding2-fused", "pp")])
def test_accumulation_repeats_all_but_the_update(copy, name, repeated):
    programs = ckptlab.open_programs(copy(name))
    with pytest.raises(CkptlabError, match="Give accumulation"):
        programs.traffic()
    one, four = (programs.traffic(accumulation=k).groupby("axis")["wire_bytes"].sum() for k in (1, 4))
    assert (four / one).to_dict() == {repeated: 4, "dp": 1}


def test_an_unknown_batch_gives_unknown_bytes(copy):
    programs = ckptlab.open_programs(copy("sharding2-tp2"))
    assert programs.ops[programs.ops["axis"] == "tp"]["bytes"].isna().all()
    assert "micro_batch" in programs.traffic().attrs["notes"][0]
    traffic = programs.traffic(micro_batch=4)
    assert traffic[traffic["axis"] == "tp"]["wire_bytes"].tolist() == [2 * 4 * 8 * 16 * 4] * 4
    assert not traffic.attrs["notes"]


@pytest.mark.parametrize("file", ["main_sharding_1", "rank_1.pdmodel"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_cut_file_is_named(copy, file, kept):
    path = copy("sharding2", file) / file
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(CkptlabError, match=f"{file} is not a whole Paddle program"):
        ckptlab.open_programs(path.parent)


def test_a_file_cut_between_blocks_is_named(copy):
    path = copy("sharding2-dp2-merge4") / "main_sharding_1"
    path.write_text(path.read_text().partition("{ // block_idx:2")[0])
    with pytest.raises(CkptlabError, match=r"main_sharding_1 .* ends before block 2"):
        ckptlab.open_programs(path.parent)


def test_missing_ranks_are_not_passed_over(copy):
    folder = copy("sharding4", "main_sharding_[013]")
    assert ckptlab.open_programs(folder).check()["code"].tolist() == ["missing-rank"]
    (folder / "main_sharding_3").unlink()
    programs = ckptlab.open_programs(folder)
    assert programs.check()["code"].tolist() == ["not-compared"]
    assert set(programs.owners["sharding_rank"]) == {0, 1}
    with pytest.raises(CkptlabError, match="every rank's program"):
        programs.traffic()


def test_the_layout_of_a_larger_job_is_found(unpack, tmp_path):
    for rank in range(12):
        shutil.copy(unpack("v3-sharding2-dp2") / f"main_sharding_{rank % 2}", tmp_path / f"main_sharding_{rank}")
    assert "sharding 2, dp 6\n" in repr(ckptlab.open_programs(tmp_path))


def test_bad_arguments(tmp_path):
    with pytest.raises(CkptlabError, match="holds no rank's program"):
        ckptlab.open_programs(tmp_path)
    for name in ("a_0.pdmodel", "b_0.pdmodel"):
        (tmp_path / name).touch()
    with pytest.raises(CkptlabError, match=r"b_0\.pdmodel does not name a rank of its own"):
        program_files(*locate(tmp_path))
    programs = ckptlab.open_programs(bundled.programs())
    for call in (lambda: programs.fuse(0), lambda: programs.fuse("32"), lambda: programs.traffic(accumulation=2)):
        with pytest.raises(CkptlabError, match="The programs in"):
            call()


def test_the_sample_prints_and_plots():
    assert bundled.programs() not in bundled.samples().values()
    programs = ckptlab.open_programs(bundled.programs())
    assert "no findings" in repr(programs) and "no findings" in programs._repr_html_()
    counts = {bar.name: sum(bar.y) for bar in programs.plot.message_sizes().data}
    assert counts == programs.ops["op"].value_counts().to_dict()
    assert {bar.name for bar in programs.plot.traffic().data} == set(counts)
