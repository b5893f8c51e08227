"""Reshape offers only what will work, and Traffic says which settings count."""

import pytest
from cases import case

import ckptlab
from ckptlab import bundled
from ckptlab.formats.writers import WRITERS
from ckptlab.widgets import ReshapeTab, TrafficTab

SAMPLES = bundled.samples()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def enter(form, **values):
    for name, value in values.items():
        form.fields[name].value = value


def write(tab):
    tab.wait().writer.button.click()
    tab.writer.idle.wait()
    return ckptlab.open(tab.writer.job.result().path)


@pytest.mark.parametrize(
    ("sample", "typed"),
    [
        ("deepspeed-3d-gpt", {"tp": "3"}),
        ("deepspeed-zero3", {"pp": "2", "zero_stage": "1"}),
        ("deepspeed-zero3", {"format": "megatron-dist"}),
        ("deepspeed-zero3", {"dp": "many"}),
    ],
)
def test_write_is_not_offered_for_what_would_be_refused(sample, typed):
    tab = ReshapeTab(SAMPLES[sample])
    assert not tab.writer.button.disabled
    enter(tab.form, **typed)
    assert tab.wait().writer.button.disabled
    assert 'role="alert"' in tab.problems.value + tab.preview.notice.value


def test_every_format_is_a_choice_and_a_source_without_a_writer_starts_with_one_that_works():
    tab = ReshapeTab(SAMPLES["paddle-sharding"])
    assert [name for _, name in tab.form.fields["format"].options] == list(WRITERS)
    assert tab.out.path.endswith("-dcp")
    assert write(tab).format == "dcp"


def test_a_typed_degree_is_written_to_its_own_folder_and_the_outcome_goes_with_the_layout():
    tab = ReshapeTab(SAMPLES["deepspeed-zero3"])
    for dp in (10, 9):  # one stop of the slider stands for both
        enter(tab.form, dp=str(dp))
        assert tab.writer.notice.value == ""
        assert write(tab).topology.dp == dp
        assert f"dp={dp}" in tab.writer.notice.value
        assert tab.out.path.endswith(f"-dp{dp}-zero3")
    tab.out.value, tab.degrees["dp"].slider.value = "mine", 2
    assert (tab.wait().plan.topology.dp, tab.out.path) == (3, "mine")


def test_the_advisor_follows_the_sequence_length_and_its_first_choice_is_written():
    tab = ReshapeTab(SAMPLES["megatron-dist"])
    enter(tab.advisor.form, gpus="4", gpu_memory="1MB", seq_len="8")
    tab.advisor.button.click()
    assert tab.wait().advisor.rows.table.frame["fits"].all()
    assert "all fit" in tab.advisor.held.subtitle.value
    tab.advisor.rows.table.pick(0)
    assert write(tab).format == "megatron-dist"
    enter(tab.advisor.form, seq_len="65536")
    assert not tab.wait().advisor.rows.table.frame["fits"].any()
    assert "over the limit" in tab.advisor.held.subtitle.value


def test_zero_plus_plus_counts_only_at_stage_3_and_the_boxes_show_what_is_saved():
    tab = TrafficTab(SAMPLES["deepspeed-zero3"])
    boxes, plain = tab.form.fields, tab.rows.table.frame
    assert (boxes["dp"].placeholder, boxes["zero_stage"].label) == ("as saved: 4", "as saved: 3")
    enter(tab.form, zero_quantized_weights=True)
    assert tab.wait().rows.table.frame["wire_bytes"].sum() < plain["wire_bytes"].sum()
    enter(tab.form, zero_stage=2)
    assert boxes["zero_quantized_weights"].disabled
    assert "quantized" not in tab.wait().code.source
    tab.show(ckptlab.open(SAMPLES["dcp-fsdp2"]))
    assert (boxes["zero_hpz_partition_size"].disabled, boxes["zero_stage"].label) == (True, "not saved")


def test_expert_traffic_appears_once_top_k_is_given():
    tab = TrafficTab(case("ds3d-moe-ep2-dp4-zero2").open())
    enter(tab.form, seq_len="8")
    assert "ep" not in set(tab.wait().rows.table.frame["axis"])
    enter(tab.form, top_k="2")
    assert "ep" in set(tab.wait().rows.table.frame["axis"])
    assert "At full capacity" in tab.volume.notes.value


def test_a_hugging_face_model_is_imported_and_the_flags_are_shown():
    tab = ReshapeTab(SAMPLES["hf-sharded"])
    enter(tab.form, pp="2", format="megatron-dist", layer_spec="local")
    assert "layer_spec='local'" in tab.wait().python()[0]
    written = write(tab)
    assert (written.format, written.topology.pp) == ("megatron-dist", 2)
    assert f"Launch with: --load {tab.out.path} --num-layers 2" in tab.writer.notice.value
    assert "--transformer-impl local" in tab.writer.notice.value


def test_a_model_is_imported_into_torchtitan():
    tab = ReshapeTab(SAMPLES["hf-sharded"])
    enter(tab.form, dp="2", format="torchtitan")
    assert "lm_head.weight" in write(tab.wait()).tensors["name"].tolist()
    assert f"--checkpoint.initial_load_path {tab.out.path} " in tab.writer.notice.value
