"""Folding and extracting LoRA adapters. tests/peers/test_lora.py has PEFT judge both."""

import json
import re

import pytest
import torch
from cases import assert_same, case, fingerprint
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.cli import main
from ckptlab.errors import CkptlabWarning

RUN, ADAPTER, BASE = case("ds-zero3-lora-dp3"), case("hf-peft-lora"), case("hf-sharded-safetensors")
SCALE = {"lora_alpha": 6, "use_rslora": False}
PREFIX, QUIET = "base_model.model.", {"progress": False, "sync": False}
LIVE = {"x.base_layer.weight": (4, 3), "x.lora_A.default.weight": (2, 3), "x.lora_B.default.weight": (4, 2)}


def test_folding_into_the_checkpoints_own_base(tmp_path, set_limits):
    set_limits(task_bytes=1000)
    RUN.open().merge(tmp_path / "out", "fp32", lora="fold", adapter_config=SCALE, **QUIET)
    truth = {name.removeprefix(PREFIX): tensor.float() for name, tensor in RUN.weights().items()}
    want = {name.replace(".base_layer", ""): tensor for name, tensor in truth.items() if ".lora_" not in name}
    for module in ("transformer.h.0.attn.c_attn", "transformer.h.1.attn.c_attn"):
        a, b = (truth[f"{module}.lora_{letter}.default.weight"] for letter in "AB")
        want[f"{module}.weight"] += 2 * (b @ a).T
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), want)


def test_folding_into_a_named_base(tmp_path):
    assert main(["merge", str(ADAPTER.path), str(tmp_path / "out"), "--lora", "fold", "--base", str(BASE.path)]) == 0
    want, adapter = BASE.weights(), ADAPTER.weights()
    for name in (name for name in adapter if "lora_A" in name):
        target = name.removeprefix(PREFIX).replace(".lora_A", "")
        update = 2 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
        want[target] = (want[target].float() + update).to(want[target].dtype)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), want)


def test_the_base_is_protected_as_a_source(tmp_path):
    base = BASE.copy(tmp_path)
    before = fingerprint(base.path)
    with pytest.raises(CkptlabError, match="the source"):
        ADAPTER.open().merge(base.path, lora="fold", base=base.open(), overwrite=True, **QUIET)
    assert fingerprint(base.path) == before


def test_extracting_keeps_only_the_adapters(tmp_path):
    with pytest.warns(CkptlabWarning, match="use_rslora"):
        RUN.open().merge(tmp_path / "out", lora="extract", adapter_config={"lora_alpha": 6}, **QUIET)
    want = {name.replace(".default", ""): tensor for name, tensor in RUN.weights().items() if ".lora_" in name}
    assert_same(load_file(tmp_path / "out/adapter_model.safetensors"), want)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (3, 6, 2)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (RUN, {"lora": "fold"}, "lora_alpha"),
        (RUN, {"format": "hf"}, "Give lora='fold'"),
        (RUN, {"lora": "fold", "adapter_config": SCALE, "base": BASE.path}, "lacks transformer.h.0.attn.c_attn"),
        (BASE, {"lora": "fold"}, "no LoRA adapters"),
        (ADAPTER, {"lora": "merge"}, "'fold' or 'extract'"),
        (ADAPTER, {"lora": "fold"}, "Give its path as base"),
        (ADAPTER, {"base": BASE.path}, "Add lora='fold'"),
        (ADAPTER, {"lora": "extract", "max_shard_size": 9}, "one safetensors file"),
        (ADAPTER, {"lora": "extract", "exclude": "*.0.*q_proj.lora_B*"}, "only one of"),
        (ADAPTER, {"lora": "extract", "adapter_config": {"use_dora": True}}, "DoRA"),
        (ADAPTER, {"lora": "extract", "adapter_config": {"peft_type": "IA3"}}, "IA3"),
        (ADAPTER, {"lora": "extract", "adapter_config": {"newer_config": {"a": 1}}}, "newer_config"),
        (ADAPTER, {"lora": "fold", "base": BASE.path, "adapter_config": {"init_lora_weights": "pissa"}}, "pissa"),
    ],
)
def test_refusals_name_their_cause(tmp_path, source, options, message):
    with pytest.raises(CkptlabError, match=message):
        source.open().merge(tmp_path / "out", **options, **QUIET)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x.lora_magnitude_vector.default.weight": torch.ones(3)}, r"magnitudes of shape \(3,\)"),
        ({"x.lora_B.default.bias": torch.ones(4)}, "no x.bias to add it to"),
        ({"x.lora_E.default": torch.ones(2, 1)}, "does not know: x.lora_E"),
        ({"x.token_adapter.trainable_tokens_delta.default": torch.ones(1, 3)}, "trainable_token_indices"),
        ({"x.lora_A.other.weight": torch.ones(2, 3)}, "several adapters: default, other"),
        ({"x.lora_A.default.weight": torch.ones(2, 3, 1, 1)}, "convolution"),
        ({"x.base_layer.weight": torch.ones(6, 1, dtype=torch.uint8)}, "quantized"),
        ({"x.base_layer.weight": torch.ones(5, 3)}, r"has \(5, 3\)"),
    ],
)
def test_variants_are_known_by_their_tensors(tmp_path, changes, message):
    save_file({name: torch.ones(shape) for name, shape in LIVE.items()} | changes, tmp_path / "live.safetensors")
    with pytest.raises(CkptlabError, match=message):
        ckptlab.open(tmp_path / "live.safetensors").merge(tmp_path / "out", lora="fold", adapter_config=SCALE, **QUIET)


def adapter_at(folder, tensors):
    folder.mkdir()
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    return ckptlab.open(folder)


@pytest.mark.parametrize(
    ("embedding", "head", "config", "saves_head"),
    [
        ("model.embed_tokens", "lm_head", {}, False),
        ("model.embed_tokens", "lm_head", {"tie_word_embeddings": True}, True),
        ("language_model.model.embed_tokens", "language_model.lm_head", {"text_config": {"vocab_size": 4}}, False),
        ("transformer.tokens_embed", "lm_head", {"vocab_size": 4}, False),
        ("odd.embed_tokens", None, {}, False),
        ("odd.table", None, {"vocab_size": 4}, False),
    ],
)
def test_an_adapter_on_a_tied_embedding_leaves_the_head(tmp_path, embedding, head, config, saves_head):
    (base := tmp_path / "base").mkdir()
    names = [embedding, head][: 1 + saves_head]
    save_file({f"{name}.weight": torch.zeros(4, 3) for name in names}, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps({"model_type": "x", "architectures": ["XForCausalLM"], **config}))
    factors = {f"{embedding}.lora_embedding_A": torch.ones(1, 4), f"{embedding}.lora_embedding_B": torch.ones(3, 1)}
    adapter, options = adapter_at(tmp_path / "adapter", factors), {"format": "hf", "lora": "fold", "base": base}
    if head is None:
        with pytest.raises(CkptlabError, match="ties a head to it whose name is not known"):
            adapter.merge(tmp_path / "out", **options, **QUIET)
        return
    out = adapter.merge(tmp_path / "out", **options, **QUIET).path
    want = {f"{embedding}.weight": torch.ones(4, 3), f"{head}.weight": torch.zeros(4, 3)}
    assert_same(load_file(out / "model.safetensors"), want)
    written = json.loads((out / "config.json").read_text())
    assert written["tie_word_embeddings"] is False
    assert not written.get("text_config", {}).get("tie_word_embeddings")


def test_settings_typed_as_text_mean_what_they_say(tmp_path):
    given = {"lora_alpha": "6", "use_rslora": "False", "alpha_pattern": {"h.1.attn.c_attn": "3.0"}}
    meant = SCALE | {"alpha_pattern": {"h.1.attn.c_attn": 3}}
    a, b = (
        RUN.open().merge(tmp_path / n, lora="fold", adapter_config=c, **QUIET) for n, c in [("a", given), ("b", meant)]
    )
    assert_same(load_file(a.files[0]), load_file(b.files[0]))


@pytest.mark.parametrize(
    "wrong", [{"lora_alpha": float("inf")}, {"lora_alpha": True}, {"use_rslora": "no"}, {"alpha_pattern": {"a": "nan"}}]
)
def test_settings_of_the_wrong_type_are_refused(tmp_path, wrong):
    with pytest.raises(CkptlabError, match=r"Give (a number|True or False)"):
        RUN.open().merge(tmp_path / "out", lora="fold", adapter_config=SCALE | wrong, **QUIET)


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
@pytest.mark.parametrize(
    ("name", "modules", "hints", "config"),
    [
        ("torch-llama2-tp2", r"wq|wk|w1", {"heads": 4, "kv_heads": 2}, {"rotary_interleaved": True}),
        ("megatron-dist-tp2-pp2-tied-distopt", "qkv|fc1", {"heads": 4, "kv_heads": 2}, {"model_type": "llama"}),
        ("ds3d-gpt-qkv-thirds-tp2", "key_value|to_4h", {"heads": 4, "qkv_layout": "blocks"}, {}),
    ],
)
def test_a_fold_with_an_export_is_a_fold_and_then_an_export(tmp_path, set_limits, name, modules, hints, config):
    set_limits(task_bytes=700)
    base, factors, random = case(name), {}, torch.manual_seed(0)
    for key, weight in base.weights().items():
        if re.search(rf"({modules})\.weight", key):
            factors[key.replace("weight", "lora_A.weight")] = torch.randn(1, weight.shape[1], generator=random)
            factors[key.replace("weight", "lora_B.weight")] = torch.randn(weight.shape[0], 1, generator=random)
    adapter, fold = adapter_at(tmp_path / "adapter", factors), {"lora": "fold", "base": base.open(), **QUIET}
    at_once = adapter.merge(tmp_path / "at-once", "fp32", "hf", **fold)
    folded = ckptlab.open(adapter.merge(tmp_path / "folded", "fp32", "torch", **fold).path, hints=hints)
    in_turn = folded.merge(tmp_path / "in-turn", format="hf", config=config, **QUIET)
    assert_same(load_file(at_once.files[0]), load_file(in_turn.files[0]))
