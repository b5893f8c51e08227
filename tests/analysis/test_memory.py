"""Memory per rank and the layout advisor, held to published figures, to saved state and to plans."""

import pandas as pd
import pytest
from cases import CASES, case
from hollow import PARAMETERS, hollow_model

from ckptlab import CkptlabError, CkptlabWarning

STEP = {"micro_batch": 2, "seq_len": 8}


def plan_of(ck, row):
    return ck.reshape(row.tp, row.pp, row.dp, row.ep, None if pd.isna(row.zero_stage) else row.zero_stage)


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.88)])
def test_the_zero_papers_model_on_64_ranks(tmp_path, stage, gigabytes):
    frame = hollow_model(tmp_path).reshape(dp=64, zero_stage=stage).memory()
    assert [float(f"{size / 1e9:.3g}") for size in frame["bytes"]] == [gigabytes] * 64
    assert "Adam" in frame.attrs["notes"][0]


def test_partial_offload_moves_that_share_of_the_optimizer_and_offload_param_the_weights(tmp_path):
    section = {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}, "offload_param": {"device": "cpu"}}
    frame = hollow_model(tmp_path).reshape(dp=4).memory(config={"zero_optimization": section})
    assert set(frame["offloaded_bytes"]) == {(2 + (2 + 12) // 2) * PARAMETERS // 4}


@pytest.mark.parametrize(
    ("settings", "per_unit"), [({}, 34 * 75), ({"recompute": True}, 2 * 75 + 34)], ids=["kept", "recomputed"]
)
def test_activations_are_korthikantis(tmp_path, settings, per_unit):
    frame = hollow_model(tmp_path).memory(2, 512, **settings)
    assert frame["activation_bytes"].tolist() == [2 * 512 * 10_000 * per_unit]
    assert frame["bytes"][0] == 16 * PARAMETERS + frame["activation_bytes"][0]


def test_an_early_stage_has_more_micro_batches_in_flight(tmp_path):
    sizes = hollow_model(tmp_path).reshape(pp=5).memory(1, 8, accumulation=4)["activation_bytes"]
    assert (sizes / sizes.iloc[-1]).tolist() == [4, 4, 3, 2, 1]


@pytest.mark.parametrize("name", ["ds-zero2-bf16-dp4-accum2", "ds-zero3-lora-dp3", "ds3d-moe-ep2-dp4-zero2"])
def test_sharded_state_is_what_the_real_ranks_saved_but_for_padding(name):
    ck = case(name).open()
    held, saved = ck.memory().sum(), ck.ranks.sum()
    assert held["master_bytes"] == pytest.approx(saved["master_bytes"], rel=0.02)
    assert held["moment_bytes"] == pytest.approx(saved["exp_avg_bytes"] + saved["exp_avg_sq_bytes"], rel=0.02)


def test_every_rank_holds_the_weights_that_one_saved():
    ck = case("ds-zero2-bf16-dp4-accum2").open()
    weights = [list(ck.plot.rank_sizes(held=held).data[0].y) for held in (False, True)]
    assert weights == [[29.7, 0, 0, 0], [29.7] * 4]


def test_half_of_what_activations_need(tmp_path):
    with pytest.raises(CkptlabError, match="seq_len"):
        hollow_model(tmp_path).memory(micro_batch=1)


@pytest.mark.parametrize("name", ["ds3d-llama-tp2-pp1-dp3-zero1", "megatron-dist-moe-ep2", "dcp-fsdp2-dp2-tp2"])
def test_a_layout_costs_what_its_plan_does(name):
    ck = case(name).open()
    for row in ck.layouts(8, **STEP, top_k=2).iloc[::3].itertuples():
        plan, step = plan_of(ck, row), STEP | {"accumulation": row.accumulation, "top_k": 2}
        assert "error" not in set(plan.problems["severity"])
        assert row.memory_bytes == plan.memory(**step)["bytes"].max()
        assert row.traffic_bytes == plan.traffic(**step).groupby("rank")["wire_bytes"].sum().max()
        assert row.reshape_bytes == plan.shards.query("role == 'primary'")["bytes"].sum()


def test_layouts_share_a_global_batch_and_the_illegal_ones_say_why():
    ck = case("ds3d-llama-tp2-pp1-dp3-zero1").open()
    frame = ck.layouts(6, illegal=True, **STEP)
    legal, illegal = frame[frame["reason"].isna()], frame[frame["reason"].notna()]
    assert len(frame) == 9 * 4 and legal.index.max() < illegal.index.min()
    assert (legal["accumulation"] * legal["dp"]).nunique() == 1
    assert legal.query("tp == 2 and dp == 3 and zero_stage == 1")["reshape_bytes"].tolist() == [0]
    for row in illegal.itertuples():
        assert row.reason in set(plan_of(ck, row).problems["message"])


def test_what_fits_comes_first_then_a_small_bubble_then_little_traffic(tmp_path):
    frame = hollow_model(tmp_path).layouts(8, "60 GiB", micro_batch=1, seq_len=8, accumulation=2)
    assert frame["fits"].tolist() == (frame["memory_bytes"] <= 60 * 2**30).tolist()
    assert frame["fits"].is_monotonic_decreasing and not frame["fits"].all()
    best = frame[frame["fits"] & (frame["bubble"] <= 0.2)]
    assert best.index.tolist() == list(range(len(best))) and best["traffic_bytes"].is_monotonic_increasing
    assert set(frame.query("pp == 4")["bubble"]) == {3 / (3 + 8)}


def test_an_assumed_figure_is_a_warning(tmp_path):
    with pytest.warns(CkptlabWarning, match="seq_len=2048"):
        hollow_model(tmp_path).layouts(2, micro_batch=1)


@pytest.mark.parametrize(("gpus", "gpu_memory"), [(0, None), (2.5, None), (4, -80), (4, "80B"), (4, "a lot")])
def test_impossible_hardware(tmp_path, gpus, gpu_memory):
    with pytest.raises(CkptlabError, match=r"gpus=|gpu_memory="):
        hollow_model(tmp_path).layouts(gpus, gpu_memory)


@pytest.mark.parametrize("source", CASES, ids=lambda one: one.name)
def test_every_checkpoint_holds_something_and_has_a_layout(source):
    ck = source.open()
    assert ck.memory()["bytes"].max() > 0
    assert len(ck.layouts(2, **STEP, top_k=1)) > 0
