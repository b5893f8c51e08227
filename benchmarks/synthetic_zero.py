"""Write a large ZeRO checkpoint of Llama's or DeepSeek-V3's shape for benchmarks. Needs only torch.

    python synthetic_zero.py OUT --stage 3 --dp 4 --size 300m
    python synthetic_zero.py OUT --stage 3 --dp 1024 --size 70b --hollow

The files are laid out as DeepSpeed does, and its zero_to_fp32 reads them, but nothing was
trained: values are random. With --hollow the tensor bytes are holes in sparse files, so a checkpoint
of 850 GB takes a few MB of disk. Use tests/corpus, not this, to test correctness.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch

# hidden, feed-forward, layers, heads, key/value heads, vocabulary
SIZES = {
    "10m": (256, 704, 4, 4, 2, 14000),
    "300m": (1024, 2816, 21, 16, 4, 32000),
    "1b": (2048, 5632, 22, 32, 4, 32000),
    "3b": (3072, 8192, 24, 24, 8, 128256),
    "70b": (8192, 28672, 80, 64, 8, 128256),
    "1t": (25600, 81920, 128, 200, 8, 128256),
}
MIXTURE = "deepseek-v3"
STEP = 1000
Shapes = dict[str, torch.Size]


def llama_shapes(size: str) -> Shapes:
    hidden, ffn, layers, heads, kv_heads, vocab = SIZES[size]
    kv = hidden // heads * kv_heads
    block = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (vocab, hidden)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocab, hidden)}
    return {f"{name}.weight": torch.Size(shape) for name, shape in shapes.items()}


def deepseek_shapes(experts: int = 256) -> Shapes:
    """DeepSeek-V3: three dense layers, and then 58 with a shared expert and routed ones."""
    hidden, vocab = 7168, 129280

    def mlp(path: str, width: int) -> dict[str, tuple[int, ...]]:
        return {
            f"{path}.gate_proj": (width, hidden),
            f"{path}.up_proj": (width, hidden),
            f"{path}.down_proj": (hidden, width),
        }

    common = {
        "self_attn.q_a_proj": (1536, hidden),
        "self_attn.q_b_proj": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_b_proj": (32768, 512),
        "self_attn.o_proj": (hidden, 16384),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    routed = {"mlp.gate": (experts, hidden)} | mlp("mlp.shared_experts", 2048)
    for expert in range(experts):
        routed |= mlp(f"mlp.experts.{expert}", 2048)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (vocab, hidden)}
    for layer in range(61):
        block = common | (mlp("mlp", 18432) if layer < 3 else routed)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocab, hidden)}
    return {f"{name}.weight": torch.Size(shape) for name, shape in shapes.items()}


def partition_length(group: Shapes, stage: int, dp: int) -> int:
    if stage == 3:
        return sum(-(-shape.numel() // dp) for shape in group.values())
    return 2 * -(-sum(shape.numel() for shape in group.values()) // (2 * dp))


def optimizer_state(masters: list[torch.Tensor], stage: int, dp: int, hollow: bool) -> dict[str, Any]:
    def moment(master: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(master) if hollow else master.square()

    adam = {
        "state": {
            index: {"step": torch.tensor(float(STEP)), "exp_avg": moment(master), "exp_avg_sq": moment(master)}
            for index, master in enumerate(masters)
        },
        "param_groups": [
            {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": decay, "params": [index]}
            for index, decay in enumerate((0.1, 0.0))
        ],
    }
    common = {"zero_stage": stage, "dynamic_loss_scale": False, "overflow": False}
    if stage == 3:
        return common | {"partition_count": dp, "fp32_flat_groups": masters, "optimizer_state_dict": adam}
    return common | {
        "partition_count": [dp] * len(masters),
        "group_paddings": [0] * len(masters),
        "single_partition_of_fp32_groups": masters,
        "base_optimizer_state": adam,
    }


def write(out: Path, stage: int, dp: int, size: str, hollow: bool, step: int) -> None:
    shapes = deepseek_shapes() if size == MIXTURE else llama_shapes(size)
    groups = [{n: s for n, s in shapes.items() if len(s) == ndim} for ndim in (2, 1)]
    lengths = [partition_length(group, stage, dp) for group in groups]
    if stage == 2 and any(n * dp != sum(s.numel() for s in g.values()) for n, g in zip(lengths, groups, strict=True)):
        raise SystemExit("stage 2 is written without padding: choose a dp that is a power of two")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
    }
    stamp = {"ds_config": config, "ds_version": "0.20.3"}
    tag = out / f"global_step{step}"
    tag.mkdir(parents=True)

    def save(state: dict[str, Any], path: Path) -> None:
        with torch.serialization.skip_data() if hollow else contextlib.nullcontext():
            torch.save(state, path)

    whole: list[list[torch.Tensor]] = [[] for _ in groups]
    for rank in range(dp):
        torch.manual_seed(rank + (step - STEP) * dp)
        masters = [torch.empty(n) if hollow else torch.randn(n).mul_(0.02) for n in lengths]
        state = {"optimizer_state_dict": optimizer_state(masters, stage, dp, hollow)} | stamp
        save(state, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if stage == 2:
            for parts, master in zip(whole, masters, strict=True):
                parts.append(master.bfloat16())

    module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
    if stage == 2:
        for parts, group in zip(whole, groups, strict=True):
            pieces = torch.cat(parts).split([shape.numel() for shape in group.values()])
            module |= {name: piece.view(shape) for (name, shape), piece in zip(group.items(), pieces, strict=True)}
    model_state = stamp | {
        "module": module,
        "param_shapes": groups,
        "buffer_names": [],
        "shared_params": {},
        "dp_world_size": dp,
        "mp_world_size": 1,
        "global_steps": step,
        "skipped_steps": 0,
    }
    if stage == 2:
        save(model_state, tag / "mp_rank_00_model_states.pt")
    else:
        first = tag / "zero_pp_rank_0_mp_rank_00_model_states.pt"
        save(model_state, first)
        for rank in range(1, dp):
            os.link(first, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")

    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    model = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    if size in SIZES:
        model |= dict(zip(keys.split(), SIZES[size], strict=True))
        (out / "config.json").write_text(json.dumps(model, indent=2))
    (out / "latest").write_text(tag.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
    parser.add_argument("--dp", type=int, default=4)
    parser.add_argument("--size", choices=[*SIZES, MIXTURE], default="300m")
    parser.add_argument("--hollow", action="store_true")
    parser.add_argument("--step", type=int, default=STEP, help="another step has other values")
    write(**vars(parser.parse_args()))
