"""Make tiny sources with Megatron-Core and PEFT, each with the logits of its live model.

python export_sources.py OUT BLOOM_CASE
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from megatron_cpu import SEQ, Degrees, Run, Shape  # isort: skip  (must precede megatron.core)

import peft
import torch
import transformers
from megatron.core.models.common.embeddings import RotaryEmbedding
from safetensors.torch import load_file, save_file

# isort: split
from dcp_common import run_ranks

TOKENS = torch.randint(67, (2, SEQ), generator=torch.Generator().manual_seed(0))
LLAMA = Shape(num_layers=2, kv_channels=8, bf16=False)
GPT2 = replace(
    LLAMA,
    num_attention_heads=2,
    num_query_groups=2,
    swiglu=False,
    normalization="LayerNorm",
    position_embedding_type="learned_absolute",
    add_bias_linear=True,
)
ROTARY = {"rotary_interleaved": True, "rotary_base": 500000, "use_rope_scaling": True, "rope_scaling_factor": 32.0}
MEGATRON = {
    "llama": (LLAMA, {}),
    "llama-biased-tied": (replace(LLAMA, add_bias_linear=True, untie_embeddings_and_output_weights=False), {}),
    "qwen2": (replace(LLAMA, add_qkv_bias=True), {}),
    "qwen2-interleaved-scaled": (replace(LLAMA, add_qkv_bias=True), ROTARY),
    "gpt2-untied": (GPT2, {"bias_gelu_fusion": False}),
    "gpt2-fused-gelu": (replace(GPT2, untie_embeddings_and_output_weights=False), {"bias_gelu_fusion": True}),
}
LORA = {
    "llama": {"target_modules": "all-linear"},
    "llama-patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"1\.self_attn.q_proj": 9}},
    "llama-embedding": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "bias": "all"},
    "gpt2-tied-head": {"target_modules": ["lm_head", "c_fc"]},
}


def megatron(folder, shape, args):
    run = Run(shape, Degrees(), False, shape.padded_vocab(1), seed=1)
    (model,) = run.models
    run.config.bias_activation_fusion = args.get("bias_gelu_fusion", False)
    if args is ROTARY:
        run.config.rotary_interleaved = True
        scaling = {"rope_scaling": True, "rope_scaling_factor": args["rope_scaling_factor"]}
        model.rotary_pos_emb = RotaryEmbedding(
            shape.kv_channels, 1.0, True, rotary_base=args["rotary_base"], use_cpu_initialization=True, **scaling
        )
    logits = model(TOKENS, torch.arange(SEQ).expand(2, SEQ), torch.ones(1, 1, SEQ, SEQ).triu(1).bool())
    degrees = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "group_query_attention": True}
    saved = {"args": argparse.Namespace(**asdict(shape), **degrees, **args), "checkpoint_version": 3.0, "iteration": 1}
    rank = folder / "iter_0000001/mp_rank_00"
    rank.mkdir(parents=True)
    torch.save(saved | {"model": model.state_dict_for_save_checkpoint()}, rank / "model_optim_rng.pt")
    torch.save({"tokens": TOKENS, "logits": logits.detach()}, folder / "truth")


def lora(folder, options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    kind = transformers.GPT2Config if "gpt2" in folder.name else partial(transformers.LlamaConfig, intermediate_size=20)
    base = transformers.AutoModelForCausalLM.from_config(kind(**sizes, initializer_range=0.2))
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=7, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", save_embedding_layers="embedding" in folder.name)
    (folder / "live").mkdir()
    torch.save(model.state_dict(), folder / "live/pytorch_model.bin")
    base.config.save_pretrained(folder / "live")
    torch.save({"tokens": TOKENS, "logits": model(TOKENS).logits.detach()}, folder / "truth")
    merged = model.merge_and_unload().state_dict()
    save_file({name: tensor.clone() for name, tensor in merged.items()}, folder / "merged.safetensors")


def bloom(folder, case):
    """The layers of a corpus case's run, whole in one process, with its true weights and BLOOM's GELU."""
    import deepspeed_3d_pipeline as maker  # last, as it registers stand-ins for Megatron's modules

    maker.F.gelu = partial(maker.F.gelu, approximate="tanh")
    spec = maker.Spec(**json.loads((case / "case.json").read_text())["config"]["spec"])
    embedding, weights = maker.EmbeddingPipe(spec), load_file(case / "weights.safetensors")
    layers = {"tied_modules.embed": embedding}
    layers |= {str(3 + number): maker.ParallelTransformerLayerPipe(spec) for number in range(spec.layers)}
    layers[str(4 + spec.layers)] = maker.Norm(spec)
    x = tokens = TOKENS % spec.vocab
    for prefix, layer in layers.items():
        layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in layer.state_dict()})
        x = layer(x)
    folder.mkdir()
    torch.save({"tokens": tokens, "logits": maker.tied_logits(embedding, x).detach()}, folder / "truth")


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    for name, (shape, args) in MEGATRON.items():
        run_ranks(partial(megatron, out / f"megatron-{name}", shape, args), 1, out)
    for name, options in LORA.items():
        lora(out / f"lora-{name}", options)
    bloom(out / "bloom", Path(sys.argv[2]))
