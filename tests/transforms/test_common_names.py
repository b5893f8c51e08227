"""Diffs and averages of one model that different programs saved under different names."""

import json

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab

MEGATRON, META = case("megatron-dist-tp2-pp2-tied-distopt"), case("torch-llama2-tp2")
QUIET = {"progress": False, "sync": False}
pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")


def kinds(a, b, *state):
    changes = ckptlab.diff(a, b, *state, progress=False)
    return dict(zip(changes["name"], changes["kind"], strict=True))


@pytest.mark.parametrize(("source", "trim"), [(MEGATRON, False), (MEGATRON, True), (META, False)])
def test_a_checkpoint_equals_its_export_until_that_is_changed(tmp_path, source, trim):
    ck = source.open()
    out = ck.merge(tmp_path / "hf", format="hf", trim_vocab=trim, **QUIET).path
    tensors = load_file(out / "model.safetensors")
    for found in (kinds(ck, out), kinds(out, ck), kinds(ck, tensors), kinds(ck.state_dict(), out)):
        assert set(found.values()) == {"equal"}
        assert found.keys() - {"lm_head.weight"} == tensors.keys() - {"lm_head.weight"}
    name = "model.layers.1.self_attn.k_proj.weight"
    changed = kinds(ck, tensors | {name: tensors[name] * 2})
    assert {name: kind for name, kind in changed.items() if kind != "equal"} == {name: "scaled"}


def test_moments_are_matched_too():
    ck, name = MEGATRON.open(), "model.layers.0.mlp.up_proj.weight"
    up = ck.tensor("decoder.layers.0.mlp.linear_fc1.weight", "exp_avg").chunk(2)[1]
    assert kinds(ck, {name: up}, "exp_avg")[name] == "equal"


def test_one_naming_keeps_its_names_whatever_each_side_lacks():
    ck = MEGATRON.open()
    theirs = {name: tensor for name, tensor in ck.state_dict().items() if "final" not in name} | {"new": torch.ones(2)}
    assert kinds(ck, theirs).keys() == {*ck.state_dict(), "new"}


def test_stacked_experts_match_those_on_disk(tmp_path):
    gate, up, down = torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(2, 4, 3)
    stem = "model.layers.0.mlp.experts"
    in_memory = {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    parts = {"gate": gate, "up": up, "down": down}
    on_disk = {f"{stem}.{e}.{part}_proj.weight": one[e].clone() for part, one in parts.items() for e in range(2)}
    save_file(on_disk, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    assert kinds(in_memory, tmp_path) == dict.fromkeys(on_disk, "equal")


def test_an_average_across_frameworks(tmp_path):
    ck = MEGATRON.open()
    out = ck.merge(tmp_path / "hf", format="hf", trim_vocab=True, config={"eos_token_id": 2}, **QUIET).path
    tensors = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}
    save_file({name: tensor * 0 for name, tensor in tensors.items()}, out / "model.safetensors")
    mean = ckptlab.average([ck, out], tmp_path / "mean", format="hf", **QUIET).path
    assert_same(load_file(mean / "model.safetensors"), {name: tensor / 2 for name, tensor in tensors.items()})
    assert json.loads((mean / "config.json").read_text())["eos_token_id"] == 2


def test_names_that_cannot_be_converted_are_explained(tmp_path):
    save_file(MEGATRON.weights(), tmp_path / "bare.safetensors")
    with pytest.warns(ckptlab.CkptlabWarning, match="names could not be matched.*attention heads"):
        kinds(tmp_path / "bare.safetensors", {"model.norm.weight": torch.ones(8)})


@pytest.mark.parametrize("prefix", ["model.", "model.module."])
def test_a_wrapper_around_megatrons_names_is_dropped(tmp_path, prefix):
    out = MEGATRON.open().merge(tmp_path / "hf", format="hf", **QUIET).path
    save_file({prefix + name: one.clone() for name, one in MEGATRON.weights().items()}, tmp_path / "nemo.safetensors")
    wrapped = ckptlab.open(
        tmp_path / "nemo.safetensors",
        hints={"ties": {f"{prefix}output_layer.weight": f"{prefix}embedding.word_embeddings.weight"}},
    )
    again = wrapped.merge(tmp_path / "again", like=out, **QUIET).path
    assert_same(load_file(again / "model.safetensors"), load_file(out / "model.safetensors"))
    assert set(kinds(wrapped, out).values()) == {"equal"}


def test_names_that_cannot_be_converted_are_not_exported_under_a_familys_config(tmp_path):
    save_file({"backbone.block.0.weight": torch.ones(2, 2)}, tmp_path / "own.safetensors")
    with pytest.raises(ckptlab.CkptlabError, match="no place in LlamaForCausalLM"):
        ckptlab.open(tmp_path / "own.safetensors").merge(tmp_path / "out", format="hf", config={"model_type": "llama"})
