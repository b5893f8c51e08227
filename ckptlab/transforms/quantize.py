"""Rounding a model's projections to FP8 in blocks, with the config that tells a loader so."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.precision import is_projection, is_quantised
from ckptlab.models.quantised import quantised_weights, quantization_config
from ckptlab.models.schemes import FP8, FP8_BLOCK, QuantisedWeight
from ckptlab.storage.dtypes import DTYPES, TRAINING_FLOATS
from ckptlab.transforms import Options, matching
from ckptlab.transforms.dequantize import dequantized
from ckptlab.transforms.schemes.fp8 import E4M3, Encoder
from ckptlab.view.expressions import Cast, Expression
from ckptlab.view.view import View

Tensors = Mapping[str, Expression]


class Coded(NamedTuple):
    """What takes a weight's place."""

    codes: Expression
    scale_name: str
    scales: Expression


def quantize(view: View, options: Options) -> View:
    if not options["quantize"]:
        return view
    tensors, base = _weights(view, options), options["like"]
    if base is not None and quantised_weights(base.index):
        coded, config = _as_in_base(tensors, base), dict(quantization_config(base.index))
    else:
        chosen = _projections(view.path, tensors, options["keep_dtype"])
        coded = {name: _coded(Encoder(), tensors[name], f"{name}_scale_inv") for name in chosen}
        view, config = view.assuming(_plain_stacks(tensors)), {}
    made: dict[str, Expression] = {}
    for name, tensor in tensors.items():
        made |= {name: one.codes, one.scale_name: one.scales} if (one := coded.get(name)) else {name: tensor}
    config = {**view.config, "quantization_config": config or _config(tensors, coded)}
    quantised = replace(view.with_weights(made, made.__getitem__), config=config)
    return quantised.recording("quantize", scheme=FP8, weights=len(coded), **({"like": base.path} if base else {}))


def _weights(view: View, options: Options) -> Tensors:
    """Return the view's tensors, which must be the plain weights of a whole model."""
    path = view.path
    if (options["states"] or [WEIGHT]) not in ([WEIGHT], [MASTER]):
        cause = "quantize takes weights alone. Let states be 'weight' or 'master', or drop it"
        raise CkptlabError(f"Cannot merge {path}: {cause}.", path, "states")
    if options["lora"] == "extract" or has_adapters(view.states):
        raise CkptlabError(f"{path} has LoRA adapters, which cannot be quantised. Give lora='fold'.", path, "lora")
    tensors = view.tensors()
    if coded := [name for name, tensor in tensors.items() if is_quantised(tensor)]:
        cause = f"{path} is quantised already ({some(coded, 1)})"
        raise CkptlabError(f"{cause}. Add dequantize=True to quantise it anew.", path, "dequantize")
    return tensors


def _coded(encoder: Encoder, weight: Expression, scale_name: str) -> Coded:
    codes, scales = encoder.encoded(_uncast(weight))
    return Coded(codes, scale_name, scales)


def _uncast(tensor: Expression) -> Expression:
    """Return a tensor as it was before any cast, so that its values are rounded only once."""
    return _uncast(tensor.inputs[0]) if isinstance(tensor, Cast) else tensor


def _projections(path: str, tensors: Tensors, patterns: Collection[str] | None) -> list[str]:
    kept = matching(path, {*tensors, *(one.name for one in tensors.values())}, "keep_dtype", patterns)
    chosen = [
        name
        for name, tensor in tensors.items()
        if tensor.dtype in TRAINING_FLOATS and is_projection(name, tensor.shape) and not {name, tensor.name} & kept
    ]
    if not chosen:
        cause = f"Nothing to be merged from {path} is named as a linear layer in a block of a Hugging Face model"
        advice = "A model with other names needs format='hf'; or give like= a model in FP8. GPT-2's layers stay plain."
        raise UnsupportedError(f"{cause}, so there is nothing to quantise. {advice}", path, "format", "quantize")
    return chosen


def _plain_stacks(tensors: Tensors) -> list[str]:
    stacks = [name for name, tensor in tensors.items() if len(tensor.shape) == 3 and ".experts." in name]
    text = f"The experts stay plain in {plural(len(stacks), 'stacked tensor')} ({some(stacks, 1)})."
    return [f"{text} To quantise a stack, give like= a model that has it in FP8."] if stacks else []


def _config(tensors: Tensors, coded: Collection[str]) -> dict[str, Any]:
    """Return the quantization_config. A loader takes every linear layer that it does not list for FP8."""
    plain = (name.rpartition(".")[0] for name, one in tensors.items() if len(one.shape) > 1 and name not in coded)
    # A listed module stands for all that it contains. The head is listed even where it is tied and not saved.
    holders = {name[:at] for name in coded for at, letter in enumerate(name) if letter == "."}
    return {
        "quant_method": FP8,
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK),
        "modules_to_not_convert": [one for one in dict.fromkeys(["lm_head", *plain]) if one and one not in holders],
    }


def _as_in_base(tensors: Tensors, base: View) -> dict[str, Coded]:
    """Quantise what the base does, in its blocks. A weight that is the base's own keeps its codes."""
    plain, coded = dequantized(base), {}
    for weight in (one for one in quantised_weights(base.index).values() if one.name in tensors):
        encoder, tensor, scale_name = _encoder_of(weight, base), tensors[weight.name], weight.parts["scales"]
        own = Coded(base.tensor(weight.codes), scale_name, base.tensor(scale_name))
        coded[weight.name] = (
            own if _uncast(tensor) == plain.tensor(weight.name) else _coded(encoder, tensor, scale_name)
        )
    return coded


def _encoder_of(weight: QuantisedWeight, base: View) -> Encoder:
    config, scales = quantization_config(base.index), base.tensor(weight.parts.get("scales", weight.codes))
    block = tuple(config.get("weight_block_size") or FP8_BLOCK)
    if weight.scheme != FP8 or base.tensor(weight.codes).dtype != E4M3:
        cause = f"is quantised with {weight.scheme}, as {base.tensor(weight.codes).dtype}"
    elif weight.block[-2:] != tuple(map(min, block, weight.shape[-2:])) or len(scales.shape) != len(weight.shape):
        cause = "has no scales for blocks"
    elif scales.dtype not in ("float32", "bfloat16"):
        cause = f"has scales in {scales.dtype}"
    elif config.get("activation_scheme", "dynamic") != "dynamic":
        cause = "has scales for its activations, which only a calibration gives"
    else:
        return Encoder(block, scales.dtype, 0 if config.get("scale_fmt") == "ue8m0" else DTYPES[scales.dtype].mantissa)
    advice = "Give like= a plain model, or one in FP8 blocks."
    raise UnsupportedError(f"Cannot quantise like {base.path}, which {cause}. {advice}", base.path, "like")
