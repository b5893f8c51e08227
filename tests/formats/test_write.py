"""Writing a reshape: round trips at seeded degrees, what is carried, and what is refused."""

import os
import random
import sys
import zipfile

import pytest
import torch
from cases import CASES, case, fingerprint, identical
from sweeps import corpus, sweep

import ckptlab
from ckptlab import CkptlabError
from ckptlab.storage.containers import sniffing, zips
from ckptlab.storage.containers.unpickling import fields, global_name
from ckptlab.storage.folders import locate

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
LLAMA, PLAIN = case("ds3d-llama-tp2-pp1-dp3-zero1"), case("ds3d-plain-pp3-dp2")
NATIVE = [one for one in CASES if one.name.startswith(("ds", "modelscope")) and "universal" not in one.name]


def write(plan, out, format=None, **options):
    return plan.write(out, format, **{"progress": False, "sync": False} | options)


def assert_carried(source, output):
    """Bit for bit, in the rows that both have: the vocabulary's padding may differ."""
    named = source.tensors[~source.tensors["state"].isin(["unnamed", "weight", "master"])]
    for name, state in [
        *((name, None) for name in source.state_dict()),
        *zip(named["name"], named["state"], strict=True),
    ]:
        ours, theirs = source.tensor(name, state), output.tensor(name, state)
        if ours.shape != theirs.shape:
            assert "embed" in name or "head" in name or "output_layer" in name
            ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
        assert identical(ours, theirs.to(ours.dtype)), (name, state)


def legal_plan(ck, seed):
    """Seeded degrees at which the source's own format can be written."""
    draw = random.Random(seed)
    for _ in range(200):
        stage = draw.choice([ck.topology.zero_stage, 1, 2, 3])
        degrees = [draw.choice(choices) for choices in ([1, 2, 4], [1, 1, 2], [1, 2, 3, 4, 5, 7], [1, 1, 2, 4])]
        plan = ck.reshape(*(degrees if ck.topology.tp > 1 else [1, *degrees[1:]]), stage)
        if "error" not in set(plan.write(dry_run=True).problems["severity"]):
            return plan
    raise AssertionError("no legal plan")


@pytest.mark.parametrize("seed", sweep(range(2), [0]))
@pytest.mark.parametrize("source", NATIVE, ids=lambda one: one.name)
def test_native_round_trip_has_the_tensors_and_the_planned_bytes(source, seed, tmp_path):
    ck = source.open()
    plan = legal_plan(ck, f"{source.name} {seed}")
    result = write(plan, tmp_path / "out")
    output = ckptlab.open(result.path, hints=source.hints)
    assert_carried(ck, output)
    assert (output.format, output.topology, output.step) == (ck.format, plan.topology, ck.step)
    assert list(output.ranks["bytes"]) == list(plan.ranks["bytes"])
    assert result.bytes == plan.write(dry_run=True).bytes


@pytest.mark.parametrize("source", corpus())
def test_any_source_becomes_universal(source, tmp_path):
    ck = source.open()
    assert_carried(ck, ckptlab.open(write(ck.reshape(), tmp_path / "out", "universal").path))


def test_files_are_zips_with_true_crcs_that_torch_loads_and_maps(tmp_path, set_limits):
    set_limits(task_bytes=1000)
    source = case("ds-zero3-buffers-dp3")
    result = write(source.open().reshape(dp=2, zero_stage=2), tmp_path / "out", verify=True)
    assert [zipfile.ZipFile(path).testzip() for path in result.files if path.suffix == ".pt"] == [None] * 3
    saved = torch.load(next(result.path.rglob("mp_rank_00*")), mmap=True)
    assert all(identical(value, source.weights()[name].to(value.dtype)) for name, value in saved["module"].items())
    assert all(isinstance(shape, torch.Size) for shape in saved["param_shapes"][0].values())


def test_zip64_records(tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "ZIP64_FROM", 100)
    result = write(case("hf-peft-lora").open().reshape(), tmp_path / "out", "universal", verify=True)
    file = next(path for path in result.files if path.name == "fp32.pt")
    assert zipfile.ZipFile(file).testzip() is None
    assert identical(torch.load(file)["param"], case("hf-peft-lora").weights()[file.parent.name])


def test_the_trainers_state_is_written_back_with_the_new_degrees(tmp_path):
    result = write(LLAMA.open().reshape(tp=4, pp=2, dp=1), tmp_path / "out")
    saved = sniffing.load(locate(next(result.path.rglob("mp_rank_00*")))[1])
    args = fields(saved["args"])
    assert (args["tensor_model_parallel_size"], args["world_size"], args["padded_vocab_size"]) == (4, 8, 64)
    assert (global_name(args["model_type"]), args["model_type"].args) == ("megatron.core.enums.ModelType", (1,))
    assert ckptlab.open(result.path).metadata["rng_state"] == LLAMA.open().metadata["rng_state"]
    assert "megatron" not in sys.modules


def test_a_loose_fp16_loss_scale_becomes_zeros(tmp_path):
    result = write(case("ds-zero0-fp16-fused-dp2").open().reshape(zero_stage=3), tmp_path / "out")
    saved = sniffing.load(locate(next(result.path.rglob("*optim_states.pt")))[1])["optimizer_state_dict"]
    assert (fields(saved["loss_scaler"])["cur_scale"], saved["dynamic_loss_scale"]) == (128, True)
    assert saved["optimizer_state_dict"]["state"][0]["step"] == 4


def test_modelscope_keeps_its_work_folder(tmp_path):
    out = write(case("modelscope-plug-tp2-dp2").open().reshape(tp=1), tmp_path / "out").path
    assert (out / "output/model/mp_rank_00_model_states.pt").samefile(out / "epoch_10/mp_rank_00_model_states.pt")
    metadata = ckptlab.open(out).metadata
    assert (metadata["epoch"], metadata["configuration"]["megatron"]["tensor_model_parallel_size"]) == (9, 1)


def test_a_target_ranks_state_dict_is_what_deepspeed_saved_for_it():
    saved = torch.load(LLAMA.file("layer_02-model_01*"))
    state_dict = LLAMA.open().reshape().state_dict(1, "weight")
    assert all(identical(state_dict[f"2.{key}"], value) for key, value in saved.items())


def test_partitioned_fragments_join_to_the_whole():
    ck = case("ds-0.9-zero2-bf16-dp3").open()
    plan = ck.reshape(dp=5)
    for name, whole in ck.state_dict("exp_avg").items():
        parts = [plan.state_dict(rank, "exp_avg", partitioned=True)[name].reshape(-1) for rank in range(5)]
        assert identical(torch.cat(parts), whole.reshape(-1))


def test_sources_map_new_ranks_to_old_files():
    sources = LLAMA.open().reshape(dp=1).sources
    assert sources[sources["target_rank"] == 0]["file"].str.contains("model_00|mp_rank_00").all()


def test_given_bounds_decide_the_stages():
    layers = PLAIN.open().reshape(stage_bounds=[0, 3, 10]).layers
    assert list(layers["pp_rank"]) == [0, 0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(CkptlabError, match="3 rising layer numbers"):
        PLAIN.open().reshape(pp=2, stage_bounds=[0, 3])


def test_stages_that_the_source_does_not_reveal_are_refused(tmp_path):
    one_stage = ckptlab.open(write(PLAIN.open().reshape(pp=1), tmp_path / "one").path)
    with pytest.raises(CkptlabError, match=r"stage_bounds.*universal"):
        write(one_stage.reshape(pp=3), tmp_path / "out")
    back = write(one_stage.reshape(stage_bounds=PLAIN.facts["truth"]["stage_bounds"]), tmp_path / "out")
    assert list(ckptlab.open(back.path).ranks["bytes"]) == list(PLAIN.open().ranks["bytes"])


@pytest.mark.parametrize(
    ("source", "degrees", "format", "message"),
    [
        (LLAMA, {"tp": 3}, None, "attention heads"),
        (LLAMA, {}, "gguf", "'dcp' or 'universal'"),
        (case("hf-trainer"), {}, None, "'dcp' or 'universal'"),
        (LLAMA, {}, "trainer-fsdp", "not a step of the Trainer"),
        (case("modelscope-plug-tp2-dp2"), {"zero_stage": 3}, None, "in no group"),
    ],
)
def test_a_refusal_makes_no_file(tmp_path, source, degrees, format, message):
    before = fingerprint(source.folder)
    with pytest.raises(CkptlabError, match=message):
        write(source.open().reshape(**degrees), tmp_path / "out", format)
    assert (os.listdir(tmp_path), fingerprint(source.folder)) == ([], before)


def test_verify_catches_a_wrong_byte_and_removes_the_output(tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: real(fd, bytes(len(data)) if len(data) == 360 else data, at))
    with pytest.raises(CkptlabError, match="differs from the source"):
        write(case("ds-zero2-bf16-dp4-accum2").open().reshape(dp=8, zero_stage=3), tmp_path / "out", verify=True)
    assert os.listdir(tmp_path) == []
