"""Write a Hugging Face Llama with random weights to OUT/base, and two "fine-tunes" of it to OUT/tuned-1 and -2."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from synthetic_zero import SIZES, llama_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", default="300m", choices=SIZES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--vocab", type=int, help="in place of the size's own")
    args = parser.parse_args()
    hidden, ffn, layers, heads, kv_heads, vocab = SIZES[args.size]
    shapes, vocab = llama_shapes(args.size), args.vocab or vocab
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], torch.Size((vocab, hidden)))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": False,
        "dtype": args.dtype,
    }
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    base = {name: torch.randn(shape).mul_(0.02).to(dtype) for name, shape in shapes.items()}
    for folder in ("base", "tuned-1", "tuned-2"):
        tuned = ((name, torch.randn(one.shape).mul_(0.001).add_(one).to(dtype)) for name, one in base.items())
        (args.out / folder).mkdir(parents=True)
        save_file(base if folder == "base" else dict(tuned), args.out / folder / "model.safetensors", {"format": "pt"})
        (args.out / folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
