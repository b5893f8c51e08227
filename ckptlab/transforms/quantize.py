"""Rounding a model's projections to FP8 in blocks, with the config that tells a loader so."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptlab.basics.options import Option, one_of
from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.precision import is_projection, is_quantised
from ckptlab.models.schemes import FP8, FP8_BLOCK
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms import Options, Transform, matching
from ckptlab.transforms.schemes import fp8
from ckptlab.view.expressions import Cast, Expression
from ckptlab.view.view import View


def quantize(view: View, options: Options) -> View:
    if not options["quantize"]:
        return view
    path = view.path
    if (options["states"] or [WEIGHT]) not in ([WEIGHT], [MASTER]):
        cause = "quantize takes weights alone. Let states be 'weight' or 'master', or drop it"
        raise CkptlabError(f"Cannot merge {path}: {cause}.", path, "states")
    if has_adapters(view.states):
        raise CkptlabError(f"{path} has LoRA adapters, which cannot be quantised. Give lora='fold'.", path, "lora")
    tensors = view.tensors()
    if coded := [name for name, tensor in tensors.items() if is_quantised(tensor)]:
        cause = f"{path} is quantised already ({some(coded, 1)})"
        raise CkptlabError(f"{cause}. Add dequantize=True to quantise it anew.", path, "dequantize")
    kept = matching(path, {*tensors, *(one.name for one in tensors.values())}, "keep_dtype", options["keep_dtype"])
    chosen = {
        name
        for name, tensor in tensors.items()
        if tensor.dtype in TRAINING_FLOATS and is_projection(name, tensor.shape) and not {name, tensor.name} & kept
    }
    if not chosen:
        cause = f"Nothing to be merged from {path} is named as a projection of a Hugging Face model"
        raise UnsupportedError(
            f"{cause}, so there is nothing to quantise. Use format='hf'.", path, "format", "quantize"
        )
    if stacks := [name for name, tensor in tensors.items() if len(tensor.shape) == 3 and ".experts." in name]:
        text = f"The experts stay plain in {plural(len(stacks), 'stacked tensor')} ({some(stacks, 1)})"
        view = view.assuming([f"{text}. To quantise a stack, give like= a model that has it in FP8."])
    return _quantised(view, chosen, _config(tensors, chosen))


def _quantised(view: View, chosen: Collection[str], config: dict[str, Any]) -> View:
    scales = {f"{name}_scale_inv": name for name in chosen}

    def weight(name: str) -> Expression:
        owner = scales.get(name, name)
        tensor = view.expression(owner, *view.states[owner])
        if owner not in chosen:
            return tensor
        while isinstance(tensor, Cast):  # so that a value is rounded once
            tensor = tensor.inputs[0]
        return fp8.encoded(tensor)[name in scales]

    names = (one for name in view.states for one in ([name, f"{name}_scale_inv"] if name in chosen else [name]))
    quantised = replace(view.with_weights(names, weight), config={**view.config, "quantization_config": config})
    return quantised.recording("quantize", scheme=FP8, block=list(FP8_BLOCK), weights=len(chosen))


def _config(tensors: dict[str, Expression], chosen: Collection[str]) -> dict[str, Any]:
    """Return the quantization_config. A loader takes every linear layer that it does not list for FP8."""
    modules = {name.rpartition(".")[0] for name in chosen}
    plain = (name.rpartition(".")[0] for name, one in tensors.items() if len(one.shape) > 1 and name not in chosen)
    # A listed module stands for all that it contains, and the head is listed even where it is tied and not saved.
    parents = {module[:at] for module in modules for at, letter in enumerate(module) if letter == "."}
    return {
        "quant_method": FP8,
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK),
        "modules_to_not_convert": [
            one for one in dict.fromkeys(["lm_head", *plain]) if one and one not in modules | parents
        ],
    }


HELP = "Round the projections to FP8, with a scale for each 128x128 block."
TRANSFORM = Transform(quantize, 60, (Option("quantize", one_of(FP8), HELP),))
