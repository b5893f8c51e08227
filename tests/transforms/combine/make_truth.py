"""Make mergekit.safetensors: a tiny base, three fine-tunes, and what mergekit 0.1.5 makes of them in fp32.

build/mergekit/bin/python tests/transforms/combine/make_truth.py
"""

import json
import tempfile
from pathlib import Path

import torch
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"hidden_size": 8, "intermediate_size": 11, "vocab_size": 13, "num_hidden_layers": 1, "num_attention_heads": 2}
WEIGHTS = [0.5, 1.25, -0.3]
RECIPES = [  # in ckptlab's words
    {"method": "linear", "weights": WEIGHTS},
    {"method": "linear", "weights": WEIGHTS, "normalize": False},
    {"method": "slerp", "t": 0.3},
    {"method": "task_arithmetic", "weights": WEIGHTS},
    {"method": "task_arithmetic", "weights": WEIGHTS, "normalize": True, "scale": 0.7},
    {"method": "ties", "weights": WEIGHTS, "density": 0.35},
    {"method": "ties", "weights": WEIGHTS, "density": 0.01},
    {"method": "ties", "weights": WEIGHTS, "density": 0.8, "normalize": False, "scale": 1.5},
    {"method": "ties", "weights": WEIGHTS},
    {"method": "dare_linear", "weights": WEIGHTS},
    {"method": "dare_ties", "weights": WEIGHTS},
]


def mergekit(recipe, folder, out):
    method, weights = recipe["method"], recipe.get("weights", [1, 1])
    models = [{"model": str(folder / str(at)), "parameters": {"weight": one}} for at, one in enumerate(weights)]
    shared = {key.replace("scale", "lambda"): recipe[key] for key in recipe.keys() - {"method", "weights"}}
    base = {"linear": None, "slerp": models[0]["model"]}.get(method, str(folder / "base"))
    config = {"merge_method": method, "models": models, "parameters": shared, "base_model": base}
    options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
    run_merge(MergeConfiguration.model_validate(config), str(out), options)
    return {name: one.clone() for file in out.glob("*.safetensors") for name, one in load_file(file).items()}


def main(folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))
    base = {name: torch.randn_like(one) for name, one in model.state_dict().items()}
    saved = {str(at): {name: one + torch.randn_like(one) / 4 for name, one in base.items()} for at in range(3)}
    for module, factor in {"q_proj": 1.1, "k_proj": -2, "v_proj": 0}.items():  # parallel, opposite and zeros
        name = f"model.layers.0.self_attn.{module}.weight"
        saved["1"][name] = factor * (saved["0"][name] + torch.randn(8, 8) / 100)
    for label, state in (saved := saved | {"base": base}).items():
        model.load_state_dict(state)
        model.save_pretrained(folder / label)
    saved |= {json.dumps(one): mergekit(one, folder, folder / f"out-{at}") for at, one in enumerate(RECIPES)}
    tensors = {f"{label}/{name}": one for label, state in saved.items() for name, one in state.items()}
    save_file(tensors, Path(__file__).with_name("mergekit.safetensors"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
