"""transformers and PEFT load our exports, and compute what the source's model did."""

import json
import re

import pytest
import torch
from cases import case
from peers.batches import fixed_batch
from safetensors.torch import save_file
from torch.nn import functional as F

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

LLAMA, QWEN2, GPT2, BLOOM = "LlamaForCausalLM", "Qwen2ForCausalLM", "GPT2LMHeadModel", "BloomForCausalLM"
QUIET = {"progress": False, "sync": False}
TOKENS = torch.randint(67, (2, 8), generator=torch.Generator().manual_seed(0))
TIED = {"untie_embeddings_and_output_weights": False}
GPT2_SHAPE = {"num_attention_heads": 2, "num_query_groups": 2, "swiglu": False, "add_bias_linear": True}
GPT2_SHAPE |= {"normalization": "LayerNorm", "position_embedding_type": "learned_absolute"}
ROTARY = {"rotary_interleaved": True, "rotary_base": 500000, "use_rope_scaling": True, "rope_scaling_factor": 32.0}
# Models that Megatron-Core makes: the architecture, how the shape differs from a Llama's, and further `args`.
MEGATRON = {
    "llama": (LLAMA, {}, {}),
    "llama-biased-tied": (LLAMA, {"add_bias_linear": True} | TIED, {}),
    "qwen2": (QWEN2, {"add_qkv_bias": True}, {}),
    "qwen2-interleaved-scaled": (QWEN2, {"add_qkv_bias": True}, ROTARY),
    "gpt2-untied": (GPT2, GPT2_SHAPE, {"bias_gelu_fusion": False}),
    "gpt2-fused-gelu": (GPT2, GPT2_SHAPE | TIED, {"bias_gelu_fusion": True}),
}
# Adapters that PEFT makes. A name starts with the base's family.
LORA = {
    "llama": {"target_modules": "all-linear"},
    "llama-patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"1\.self_attn.q_proj": 9}},
    "llama-embedding": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "bias": "all"},
    "gpt2-tied-head": {"target_modules": ["lm_head", "c_fc"]},
}
# Real runs, and how near their recorded loss must be: Megatron-Core took it in bf16, where the run was.
RUNS = {
    "ds3d-llama-tp2-pp1-dp3-zero1": (LLAMA, 1e-5),
    "ds3d-gpt-qkv-thirds-tp2": (GPT2, 1e-5),
    "megatron-0.13-dist-tp2-dp2": (LLAMA, 3e-3),
    "megatron-dist-tp2-pp2-tied-distopt": (LLAMA, 3e-3),
    "megatron-legacy-tp2-pp2-vpp2-tied": (LLAMA, 3e-3),
    "megatron-legacy-uneven-pp3": (LLAMA, 1e-5),
}
DRIFTED = case("ds3d-bloom-tp2-pp2-dp2-drift")  # its ranks' norms differ, so no one model has its recorded loss
META = case("torch-llama2-tp2")
META_TOKENS = torch.arange(16).view(2, 8)


def meta_logits(weights, params, tokens):
    """Meta's Llama, whose rotary embedding takes neighbouring features as one complex number."""
    w, size = {name: tensor.float() for name, tensor in weights.items()}, params["dim"] // params["n_heads"]
    angles = torch.outer(torch.arange(tokens.shape[1]), 1e4 ** -(torch.arange(0, size, 2) / size))
    turn = torch.polar(torch.ones_like(angles), angles)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], params["norm_eps"])

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    x = w["tok_embeddings.weight"][tokens]
    for layer in (f"layers.{number}" for number in range(params["n_layers"])):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (linear(h, f"{layer}.attention.w{p}").unflatten(-1, (-1, size)).transpose(1, 2) for p in "qkv")
        q, k = (torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turn).flatten(3) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.attention.wo")
        gate, up = (linear(norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward.w{n}") for n in (1, 3))
        x = x + linear(F.silu(gate) * up, f"{layer}.feed_forward.w2")
    return linear(norm(x, "norm"), "output")


def export(checkpoint, out, **options):
    return checkpoint.merge(out, format="hf", **options, **QUIET).path


def logits_of(peer, out, tokens, architecture=None, base=None):
    (loaded,) = peer("on_torch.hugging_face.load", out, tokens.tolist(), base)
    assert loaded["unfit"] == []
    assert architecture in (None, loaded["class"])
    return loaded["logits"]


@pytest.mark.parametrize("name", MEGATRON)
def test_logits_are_megatrons(peer, tmp_path, name):
    architecture, shape, args = MEGATRON[name]
    (want,) = peer("on_megatron.sources.make", tmp_path / "run", shape, args, TOKENS.tolist())
    out = export(ckptlab.open(tmp_path / "run/iter_0000001"), tmp_path / "out", max_shard_size="20kB")
    torch.testing.assert_close(logits_of(peer, out, TOKENS, architecture), want, atol=1e-5, rtol=1e-5)


def test_logits_are_blooms(peer, tmp_path):
    spec, out = DRIFTED.facts["config"]["spec"], export(DRIFTED.open(), tmp_path / "out")
    tokens = TOKENS % spec["vocab"]
    (want,) = peer("on_deepspeed.layers.bloom_logits", spec, DRIFTED.folder / "weights.safetensors", tokens.tolist())
    torch.testing.assert_close(logits_of(peer, out, tokens, BLOOM), want, atol=1e-5, rtol=1e-5)


def test_logits_are_metas(peer, tmp_path):
    want = meta_logits(META.weights(), META.open().metadata["params"], META_TOKENS)
    got = logits_of(peer, export(META.open(), tmp_path / "out"), META_TOKENS, LLAMA)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_loss_is_the_one_that_the_run_recorded(peer, tmp_path, name):
    (architecture, tolerance), (tokens, recorded) = RUNS[name], fixed_batch(case(name))
    # DeepSpeed's runs left the padding out of their softmax, and Megatron-Core's did not.
    options = {"states": "weight", "trim_vocab": True} if "ds3d" in name else {}
    logits = logits_of(peer, export(case(name).open(), tmp_path / "out", **options), tokens[:, :-1], architecture)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(recorded, abs=tolerance)


@pytest.fixture(scope="module", params=LORA)
def lora_run(request, peer, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("lora")
    (made,) = peer("on_torch.hugging_face.make_lora", folder, name.partition("-")[0], LORA[name], TOKENS.tolist())
    return name, folder, made


@pytest.mark.parametrize("how", ["on-base", "in-place", "extracted"])
def test_logits_and_folded_weights_are_pefts(peer, tmp_path, lora_run, how):
    name, folder, made = lora_run
    saved = json.loads((folder / "adapter/adapter_config.json").read_text())
    scale = {key: saved[key] for key in ("lora_alpha", "alpha_pattern", "use_rslora", "bias")}
    source, options = {
        "on-base": ("adapter", {"lora": "fold", "base": folder / "base"}),
        "in-place": ("live", {"lora": "fold", "adapter_config": scale}),
        "extracted": ("live", {"lora": "extract", "adapter_config": scale}),
    }[how]
    out = export(ckptlab.open(folder / source), tmp_path / "out", **options)
    got = logits_of(peer, out, TOKENS, base=folder / "base" if how == "extracted" else None)
    torch.testing.assert_close(got, made["logits"], atol=1e-4, rtol=1e-4)
    if how != "extracted" and "tied-head" not in name:  # there PEFT's fold alters the embedding too
        torch.testing.assert_close(dict(ckptlab.open(out).state_dict()), made["folded"], atol=1e-6, rtol=1e-6)


def random_adapter(folder, weights, modules):
    """Save an adapter of rank 2 and scale 1 on those modules. Return the weights with its updates added."""
    factors, adapted, random = {}, dict(weights), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if re.search(rf"({modules})\.weight", name):
            b, a = (0.3 * torch.randn(shape, generator=random) for shape in ((len(weight), 2), (2, weight.shape[1])))
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            adapted[name] = weight + b @ a
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    return adapted


@pytest.mark.parametrize(
    ("base", "modules", "config"),
    [
        (META, "wq|wk|w1", {"rotary_interleaved": True}),
        (case("megatron-dist-tp2-pp2-tied-distopt"), "qkv|fc1", {"model_type": "llama"}),
    ],
    ids=["meta", "megatron"],
)
def test_a_fold_with_an_export_has_the_logits_of_a_fold_and_then_an_export(peer, tmp_path, base, modules, config):
    """The adapters are on rows that the export rearranges."""
    adapted = random_adapter(tmp_path / "adapter", base.weights(), modules)
    adapter, fold = ckptlab.open(tmp_path / "adapter"), {"dtype": "fp32", "lora": "fold", "base": base.open()}
    folded = adapter.merge(tmp_path / "folded", format="torch", **fold, **QUIET).path
    outs = (
        export(adapter, tmp_path / "at-once", **fold),
        export(ckptlab.open(folded, hints={"heads": 4, "kv_heads": 2}), tmp_path / "in-turn", config=config),
        export(base.open(), tmp_path / "unadapted", dtype="fp32"),
    )
    at_once, in_turn, unadapted = (logits_of(peer, out, META_TOKENS, LLAMA) for out in outs)
    torch.testing.assert_close(at_once, in_turn, atol=0, rtol=0)
    assert (at_once - unadapted).abs().max() > 0.01
    if base is META:
        want = meta_logits(adapted, META.open().metadata["params"], META_TOKENS)
        torch.testing.assert_close(at_once, want, atol=1e-4, rtol=1e-4)
