"""From the names that transformers 5 has in memory to those on disk. tests/peers has many more model types."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import assert_same
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.engine.tensors import read_tensor
from ckptlab.transforms.disk_names import to_disk_names

MODEL = Path(__file__).parent.parent / "inputs/names"
TRUTH = load_file(MODEL / "disk/model.safetensors")
QUIET = {"progress": False, "sync": False}
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def model_at(folder, shapes, **config):
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return ckptlab.open(folder)._view


@pytest.mark.parametrize("naming", ["memory", "disk"])
def test_an_export_is_what_save_pretrained_writes(tmp_path, set_limits, naming):
    set_limits(task_bytes=150)
    out = ckptlab.open(MODEL / naming).merge(tmp_path / "out", format="hf", **QUIET).path
    assert_same(load_file(out / "model.safetensors"), TRUTH)


@pytest.mark.parametrize("pattern", ["*.experts.down_proj", "*.w2.weight"])
def test_keep_dtype_takes_either_naming(tmp_path, pattern):
    out = ckptlab.open(MODEL / "memory").merge(tmp_path / "out", "bf16", "hf", keep_dtype=pattern, **QUIET).path
    want = {name: one if ".w2." in name else one.bfloat16() for name, one in TRUTH.items()}
    assert_same(load_file(out / "model.safetensors"), want)


def test_every_state_is_converted_by_copying():
    view = ckptlab.open(MODEL / "memory")._view
    states = dict.fromkeys(view.states, ("weight", "exp_avg"))
    converted = to_disk_names(replace(view, states=states, expression=lambda name, _: view.tensor(name)))
    assert all(tensor.is_copy for _, _, tensor in converted.items())
    assert_same({name: read_tensor(converted.tensor(name, "exp_avg")) for name in converted.states}, TRUTH)


def test_a_class_of_the_users_own_keeps_its_names_and_says_so(tmp_path):
    view = to_disk_names(model_at(tmp_path, {STACK: (2, 4, 3)}, model_type="mixtral", architectures=["Mine"]))
    assert list(view.states) == [STACK]
    assert "no rules for this class" in view.assumptions[-1].text


@pytest.mark.parametrize(
    ("model_type", "shapes", "message"),
    [
        ("mixtral", {STACK: (2, 5, 3)}, r"of shape \(2, 5, 3\)"),
        ("mixtral", {STACK: (30,)}, r"of shape \(30,\)"),
        (
            "qwen3_moe",
            {STACK: (1, 4, 3), "model.layers.0.mlp.experts.down_proj": (1, 3, 2)}
            | {"model.layers.0.mlp.experts.0.up_proj.weight": (2, 3)},
            "has both",
        ),
        ("nomic_bert", {"layers.0.self_attn.q_proj.weight": (2, 2)}, "saves them as one tensor"),
        (
            "ernie4_5_vl_moe",
            {"model.language_model.layers.1.mlp.text_moe.experts.down_proj": (2, 2, 2)},
            "ckptlab lacks",
        ),
    ],
)
def test_what_cannot_be_mapped_is_refused(tmp_path, model_type, shapes, message):
    with pytest.raises(CkptlabError, match=message):
        to_disk_names(model_at(tmp_path, shapes, model_type=model_type))


def test_like_restores_the_published_vision_prefix(tmp_path):
    (base := tmp_path / "base").mkdir()
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in TRUTH.items()}
    save_file(published, base / "model.safetensors")
    (base / "config.json").write_text((MODEL / "disk/config.json").read_text())
    result = ckptlab.open(MODEL / "memory").merge(tmp_path / "out", like=base, **QUIET)
    assert_same(load_file(result.path / "model.safetensors"), published)
    assert not any("vision_model" in text for text in result.assumptions)
