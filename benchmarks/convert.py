"""Time converting a mixture of experts of 1B parameters to Megatron and back, against a plain merge. Nobody syncs."""

import json
import math
import os
import tempfile
from pathlib import Path

from harness import CKPTLAB, arguments, machine, measure, race, require_same_tensors, show

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
DEGREES = ("--tp", 2, "--pp", 2, "--ep", 4)
BF16_BYTES = 2


def shapes_of(config: dict) -> dict[str, tuple[int, ...]]:
    hidden, ffn, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    block = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate": (config["num_experts"], hidden),
    }
    expert = {"gate_proj": (ffn, hidden), "up_proj": (ffn, hidden), "down_proj": (hidden, ffn)}
    for number in range(config["num_experts"]):
        block |= {f"mlp.experts.{number}.{name}": shape for name, shape in expert.items()}
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (config["vocab_size"], hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_model(folder: Path) -> int:
    """Write a Qwen3-MoE of random bf16 weights, without torch. Return its number of parameters."""
    entries, end = {}, 0
    for name, shape in shapes_of(CONFIG).items():
        start, end = end, end + math.prod(shape) * BF16_BYTES
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    header, finite = json.dumps(entries).encode(), bytes(byte & 0xBF for byte in range(256))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for start in range(0, end, 2**20):
            file.write(os.urandom(min(2**20, end - start)).translate(finite))
    return end // BF16_BYTES


def main() -> None:
    args = arguments(__doc__).parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        hf, megatron, out = (Path(scratch, name) for name in ("hf", "megatron", "out"))
        title = f"Qwen3-MoE of {write_model(hf) / 1e9:.2f}B parameters in bf16"

        def job(verb: str, source: Path, *options: object, to: Path = out) -> tuple[list[object], Path]:
            return [*CKPTLAB, verb, source, to, "--no-sync", *options], to

        importing = ("--format", "megatron-dist", *DEGREES)
        contenders = {"plain merge": job("merge", hf), "import": job("reshape", hf, *importing)}
        show(f"{title}, from Hugging Face to Megatron", race(contenders, args.rounds), "plain merge")
        measure(job("reshape", hf, *importing, to=megatron)[0])
        contenders = {
            "plain merge": job("merge", megatron),
            "export": job("merge", megatron, "--format", "hf", "--trim-vocab"),
        }
        show(f"{title}, from Megatron to Hugging Face", race(contenders, args.rounds), "plain merge")
        measure([*contenders["export"][0], "--overwrite"])
        require_same_tensors(out, hf)


if __name__ == "__main__":
    main()
