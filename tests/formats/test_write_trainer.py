"""A Trainer's step, written for another backend. tests/peers/test_trainer.py resumes such steps."""

import json
import os

import pytest
from cases import assert_same, case

import ckptlab
from ckptlab import CkptlabError

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SIDE_FILES = {"config.json", "generation_config.json", "scheduler.pt", "trainer_state.json", "training_args.bin"}
OWN = {"deepspeed": {"global_step3", "latest"}, "trainer-fsdp": {"pytorch_model_fsdp_0", "optimizer_0"}}


@pytest.fixture
def step(tmp_path):
    return case("hf-trainer").copy(tmp_path).path


def write(source, out, format, **options):
    plan = ckptlab.open(source).reshape(dp=2, zero_stage=2 if format == "deepspeed" else None)
    return plan.write(out, format, verify=True, progress=False, **options).path


def test_the_optimizers_order_is_an_assumption(step):
    (assumption,) = ckptlab.open(step).assumptions
    assert "the order of llama's parameters" in assumption and "optimizer_groups" in assumption


@pytest.mark.parametrize("formats", [("deepspeed", "trainer-fsdp"), ("trainer-fsdp", "trainer-fsdp", "deepspeed")])
def test_each_output_has_the_trainers_files_and_none_of_another_backend(step, tmp_path, formats):
    (step / "tokenizer.model").write_bytes(b"pieces")
    source = step
    for number, format in enumerate(formats):
        source = write(source, tmp_path / f"{number}/checkpoint-3", format)
        assert set(os.listdir(source)) - {"rng_state.pth"} == SIDE_FILES | OWN[format] | {"tokenizer.model"}
        assert ckptlab.check(source).attrs["can_resume"]
    written, moments = ckptlab.open(source), case("hf-trainer").moments()
    assert_same({key: written.tensor(*key) for key in moments}, moments)


@pytest.mark.parametrize("format", OWN)
def test_a_model_type_of_unknown_order_needs_the_hint(step, tmp_path, format):
    config = json.loads((step / "config.json").read_text())
    (step / "config.json").write_text(json.dumps(config | {"model_type": "named_like_llama"}))
    with pytest.raises(CkptlabError, match="optimizer_groups"):
        write(step, tmp_path / "out", format)


@pytest.mark.parametrize("lost", ["scheduler.pt", "optimizer.pt"])
def test_a_step_that_the_trainer_would_silently_restart_is_refused(step, tmp_path, lost):
    (step / lost).unlink()
    with pytest.raises(CkptlabError, match="would start a new optimizer"):
        write(step, tmp_path / "out", "trainer-fsdp")


@pytest.mark.parametrize("formats", [("deepspeed", "trainer-fsdp"), ("trainer-fsdp", "deepspeed")])
def test_overwriting_leaves_nothing_for_the_other_backend_to_resume(step, tmp_path, formats):
    for format in formats:
        out = write(step, tmp_path / "out", format, overwrite=True)
    assert not OWN[formats[0]] & set(os.listdir(out))
