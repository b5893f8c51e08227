"""Damage that leaves every file well formed, and healthy files that look damaged."""

import json

import pytest
import torch
from cases import case, identical, load_file
from damage import verdicts
from safetensors.torch import save_file

import ckptlab

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


def model(folder, change=lambda weights: None, **settings):
    source = case("hf-sharded-safetensors")
    weights = {name: tensor.clone() for name, tensor in source.weights().items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads(source.file("config.json").read_text()) | settings))
    return folder


def found(folder, deep=False):
    return verdicts(ckptlab.check(folder, deep, progress=False))


@pytest.mark.parametrize("settings", [{}, {"model_type": "other", "architectures": ["OtherForCausalLM"]}])
@pytest.mark.parametrize(("name", "kept"), [(NORM, 0), (EMBEDDING, 40), ("model.layers.0.mlp.up_proj.weight", 9)])
def test_one_weight_that_was_not_gathered_is_an_error_and_is_not_exported(tmp_path, settings, name, kept):
    folder = model(tmp_path, lambda weights: weights.update({name: weights[name].flatten()[:kept]}), **settings)
    assert found(folder) == {("error", "not-gathered")}
    with pytest.raises(ckptlab.CkptlabError, match=name):
        ckptlab.open(folder).merge(tmp_path.with_name("out"), format="hf", progress=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"intermediate_size": 1001},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 9},
        {"num_hidden_layers": 10**9},
        {"model_type": "other", "architectures": [], "vocab_size": 1001},
        {"model_type": "other", "architectures": [], "hidden_size": 1001},
    ],
)
def test_a_config_of_another_model_is_an_error(tmp_path, settings):
    assert found(model(tmp_path, **settings)) == {("error", "not-as-configured")}


def test_a_value_head_does_not_contradict_the_config(tmp_path):
    assert found(model(tmp_path, lambda weights: weights.update({"v_head.weight": torch.ones(1, 4)}))) == set()


def test_an_adapter_without_tensors_is_an_error(tmp_path):
    folder = case("hf-peft-lora").copy(tmp_path).path
    save_file({}, folder / "adapter_model.safetensors")
    assert found(folder) == {("error", "no-tensors")}


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0, "b": 1}}}'),
        ("tokenizer.json", json.dumps({"vocab": list(range(200_000))}).encode()),
        ("tokenizer.model", b"\n\x03\n\x01a" * 4 + b"\x12\x02\x18\x01"),
    ],
    ids=["json", "large", "sentencepiece"],
)
def test_a_cut_tokenizer_is_named(tmp_path, name, whole):
    (model(tmp_path) / name).write_bytes(whole)
    assert found(tmp_path) == set()
    for length in (0, 10, len(whole) - 2):
        (tmp_path / name).write_bytes(whole[:length])
        assert found(tmp_path) == {("warning", "damaged-side-file")}


def test_an_idle_observer_is_healthy_and_a_diverged_one_is_not(tmp_path):
    observers = torch.nn.Sequential(torch.ao.quantization.MinMaxObserver(), torch.nn.Linear(2, 2))
    torch.save(observers.state_dict(), tmp_path / "model.pt")
    assert found(tmp_path, deep=True) == set()
    observers[0](torch.tensor([torch.inf, 0]))
    torch.save(observers.state_dict(), tmp_path / "model.pt")
    assert found(tmp_path, deep=True) == {("error", "not-finite")}


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no 4-bit floats")
def test_packed_4_bit_floats_are_read_and_copied(tmp_path):
    packed = torch.arange(12, dtype=torch.uint8).view(4, 3).view(torch.float4_e2m1fn_x2)
    save_file({"a.weight": packed, "norm": torch.ones(3)}, tmp_path / "in.safetensors")
    ck = ckptlab.open(tmp_path / "in.safetensors")
    assert identical(ck.tensor("a.weight"), packed)
    assert found(ck.path, deep=True) == set()
    ck.merge(tmp_path / "out", "bf16", progress=False)
    assert identical(load_file(tmp_path / "out/model.safetensors")["a.weight"], packed)
    assert ck.stats(progress=False).set_index("name")["max"]["norm"] == 1
    assert len(ckptlab.diff(ck, tmp_path / "out", progress=False)) == 2


def test_a_plain_merge_says_that_a_weight_is_lost(tmp_path):
    folder = model(tmp_path, lambda weights: weights.pop(NORM))
    with pytest.warns(ckptlab.CkptlabWarning, match=f"lacks {NORM}"):
        ckptlab.open(folder).merge(tmp_path.with_name("without-norm"), progress=False)
