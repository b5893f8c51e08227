"""Saving what survives."""

import json
import shutil

import pytest
from cases import assert_same, case, identical
from safetensors.torch import load_file

import ckptlab
from ckptlab.cli import main

ZERO2 = case("ds-zero2-bf16-dp4-accum2")


def without(source, pattern, tmp_path):
    copy = source.copy(tmp_path)
    copy.file(pattern).unlink()
    return copy


def merged(ck, out):
    with pytest.warns(ckptlab.CkptlabWarning, match="is damaged"):
        ck.merge(out, progress=False)
    return load_file(out / "model.safetensors"), json.loads((out / "rescue.json").read_text())


def test_the_weights_stand_in_for_a_lost_optimizer_shard(tmp_path):
    ck = without(ZERO2, "*rank_1_mp*", tmp_path).open(rescue=True)
    tensors, note = merged(ck, tmp_path / "out")
    rounded, truth = note["weight_in_place_of_master"], ZERO2.weights()
    assert 0 < len(rounded) < len(truth)
    assert_same(tensors, {name: value.bfloat16() if name in rounded else value for name, value in truth.items()})
    assert set(ck.lost["name"][ck.lost["state"] == "master"]) == set(rounded)
    assert note["lacks"] == []
    assert "zero_pp_rank_1_" in note["faults"][0]
    assert "missing-file" in set(ck.check(deep=True, progress=False)["code"])
    assert len(ck.files)
    with pytest.raises(ckptlab.CkptlabError, match="is missing"):
        ck.reshape(dp=2).write(tmp_path / "resume")


def test_a_replica_stands_in_for_a_lost_primary(tmp_path):
    source = case("ds3d-llama-tp2-pp1-dp3-zero1")
    ck = without(source, "layer_02-model_00*", tmp_path).open(rescue=True)
    names = ck.lost["name"][ck.lost["outcome"] == "from a replica"]
    assert len(names)
    assert all(identical(ck.tensor(name, "weight"), source.open().tensor(name, "weight")) for name in names)


def test_a_replicated_job_loses_nothing_with_one_rank(tmp_path):
    source = case("torch-dtensor-hsdp-tied")
    ck = without(source, "model_*rank_0.pt", tmp_path).open(rescue=True)
    tensors, note = merged(ck, tmp_path / "out")
    assert_same(tensors, source.weights())
    assert note["lacks"] == []


@pytest.mark.parametrize(
    ("name", "pattern"), [("hf-sharded-safetensors", "model-00002*"), ("megatron-dist-moe-ep2", "__1_0.distcp")]
)
def test_the_output_says_what_it_lacks(name, pattern, tmp_path):
    tensors, note = merged(without(case(name), pattern, tmp_path).open(rescue=True), tmp_path / "out")
    truth = case(name).weights()
    assert note["lacks"]
    assert sorted([*tensors, *note["lacks"]]) == sorted(truth)
    assert all(identical(tensors[name], truth[name]) for name in tensors)


def test_nothing_is_taken_from_another_step(tmp_path):
    copy = case("ds-run-three-tags").copy(tmp_path)
    shutil.copy(copy.path / "global_step2/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", copy.path / "global_step10")
    tensors, _ = merged(copy.open(rescue=True), tmp_path / "out")
    assert_same(tensors, {name: value.to(tensors[name].dtype) for name, value in copy.weights().items()})


def test_a_sound_checkpoint_loses_nothing():
    ck = ZERO2.open(rescue=True)
    assert ck.lost.empty
    assert ck.assumptions == ZERO2.open().assumptions


def test_with_nothing_whole_it_refuses(tmp_path):
    with pytest.raises(ckptlab.CkptlabError, match=r"\.metadata"):
        without(case("dcp-fsdp2-dp2-tp2"), ".metadata", tmp_path).open(rescue=True)


def test_only_when_asked_for(tmp_path, capsys):
    source, out = str(without(ZERO2, "*rank_1_mp*", tmp_path).path), tmp_path / "out"
    assert main(["merge", source, str(out)]) == 2
    assert not out.exists()
    assert main(["merge", source, str(out), "--rescue"]) == 0
    assert (out / "rescue.json").exists()
    assert main(["inspect", source, "--rescue"]) == 0
    assert "gone" in capsys.readouterr().out
