"""The short cuts for large models give what a pass over every name, or every piece, gives."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from cases import case
from mixtures import MIXTURES, Mixture
from safetensors.torch import save_file

import ckptlab
from ckptlab import bundled, report
from ckptlab.analysis.abridging import Abridged, abridged
from ckptlab.analysis.model_sizes import ModelSizes
from ckptlab.analysis.shards import Shards
from ckptlab.cli import main, printing
from ckptlab.report import contents
from ckptlab.widgets import TensorsTab, table

STEP = {"micro_batch": 1, "seq_len": 64, "top_k": 2, "accumulation": 2}
LAYERS, EXPERTS, HIDDEN, WIDTH = 4, 6, 256, 384


def mixture(folder, fp8=False, odd=None):
    """Open a small mixture in Hugging Face's names. The module `odd` gets another dtype than its like."""
    shapes = {"model.embed_tokens": (64, HIDDEN), "lm_head": (64, HIDDEN), "model.norm": (HIDDEN,)}
    mlp = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    block = {f"self_attn.{letter}_proj": (HIDDEN, HIDDEN) for letter in "qkvo"}
    block |= {"input_layernorm": (HIDDEN,), "mlp.gate": (EXPERTS, HIDDEN)}
    block |= {f"mlp.experts.{expert}.{name}": shape for expert in range(EXPERTS) for name, shape in mlp.items()}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    tensors = {}
    for name, shape in shapes.items():
        dtype = torch.float8_e4m3fn if fp8 and "_proj" in name else torch.int8 if name == odd else torch.bfloat16
        tensors[f"{name}.weight"] = torch.zeros(shape, dtype=dtype)
        if dtype == torch.float8_e4m3fn:
            tensors[f"{name}.weight_scale_inv"] = torch.ones([side // 128 for side in shape])
    save_file(tensors, folder / "model.safetensors")
    return ckptlab.open(folder / "model.safetensors")


def assert_layouts_are_those_of_every_name(ck, monkeypatch, gpus=12, **settings):
    def costs():
        plan, step = ck.reshape(tp=2, pp=2, dp=8, ep=4, zero_stage=1), STEP | settings  # six experts lie unevenly
        return ck.layouts(gpus, illegal=True, **step), plan.memory(**step), plan.traffic(**step)

    quick = costs()
    for module in ("layouts", "model_sizes"):
        monkeypatch.setattr(f"ckptlab.analysis.{module}.abridged", lambda index: Abridged(index, index))
    monkeypatch.setattr(ModelSizes, "kinds", property(lambda model: list(range(len(model.names)))))
    for short, full in zip(quick, costs(), strict=True):
        pd.testing.assert_frame_equal(short, full, check_exact=True)
        assert short.attrs == full.attrs
    assert quick[0]["reason"].isna().any()


@pytest.mark.parametrize("fp8", [False, True])
def test_two_experts_of_a_layer_stand_for_all(tmp_path, monkeypatch, fp8):
    ck = mixture(tmp_path, fp8)
    assert set(re.findall(r"experts\.(\d)", " ".join(abridged(ck._index).index.table.by_name))) == {"0", "5"}
    assert_layouts_are_those_of_every_name(ck, monkeypatch)


def test_a_layer_with_an_odd_expert_is_kept_whole(tmp_path, monkeypatch):
    ck = mixture(tmp_path, odd="model.layers.1.mlp.experts.3.up_proj")
    names = " ".join(abridged(ck._index).index.table.by_name)
    assert set(re.findall(r"layers\.(\d)\.mlp\.experts\.2", names)) == {"1"}
    assert_layouts_are_those_of_every_name(ck, monkeypatch)


@pytest.mark.parametrize(
    "zero",
    [
        {"stage3_max_reuse_distance": 2_000_000},
        {"stage3_param_persistence_threshold": 100_000, "stage3_model_persistence_threshold": 1_000_000},
        {"zero_quantized_gradients": True, "zero_hpz_partition_size": 2},
    ],
)
def test_what_depends_on_the_order_of_parameters_survives(tmp_path, monkeypatch, zero):
    config = {"zero_optimization": {"stage": 3} | zero}
    assert_layouts_are_those_of_every_name(mixture(tmp_path), monkeypatch, config=config, gpus_per_node=4)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_families_of_mixtures(tmp_path, monkeypatch, name):
    assert_layouts_are_those_of_every_name(Mixture(name).open(tmp_path), monkeypatch, 4)


@pytest.mark.parametrize(
    "name",
    [
        "ds3d-moe-ep2-dp4-zero2",
        "ds3d-bloom-tp2-pp2-dp2-drift",
        "megatron-dist-moe-ep2",
        "megatron-legacy-moe-ep2-distopt",
        "dcp-titan-tied",
        "paddle-fleet-tp2-sharding2-bf16",
    ],
)
def test_what_the_frameworks_saved(monkeypatch, name):
    assert_layouts_are_those_of_every_name(case(name).open(), monkeypatch, 4, sequence_parallel=True)


@pytest.fixture(scope="module")
def sharded():
    return case("ds3d-llama-tp2-pp1-dp3-zero1").open()


def cells(frame):
    return frame.astype(object).fillna(-1).values.tolist()


def test_some_shards_are_those_rows_of_all(sharded):
    shards, name = sharded.shards, sharded.shards["name"].iloc[-1]
    assert cells(sharded.shards_of(rank=4)) == cells(shards.query("rank == 4")) != []
    assert cells(sharded.shards_of(name, "master")) == cells(shards.query("name == @name and state == 'master'")) != []
    assert sharded.shards_of("absent").columns.tolist() == shards.columns.tolist()
    assert cells(sharded._shards.take(np.arange(len(shards))[::-1])) == cells(shards[::-1])


@pytest.mark.parametrize(
    ("query", "sort_by"),
    [
        ("", ""),
        ("exp_avg 4", ""),
        ("rank > 1 role=primary", ""),
        ("optim_states tp_rank=1", ""),
        ("nowhere", ""),
        ("master bytes>1000", ""),
        ("rank=2", "bytes"),
    ],
)
def test_shards_that_are_paged_show_what_the_whole_frame_would(sharded, query, sort_by):
    whole, paged, picked = table.TableWidget(), table.TableWidget(), []
    for widget, rows in ((whole, sharded.shards), (paged, sharded._shards)):
        widget.on_pick(lambda row: picked.append(row.tolist()))
        widget.show(rows)
        widget.query, widget.sort_by, widget.page = query, sort_by, 1
        for row in widget.view["rows"][:1]:
            widget.pick(row)
    assert [paged.view[key] for key in ("columns", "status")] == [whole.view[key] for key in ("columns", "status")]
    assert picked[:1] == picked[1:] and bool(picked) == (query != "nowhere")


def test_too_many_shards_are_never_built_and_say_why_they_are_not_sorted(monkeypatch):
    for module in ("table", "tabs.tensors"):
        monkeypatch.setattr(f"ckptlab.widgets.{module}.MOST_BUILT", 100)
    tab = TensorsTab(ck := case("ds3d-llama-tp2-pp1-dp3-zero1").open())
    tab.which.value = "Shards"
    rows = tab.wait().rows.table
    rows.sort_by = "bytes"
    assert "too many to sort" in rows.view["status"]
    rows.query = "master 4"
    assert "too many" not in rows.view["status"]
    rows.pick(0)
    assert tab.wait().cut.chart.spec and "shards" not in vars(ck)


def test_a_report_builds_only_the_shards_that_it_shows(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_ROWS", 110)
    monkeypatch.setattr(report, "SAMPLE_ROWS", 105)
    assert f"first 100 of {len(sharded.shards)} rows" in sharded.report(tmp_path / "a.md").read_text()
    sharded.report(tmp_path / "a.csv")
    assert json.loads((tmp_path / "a.csv/manifest.json").read_text())["tables"]["shards"]["rows"] == len(sharded.shards)


def test_every_shard_is_written_page_by_page_as_it_would_be_at_once(tmp_path, monkeypatch, capsys):
    def written(folder):
        ck = ckptlab.open(source)
        paths = {kind: ck.report(tmp_path / f"{folder}.{kind}") for kind in ("csv", "json", "parquet")}
        printed = []
        for flags in (["--json"], []):
            main(["inspect", str(source), "--show", "shards", "--show", "lost", *flags])
            printed.append(capsys.readouterr().out)
        assert printed[0] == json.dumps(json.loads(printed[0]), indent=1) + "\n"
        rows = [line.split() for line in printed[1].splitlines() if "tp_rank" not in line]
        texts = (paths["csv"] / "shards.csv").read_text(), paths["json"].read_text(), printed[0], rows
        return texts, pd.read_parquet(paths["parquet"] / "shards.parquet")

    source = bundled.samples()["deepspeed-zero3"]
    texts, frame = written("whole")
    for module, name in (
        (report, "MOST_ROWS"),
        (report, "SAMPLE_ROWS"),
        (contents, "ROWS_AT_ONCE"),
        (printing, "JSON_ROWS"),
        (printing, "TEXT_ROWS"),
    ):
        monkeypatch.setattr(module, name, 37)
    monkeypatch.delattr(Shards, "frame")
    paged_texts, paged_frame = written("paged")
    assert len(frame) > 2 * 37
    assert paged_texts == texts
    pd.testing.assert_frame_equal(paged_frame, frame)
