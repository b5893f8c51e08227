"""What holds for every checkpoint of the corpus, whoever wrote it."""

from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from cases import CASES, assert_same, fingerprint, identical, raw
from safetensors.torch import load_file, save_file
from sweeps import corpus

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
swept = pytest.mark.parametrize("case", corpus())
DEGREES = "tp pp dp ep"
# Every value in case.json must be found, apart from these, which may be None. The first pattern that matches counts.
UNRECORDED = {
    "dcp-fsdp2-dp2-tp2": "ep step",  # the recipe saves no step of the trainer
    "dcp-*": "ep",  # chunks show how a tensor was cut, and not which ranks shared experts
    "torch-dtensor-*": "ep",
    "torch-llama2-*": "dp ep",  # a file for each tensor-parallel rank, and no more
    "torch-*": DEGREES,  # whole tensors say nothing of the job
    "hf-*": DEGREES,
    "paddle-inference": DEGREES,
    "paddle-*distcp-*": f"{DEGREES} zero_stage",  # the metadata has offsets and no mesh
    "paddle-fleet-*": "ep",  # the files' names have the other degrees
    "paddle-static-*": "tp pp ep",  # dp is a hint
}


@each_case
def test_weights_are_the_live_models(case):
    assert_same(case.open().state_dict(), case.weights())


@each_case
def test_moments_are_the_live_optimizers(case):
    ck, moments = case.open(), case.moments()
    rows = ck.tensors[ck.tensors["state"].isin(["exp_avg", "exp_avg_sq", "unnamed"])]
    held = {raw(ck.tensor(row.name, row.state)).numpy().tobytes() for row in rows.itertuples()}
    assert held == {raw(want).numpy().tobytes() for want in moments.values()}  # as sets, since ties repeat some
    assert "unnamed" not in set(rows["state"])
    assert [key for key, want in moments.items() if not identical(ck.tensor(*key), want)] == []


@swept
def test_a_slice_is_that_part_of_the_whole(case):
    ck = case.open()
    for row in ck.tensors.itertuples():
        whole, index = ck.tensor(row.name, row.state), tuple(slice(n // 3, n - n // 4) for n in row.shape)
        assert (whole.shape, str(whole.dtype)) == (row.shape, f"torch.{row.dtype}")
        assert identical(ck.tensor(row.name, row.state, index), whole[index])


@each_case
def test_merge_writes_the_weights_and_leaves_the_source_alone(case, tmp_path):
    before = fingerprint(case.folder)
    result = case.open().merge(tmp_path / "out", progress=False, sync=False)
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), case.weights())
    assert result.bytes == result.files[0].stat().st_size
    assert fingerprint(case.folder) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@each_case
def test_degrees_and_step_are_those_of_the_job(case):
    ck, facts = case.open(), case.facts
    got = {axis: getattr(ck.topology, axis) for axis in DEGREES.split()} | {"step": ck.step}
    if facts["zero_stage"] is None:  # a job without ZeRO
        assert ck.topology.zero_stage in (None, 0)
    else:
        got["zero_stage"] = ck.topology.zero_stage
    unrecorded = next((keys for pattern, keys in UNRECORDED.items() if fnmatch(case.name, pattern)), "").split()
    assert got == {key: None if key in unrecorded and got[key] is None else facts[key] for key in got}


@each_case
def test_primaries_cover_each_tensor_exactly(case):
    ck = case.open()
    primaries = ck.shards[ck.shards["role"] == "primary"]
    held = primaries.groupby(["name", "state"], observed=True)["bytes"].sum().to_dict()
    assert held == {(row.name, row.state): row.bytes for row in ck.tensors.itertuples() if row.bytes}


@each_case
def test_frames_agree_on_bytes(case):
    ck = case.open()
    assert ck.layers["bytes"].sum() == ck.tensors["bytes"].sum()
    saved = ck.ranks.set_index("rank")["bytes"]
    assert saved[saved > 0].to_dict() == ck.shards.groupby("rank", dropna=False)["bytes"].sum().to_dict()
    assert (ck.ranks.filter(like="_bytes").sum(axis=1) == ck.ranks["bytes"]).all()
    if "odd-tensors" not in case.name:  # its views share their bytes
        assert ck.files["payload_bytes"].sum() == ck.tensors["bytes"].sum()
        assert ck.files[["payload_bytes", "copy_bytes"]].sum().sum() == ck.shards["bytes"].sum()


@each_case
def test_files_add_up_to_their_size_on_disk(case):
    files = case.open().files
    parts = files.filter(like="_bytes")
    assert (parts >= 0).all().all()
    assert (parts.sum(axis=1) == files["bytes"]).all()
    on_disk = {path.as_posix(): path.stat().st_size for path in case.folder.rglob("*") if path.is_file()}
    for row in files[files["link_to"].isna()].itertuples():
        assert row.bytes in [size for path, size in on_disk.items() if path.endswith(f"/{row.file}")]


@pytest.mark.parametrize(("name", "save"), [("stray.safetensors", save_file), ("extras/stray", torch.save)])
@swept
def test_a_stray_file_of_tensors_is_named(case, tmp_path, name, save):
    copy = case.copy(tmp_path)
    step = Path(copy.open().path)
    stray = (step if step.is_dir() else step.parent) / name
    stray.parent.mkdir(exist_ok=True)
    save({"head.weight": torch.ones(2, 3)}, stray)
    try:
        ck = copy.open(step.parent if copy.path.is_file() else None)
    except ckptlab.CkptlabError as error:  # of two lone files, neither is the checkpoint
        assert step.is_file() and name in str(error)
        return
    assert ck.files.loc[ck.files["unused"] == "all", "file"].str.endswith(name).sum() == 1
    assert str(stray) in set(ck.check().query("code == 'unused-file'")["file"])
    with pytest.warns(ckptlab.CkptlabWarning, match=name):
        result = ck.merge(tmp_path / "out", progress=False, sync=False)
    assert any(name in text for text in result.unused)
    assert_same(load_file(result.files[0]), case.weights())


@each_case
def test_a_plan_gets_all_of_its_bytes_from_the_source(case):
    plan = case.open().reshape(pp=2, dp=5)
    owned = plan.ranks.set_index("rank")["bytes"]
    assert plan.transfers.groupby("target_rank")["bytes"].sum().to_dict() == owned[owned > 0].to_dict()
