"""The weights of tests/inputs/quantised, and what the tests of quantisation share."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INPUTS = Path(__file__).parent / "inputs/quantised"
MODULE = "model.layers.0.mlp.down_proj"
UNDECODED = ("awq", "bitsandbytes-int8", "gptq", "nvfp4")
DECODED = sorted(path.parent.name for path in INPUTS.glob("*/checkpoint") if path.parent.name not in UNDECODED)
QUIET = {"progress": False, "sync": False}


def folder(name):
    return INPUTS / name / "checkpoint"


def truth(name):
    return load_file(INPUTS / name / "truth.safetensors")


def weights(path):
    return {name: one for file in sorted(Path(path).glob("*.safetensors")) for name, one in load_file(file).items()}


def config(path):
    return json.loads((Path(path) / "config.json").read_text())


def edited(source, out, tensors=None, **keys):
    """Copy a model's folder with other tensors or keys of its config. None removes one."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    state = {name: one.contiguous() for name, one in (weights(source) | (tensors or {})).items() if one is not None}
    save_file(state, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps({k: v for k, v in (config(source) | keys).items() if keys.get(k, k)}))
    return out


def spread(scales, shape, block=128):
    return scales.float().repeat_interleave(block, -2).repeat_interleave(block, -1)[..., : shape[-2], : shape[-1]]


def from_fp8(state, block=128):
    """Decode FP8 blocks by DeepSeek's formula."""
    scales = {name.removesuffix("_scale_inv"): one for name, one in state.items() if name.endswith("_scale_inv")}
    plain = {name: one for name, one in state.items() if not name.endswith("_scale_inv")}
    return plain | {name: state[name].float() * spread(one, state[name].shape, block) for name, one in scales.items()}


def assert_nearest(state, name, weight, block=128):
    """Require the codes of `name` to be `weight` rounded to nearest, with scales that waste at most one bit."""
    scales = spread(state[f"{name}_scale_inv"], weight.shape, block)
    assert state[name].view(torch.uint8).equal((weight.float() / scales).to(torch.float8_e4m3fn).view(torch.uint8))
    largest = torch.nn.functional.max_pool2d((weight / scales).abs()[None], block, ceil_mode=True)
    assert ((largest == 0) | ((largest > 224) & (largest < 448.001))).all()
