"""Reshape previews, held to what the real framework saved."""

import pickle

import numpy as np
import pandas as pd
import pytest
from cases import CASES, case

import ckptlab
from ckptlab import CkptlabError
from ckptlab.storage.files import File

NATIVE = [one for one in CASES if one.name.startswith("ds") and "universal" not in one.name]
LLAMA = case("ds3d-llama-tp2-pp1-dp3-zero1")


@pytest.mark.parametrize("source", NATIVE, ids=lambda one: one.name)
def test_the_same_degrees_give_what_deepspeed_saved(source):
    ck = source.open()
    pd.testing.assert_frame_equal(ck.reshape().ranks, ck.ranks)


def test_another_stage_and_degree_give_what_deepspeed_saved_there():
    """Two runs of one model."""
    zero0, zero2 = case("ds-zero0-fp16-fused-dp2").open(), case("ds-zero2-bf16-dp4-accum2").open()
    pd.testing.assert_frame_equal(zero0.reshape(dp=4, zero_stage=2).ranks, zero2.ranks)
    pd.testing.assert_frame_equal(zero2.reshape(dp=2, zero_stage=0).ranks, zero0.ranks)


def test_an_unchanged_layout_moves_nothing_between_ranks():
    transfers = case("ds-zero3-lora-dp3").open().reshape().transfers
    assert list(transfers["source_rank"]) == list(transfers["target_rank"]) == [0, 1, 2]


def test_leaving_stage_3_brings_the_weights_back_in_the_training_dtype():
    ranks = case("ds-0.16-zero3-bf16-dp4").open().reshape(zero_stage=2, dp=2).ranks
    assert list(ranks["weight_bytes"]) == [ranks["master_bytes"].sum() // 2, 0]


def test_paddles_matrices_are_cut_as_inputs_by_outputs(tmp_path):
    """Their names are Llama's, whose matrices lie the other way."""
    shapes = {"layers.0.q_proj.weight": (8, 16), "layers.0.o_proj.weight": (16, 8), "lm_head.weight": (8, 32)}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps(weights, 4))
    shards = ckptlab.open(tmp_path / "model.pdparams").reshape(tp=2).shards
    assert shards[shards["rank"] == 0]["shape"].tolist() == [(8, 8), (8, 8), (8, 16)]


def test_a_preview_reads_no_file(monkeypatch):
    ck = LLAMA.open()
    monkeypatch.delattr(File, "open")
    plan = ck.reshape(tp=4, pp=2, dp=3)
    assert len(plan.ranks) == 24
    assert set(plan.transfers["target_rank"]) == set(range(24))


@pytest.mark.parametrize(
    ("degrees", "code", "text"),
    [
        ({"tp": 3}, "heads", "tp=3 does not divide the 8 attention heads"),
        ({"tp": 8}, "kv-heads", "4 key/value heads"),
        ({"pp": 3}, "stages", "2 blocks"),
        ({"pp": 2, "zero_stage": 3}, "zero-with-pipeline", "stage 3"),
    ],
)
def test_problems_have_the_users_numbers(degrees, code, text):
    problem = LLAMA.open().reshape(**degrees).problems.set_index("code").loc[code]
    assert problem["severity"] == "error"
    assert text in problem["message"]


def test_a_legal_layout_has_no_error():
    assert "error" not in set(LLAMA.open().reshape(tp=4, pp=2, dp=7).problems["severity"])


@pytest.mark.parametrize(
    "degrees", [{"tp": 0}, {"dp": -2}, {"pp": 1.5}, {"dp": True}, {"zero_stage": 4}, {"dp": 10**9}]
)
def test_an_impossible_degree(degrees):
    with pytest.raises(CkptlabError, match=r"Cannot (reshape|use the option) .*global_step3"):
        LLAMA.open().reshape(**degrees)
