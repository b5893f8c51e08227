"""Every format, damaged in every way: a finding names the file, or no tensor has changed."""

import shutil

import pytest
from cases import case
from damage import file_trials, naming, replaced, value_trials
from sweeps import corpus

import ckptlab

each_case = pytest.mark.parametrize("source", corpus())


@each_case
def test_a_damaged_file_is_named_and_never_rescued_wrongly(source, tmp_path):
    assert list(file_trials(source.copy(tmp_path), per_kind=1)) == []


@each_case
def test_a_changed_value_is_named(source, tmp_path):
    assert list(value_trials(source.copy(tmp_path))) == []


@pytest.mark.parametrize(
    "name",
    [
        "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
        "mp_rank_00_model_states.pt",
    ],
)
def test_a_file_of_another_step_is_the_one_blamed(name, tmp_path):
    run = case("ds-run-three-tags").copy(tmp_path).path
    shutil.copy(run / "global_step2" / name, run / "global_step10")
    findings = ckptlab.check(run)
    assert set(findings["file"][findings["code"] == "foreign-file"]) == {str(run / "global_step10" / name)}
    with pytest.raises(ckptlab.CkptlabError, match=name):
        ckptlab.open(run).merge(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("ds-zero3-lora-dp3", "ds-0.16-zero3-bf16-dp4"), ("ds-zero2-bf16-dp4-accum2", "ds-0.9-zero2-bf16-dp3")],
)
def test_a_file_of_another_world_size_is_the_one_blamed(ours, theirs, rank, tmp_path):
    copy, pattern = case(ours).copy(tmp_path), f"*rank_{rank}_mp*optim_states.pt"
    with replaced(path := copy.file(pattern), case(theirs).file(pattern).read_bytes()):
        findings = ckptlab.check(copy.path)
    foreign = findings[findings["code"] == "foreign-file"]
    assert (list(foreign["file"]), list(foreign["rank"])) == ([str(path)], [rank])


@pytest.mark.parametrize(
    ("name", "pattern", "leftover"),
    [
        ("ds-zero2-bf16-dp4-accum2", "*optim_states.pt", "bf16_zero_pp_rank_4_mp_rank_00_optim_states.pt"),
        ("dcp-fsdp2-dp2-tp2", "*.distcp", "__4_0.distcp"),
        ("megatron-dist-moe-ep2", "*.distcp", "__2_0.distcp"),
        ("hf-sharded-safetensors", "*.safetensors", "model-00004-of-00004.safetensors"),
        ("dcp-safetensors-dp2-tp2", "*.safetensors", "shard-00001-model-00002-of-00002.safetensors"),
        ("torch-dtensor-hsdp-tied", "model_*", "model_world_size_8_rank_7.pt"),
    ],
)
def test_a_leftover_is_named(name, pattern, leftover, tmp_path):
    copy = case(name).copy(tmp_path)
    path = shutil.copy(copy.file(pattern), copy.file(pattern).with_name(leftover))
    assert len(naming(ckptlab.check(copy.path, hints=copy.hints), path))
