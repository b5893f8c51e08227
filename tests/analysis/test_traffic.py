"""Predicted traffic, held to the collectives that the real runs made, and to published figures."""

import json
from collections import Counter

import megatron_traffic
import pytest
from cases import CASES, case
from hollow import PARAMETERS, hollow_model

import ckptlab
from ckptlab import CkptlabError, bundled

RECORDED = [one for one in CASES if one.name.startswith("ds") and (one.folder / "traffic.json").exists()]
SCALAR_BYTES = 8  # overflow flags and norms are not modelled
# Each rank's payloads in the runs that wrote these samples, recorded with gloo.
SAMPLE_PAYLOADS = {
    "deepspeed-3d-gpt": {
        "all_reduce": [17272, 17272, 17272, 17272, 17720, 17720, 17720, 17720],
        "send": [656, 656, 656, 656, 656, 656, 656, 656],
        "recv": [656, 656, 656, 656, 656, 656, 656, 656],
        "all_gather": [8568, 8568, 8568, 8568, 7608, 7608, 7608, 7608],
    },
    "paddle-sharding": {"reduce_scatter": [52224, 52224, 52224, 52224], "all_gather": [52224, 52224, 52224, 52224]},
}
STEP = {"micro_batch": 2, "seq_len": 8, "accumulation": 1}


def sample(name):
    return ckptlab.open(bundled.samples()[name])


def sums(frame, by="op", column="payload_bytes", rank=0):
    return frame[frame["rank"] == rank].groupby(by)[column].sum().to_dict()


def zero(**settings):
    return {"zero_optimization": settings}


@pytest.mark.parametrize("source", RECORDED, ids=lambda one: one.name)
def test_payloads_equal_the_recorded_ones_to_the_byte(source):
    recorded = Counter()
    for call in json.loads((source.folder / "traffic.json").read_text())["calls"]:
        scalar = call["payload_bytes"] <= SCALAR_BYTES and call["op"] == "all_reduce"
        if not scalar and call["op"] != "all_to_all":  # which depends on the router
            recorded[call["rank"], call["op"]] += call["payload_bytes"]
    frame = source.open().traffic(seq_len=9, top_k=1)  # AutoTP's run fed 8 tokens and their last label
    assert frame[frame["axis"] != "ep"].groupby(["rank", "op"])["payload_bytes"].sum().to_dict() == recorded


@pytest.mark.parametrize("name", SAMPLE_PAYLOADS)
def test_the_saved_settings_alone_give_the_recorded_payloads(name):
    payloads = sample(name).traffic().groupby(["op", "rank"])["payload_bytes"].sum()
    assert {op: sizes.tolist() for op, sizes in payloads.groupby("op")} == SAMPLE_PAYLOADS[name]


def megatron_step(name):
    """Return the predicted frame of a recorded run, and the payloads that Megatron's ranks had, by rank and op."""
    run, real = megatron_traffic.RUNS[name], Counter()
    for rank, op, _, dtype, size, count in megatron_traffic.recorded()[name]:
        if size > SCALAR_BYTES and dtype != "int64":  # nor are the counts of each expert's tokens
            real[rank, op] += size * count
    return case(run.case).open().reshape(**run.layout).traffic(**megatron_traffic.STEP, **run.ours), real


@pytest.mark.parametrize("name", [name for name in megatron_traffic.RUNS if name != "ep"])
def test_megatrons_payloads_equal_the_recorded_ones_to_the_byte(name):
    frame, real = megatron_step(name)
    if "capacity_bytes" in frame:  # these runs padded to capacity
        frame["payload_bytes"] = frame["payload_bytes"] * frame["capacity_bytes"] / frame["wire_bytes"]
    assert frame.groupby(["rank", "op"])["payload_bytes"].sum().to_dict() == real


def test_a_real_router_sends_the_even_case_on_average_and_no_rank_passes_the_bound():
    frame, real = megatron_step("ep")
    routed = [real.pop((rank, "all_to_all")) for rank in range(4)]
    experts = frame[frame["axis"] == "ep"].groupby("rank")[["payload_bytes", "capacity_bytes"]].sum()
    assert frame[frame["axis"] != "ep"].groupby(["rank", "op"])["payload_bytes"].sum().to_dict() == real
    assert sum(routed) == experts["payload_bytes"].sum()
    assert experts["payload_bytes"].max() < max(routed) <= 2 * experts["capacity_bytes"].min()  # half stays at home
    assert "At full capacity" in frame.attrs["notes"][-1]


@pytest.mark.parametrize("name", ["megatron-dist", "dcp-fsdp2", "paddle-sharding"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_zero_setting_leaves_another_frameworks_figures_alone_and_says_so(name, quantized):
    ck, config = sample(name), zero(zero_quantized_weights=quantized)
    for estimate in (ck.traffic, ck.memory):
        assert (frame := estimate(**STEP, config=config)).equals(estimate(**STEP))
        assert "does not use zero_quantized_weights" in " ".join(frame.attrs["notes"])


@pytest.mark.parametrize(
    ("stage", "dp", "setting", "note"),
    [
        (3, 1024, {"zero_hpz_partition_size": 6}, "=6 does not divide the 1,024 data ranks"),
        (2, 16, {"zero_hpz_partition_size": 8}, "stage 2 does not use zero_hpz_partition_size"),
        (3, 8, {"zero_quantized_gradients": True}, "only across several whole nodes"),
    ],
)
def test_a_setting_that_changes_nothing_says_so(stage, dp, setting, note):
    plan = sample("deepspeed-zero3").reshape(dp=dp, zero_stage=stage)
    plain, changed = (plan.traffic(gpus_per_node=8, config=config) for config in (None, zero(**setting)))
    assert changed.equals(plain)
    assert [note in " ".join(frame.attrs["notes"]) for frame in (plain, changed)] == [False, True]


def test_a_stage_that_megatron_lacks_gives_deepspeeds_figures_and_says_so():
    frame = sample("megatron-dist").reshape(pp=1, dp=2, zero_stage=3).traffic(**STEP)
    assert "DeepSpeed's figures" in " ".join(frame.attrs["notes"])


def test_stage_2_reduces_in_every_micro_step_and_a_ring_sends_it_twice():
    rows = case("ds-zero2-bf16-dp4-accum2").open().traffic(accumulation=5).set_index(["rank", "op"])
    assert rows.loc[0, "all_reduce"]["payload_bytes"] == 5 * 29700
    assert rows.loc[0, "all_reduce"]["wire_bytes"] == 5 * 29700 * 2 * 3 // 4


@pytest.mark.parametrize(("stage", "real", "paper"), [(0, 2, 2), (1, 3, 2), (2, 3, 2), (3, 3, 3)])
def test_the_papers_volume_stands_beside_deepspeeds(tmp_path, stage, real, paper):
    plan = hollow_model(tmp_path).reshape(dp=64)
    frame = plan.traffic(accumulation=1, paper=True, config=zero(stage=stage, max_reuse_distance=0))
    sent = frame[["wire_bytes", "paper_bytes"]].sum() / 63 / (2 * PARAMETERS)
    assert sent.tolist() == pytest.approx([real, paper])


def test_zero_plus_plus_cuts_the_volume_across_nodes_from_3_models_to_three_quarters(tmp_path):
    plan, plain = hollow_model(tmp_path).reshape(dp=640), {"stage": 3, "max_reuse_distance": 0}
    plus = {"zero_quantized_weights": True, "zero_quantized_gradients": True, "zero_hpz_partition_size": 8}
    frames = [plan.traffic(accumulation=1, gpus_per_node=8, config=zero(**one)) for one in (plain, plain | plus)]
    from_a_node = [frame.loc[frame["rank"] < 8, "across_bytes"].sum() / (2 * PARAMETERS) for frame in frames]
    assert from_a_node == pytest.approx([3, 0.75], rel=0.01)


def test_mics_gathers_inside_a_node_and_sums_its_shards_across(tmp_path):
    plan = hollow_model(tmp_path).reshape(dp=32)
    frame = plan.traffic(accumulation=4, gpus_per_node=8, config=zero(stage=3, mics_shard_size=8))
    assert sums(frame)["all_reduce"] == 2 * PARAMETERS // 8
    assert set(frame.loc[frame["across_bytes"] > 0, "op"]) == {"all_reduce"}


def test_a_config_without_a_stage_changes_only_what_it_names():
    ck = case("ds-zero2-bf16-dp4-accum2").open()
    config = zero(use_multi_rank_bucket_allreduce=False) | {"communication_data_type": "fp32"}
    assert sums(ck.traffic(config=config)) == {"reduce": 2 * 2 * 29700, "all_gather": 29712}


def test_fsdp_gathers_its_blocks_twice_and_hsdp_sums_a_shard():
    frame = case("torch-dtensor-hsdp-tied").open().traffic(accumulation=3)
    sizes = sums(frame, ["op", "what"])
    assert 0 < sizes["all_gather", "weights, backward"] < sizes["all_gather", "weights, forward"]
    assert sizes["all_reduce", "gradients"] * 2 == sizes["reduce_scatter", "gradients"]
    assert "each block" in frame.attrs["notes"][0]


def test_sequence_parallelism_sends_the_same_bytes_by_its_paper():
    plan = case("megatron-dist-tp2-pp2-tied-distopt").open().reshape(pp=1)
    plain, shared = (plan.traffic(**STEP, sequence_parallel=flag, paper=True) for flag in (False, True))
    assert sums(shared, "axis", "paper_bytes")["tp"] == sums(plain, "axis", "wire_bytes")["tp"]
    assert sums(shared, "axis", "wire_bytes")["tp"] > sums(plain, "axis", "wire_bytes")["tp"]


def test_interleaved_chunks_wrap_round_and_all_that_is_sent_arrives():
    ck = case("megatron-legacy-tp2-pp2-vpp2-tied").open()
    saved, plain = ck.traffic(**STEP), ck.traffic(**STEP, interleave=1)
    assert sums(saved)["send"] == 3 * sums(plain)["send"]
    totals = saved.groupby("op")["payload_bytes"].sum()
    assert totals["send"] == totals["recv"]


def test_tokens_visit_their_experts_four_times_a_layer():
    frame = case("ds3d-moe-ep2-dp4-zero2").open().traffic(**STEP, top_k=2)
    assert sums(frame, column="calls")["all_to_all"] == 8  # as recorded
    assert sums(frame)["all_to_all"] == 8 * (2 * 8 * 2) * 16 * 2


def test_seconds_follow_the_slower_link():
    frame = sample("deepspeed-3d-gpt").traffic(gpus_per_node=4, bandwidth=(1000, 10))
    assert set(frame.loc[frame["across_bytes"] > 0, "axis"]) == {"pp"}
    speeds = frame["axis"].map({"pp": 10, "tp": 1000, "dp": 1000})
    assert frame["seconds"].tolist() == (frame["wire_bytes"] / speeds).tolist()


def test_the_matrix_has_every_byte_and_only_neighbours():
    ck = sample("deepspeed-3d-gpt")
    cells = ck.plot.traffic_matrix().data[0].z
    assert sum(size or 0 for row in cells for size in row) * 1000 == pytest.approx(ck.traffic()["wire_bytes"].sum())
    assert [rank for rank, size in enumerate(cells[0]) if size] == [1, 2, 4]


def test_a_missing_figure_is_asked_for_by_name_or_noted():
    ck = case("ds3d-plain-pp3-dp2").open()
    with pytest.raises(CkptlabError, match="Give seq_len="):
        ck.traffic()
    frame = ck.traffic(partial=True)
    assert set(frame["axis"]) == {"dp"}
    assert "seq_len" in frame.attrs["notes"][0]
    assert "seq_len" in ck.plot.traffic().layout.annotations[0].text


@pytest.mark.parametrize("source", CASES, ids=lambda one: one.name)
def test_every_checkpoint_has_traffic_or_says_why_not(source):
    ck = source.open()
    frame = ck.traffic(partial=True)
    assert len(frame) or frame.attrs["notes"] or len(ck.ranks) == 1


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"accumulation": 0}, "accumulation=0"),
        ({"recompute": "yes"}, "True or False"),
        ({"sequence": 8}, "seq_len"),
        ({"bandwidth": -1}, "bandwidth=-1"),
        ({"bandwidth": (2, 1)}, "gpus_per_node"),
        ({"config": zero(stage=7)}, "stage"),
    ],
)
def test_an_impossible_setting(settings, text):
    with pytest.raises(CkptlabError, match=text):
        case("ds-zero2-bf16-dp4-accum2").open().traffic(**settings)
