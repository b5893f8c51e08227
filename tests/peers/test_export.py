"""transformers and PEFT load our exports, and compute what the source's model did."""

import json
import warnings
import zlib

import pytest
import torch
from cases import case
from safetensors.torch import load_file
from torch.nn import functional as F

import ckptlab

LLAMA, QWEN2, GPT2, BLOOM = "LlamaForCausalLM", "Qwen2ForCausalLM", "GPT2LMHeadModel", "BloomForCausalLM"
MEGATRON = {
    "megatron-llama": LLAMA,
    "megatron-llama-biased-tied": LLAMA,
    "megatron-qwen2": QWEN2,
    "megatron-qwen2-interleaved-scaled": QWEN2,
    "megatron-gpt2-untied": GPT2,
    "megatron-gpt2-fused-gelu": GPT2,
}
LORA = ["lora-llama", "lora-llama-patterns", "lora-llama-embedding", "lora-gpt2", "lora-gpt2-tied-head"]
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


def fixed_batch(source):
    """The batch on which the run recorded its loss, and that loss."""
    config = source.facts["config"]
    if "probe_loss" in config:
        seeded = torch.Generator().manual_seed(999)
        batches = [torch.randint(config["vocab_size"], (2, 9), generator=seeded) for _ in range(4)]
        return torch.cat(batches), config["probe_loss"]
    spec, seeded = config["spec"], torch.Generator().manual_seed(zlib.crc32(repr(("check",)).encode()))
    tokens = torch.randint(spec["vocab"], (spec["micro_batch"], spec["seq"] + 1), generator=seeded)
    return tokens, source.facts["truth"]["check_loss"]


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


@pytest.fixture(scope="module")
def sources(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    peer("export_sources.py", folder, DRIFTED.folder)
    return folder


@pytest.fixture(scope="module")
def exports(peer, sources, tmp_path_factory):
    """One process judges them all, as it takes seconds to start."""
    folder = tmp_path_factory.mktemp("exports")

    def export(name, checkpoint, tokens, **options):
        (folder / name).mkdir()
        torch.save(tokens, folder / name / "tokens")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ckptlab.errors.CkptlabWarning)
            checkpoint.merge(folder / name / "out", format="hf", progress=False, sync=False, **options)

    for name in MEGATRON:
        source = ckptlab.open(sources / name / "iter_0000001")
        export(name, source, torch.load(sources / name / "truth")["tokens"], max_shard_size="20kB")
    for name in RUNS:  # DeepSpeed's runs left the padding out of their softmax, and Megatron-Core's did not
        tokens = fixed_batch(case(name))[0][:, :-1]
        export(name, case(name).open(), tokens, states="weight" if "ds3d" in name else None, trim_vocab="ds3d" in name)
    export("bloom", DRIFTED.open(), torch.load(sources / "bloom/truth")["tokens"])
    export("meta", META.open(), META_TOKENS)
    for name in LORA:
        source, tokens = sources / name, torch.load(sources / name / "truth")["tokens"]
        live, saved = ckptlab.open(source / "live"), json.loads((source / "adapter/adapter_config.json").read_text())
        scale = {key: saved[key] for key in ("lora_alpha", "alpha_pattern", "use_rslora", "bias")}
        export(f"{name}-on-base", ckptlab.open(source / "adapter"), tokens, lora="fold", base=source / "base")
        export(f"{name}-in-place", live, tokens, lora="fold", adapter_config=scale)
        export(f"{name}-extracted", live, tokens, lora="extract", adapter_config=scale)
        (folder / f"{name}-extracted/base").symlink_to(source / "base")
    peer("export_logits.py", folder)
    return folder


def logits_of(export, architecture=None):
    verdict = torch.load(export / "verdict")
    assert verdict["unfit"] == []
    assert architecture in (None, verdict["class"])
    return verdict["logits"]


@pytest.mark.parametrize(("name", "architecture"), [*MEGATRON.items(), ("bloom", BLOOM)])
def test_logits_are_the_source_models(name, architecture, sources, exports):
    want = torch.load(sources / name / "truth")["logits"]
    torch.testing.assert_close(logits_of(exports / name, architecture), want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_loss_is_the_one_that_the_run_recorded(name, exports):
    (architecture, tolerance), (tokens, recorded) = RUNS[name], fixed_batch(case(name))
    loss = F.cross_entropy(logits_of(exports / name, architecture).flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(recorded, abs=tolerance)


def test_logits_are_metas(exports):
    want = meta_logits(META.weights(), META.open().metadata["params"], META_TOKENS)
    torch.testing.assert_close(logits_of(exports / "meta", LLAMA), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["on-base", "in-place", "extracted"])
@pytest.mark.parametrize("name", LORA)
def test_logits_are_the_adapted_models(name, how, sources, exports):
    want = torch.load(sources / name / "truth")["logits"]
    torch.testing.assert_close(logits_of(exports / f"{name}-{how}"), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["on-base", "in-place"])
@pytest.mark.parametrize("name", [name for name in LORA if "tied-head" not in name])  # PEFT alters the embedding too
def test_folded_weights_are_merge_and_unloads(name, how, sources, exports):
    folded = dict(ckptlab.open(exports / f"{name}-{how}/out").state_dict())
    torch.testing.assert_close(folded, load_file(sources / name / "merged.safetensors"), atol=1e-6, rtol=1e-6)
