"""Turning quantised weights back into plain ones."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ckptlab.basics.units import plural, some
from ckptlab.core.index import Assumption, CheckpointIndex
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.models.config import saved_config
from ckptlab.models.precision import CODE_DTYPES, CODES
from ckptlab.models.quantised import (
    activation_scales,
    damage,
    decoding_names,
    lost_codes,
    quantised_weights,
    quantization_config,
    without_quantization,
)
from ckptlab.models.schemes import COMPRESSED, FP4, FP8, MXFP4, NF4, PACKED, QuantisedWeight, method_of
from ckptlab.storage.dtypes import TRAINING_FLOATS, main_dtype
from ckptlab.transforms import Options
from ckptlab.transforms.schemes import compressed_tensors, fp8, mxfp4, nf4
from ckptlab.view.expressions import Expression, Stored
from ckptlab.view.view import View

DECODERS = {
    FP8: fp8.decoded,
    COMPRESSED: compressed_tensors.decoded,
    PACKED: compressed_tensors.decoded,
    MXFP4: mxfp4.decoded,
    NF4: nf4.decoded,
    FP4: nf4.decoded,
}
METHODS = ("", FP8, COMPRESSED, MXFP4, "bitsandbytes")  # of quantization_config
ADVICE = "Only FP8, compressed-tensors, MXFP4 and NF4 can be decoded. Use the plain model, or the scheme's own library."


def dequantized(view: View) -> View:
    """Return the plain model: real values in the model's dtype, no scales, and no quantization_config.

    A plain model is returned as it is, and a scheme that cannot be decoded is refused. A weight with a lost or
    misshapen part is refused only when it is asked for, so that the rest can be selected.
    """
    index = view.index
    if cause := _obstacle(view):
        raise UnsupportedError(f"Cannot dequantize {view.path}: {cause}", view.path, "dequantize")
    if not (weights := _still_coded(view)) and not quantization_config(index):
        return view
    if (lost := lost_codes(index)) and not index.is_rescued:
        raise _damaged(view.path, damage(index)[next(iter(lost))])
    plain = _with_decoded(view, weights, _model_dtype(index))
    if schemes := sorted({weight.scheme for weight in weights.values()}):
        plain = plain.recording("dequantize", schemes=schemes)
    leftovers = tuple(f"{name}{mark}" for name in lost for mark in ("_scale", "_shape", "_zero_point", "_g_idx", "."))
    dropped = {*activation_scales(index), *(name for name in plain.states if name.startswith(leftovers))}
    metadata = index.metadata | ({"config": without_quantization(saved_config(index))} if saved_config(index) else {})
    return replace(
        plain.without(dropped),
        index=replace(index, metadata=metadata),
        config=without_quantization(view.config),
        assumptions=(*plain.assumptions, *_left_out(sorted(dropped))),
    )


def real_values(view: View) -> View:
    """Return the view to measure or compare: in fp32 what can be decoded, and the rest as it is stored."""
    if not (weights := _still_coded(view)):
        return view
    known = {name: one for name, one in weights.items() if one.scheme in DECODERS and one.block and not one.damage}
    real = _with_decoded(view, known, "float32").without({*activation_scales(view.index)})
    if others := [one for name, one in weights.items() if name not in known]:
        why = others[0].damage or f"ckptlab cannot decode this {others[0].scheme}"
        count = f"{plural(len(others), 'quantised weight')} of {view.path}"
        return real.assuming([f"The codes of {count} are taken as stored, not as real values, as {why}."])
    return real


def _still_coded(view: View) -> dict[str, QuantisedWeight]:
    """Return the quantised weights whose codes the view has, by the name of the codes."""
    weights = quantised_weights(view.index)
    held = ((name, view.tensor(name)) for name in weights if name in view.states and view.state_of(name))
    return {
        name: weights[name] for name, one in held if isinstance(one, Stored) and one.index.table is view.index.table
    }


def _with_decoded(view: View, weights: Mapping[str, QuantisedWeight], dtype: str) -> View:
    """Put each of these weights in the place of its parts."""
    index, by_name = view.index, {weight.name: weight for weight in weights.values()}
    saved = View.of(index)  # a selection may have left the scales out
    parts = {name for name, weight in decoding_names(index).items() if weight.codes in weights}
    states = {
        weights[name].name if name in weights else name: (str(view.state_of(name)),) if name in weights else held
        for name, held in view.states.items()
        if name not in parts
    }

    def decoded(name: str) -> Expression:
        if (weight := by_name[name]).damage:
            raise _damaged(view.path, weight.damage)
        return DECODERS[weight.scheme](weight, {role: saved.tensor(part) for role, part in weight.parts.items()}, dtype)

    def expression(name: str, state: str) -> Expression:
        return decoded(name) if name in by_name else view.expression(name, state)

    return replace(view, states=states, expression=expression).assuming(_guesses(index, weights.values()))


def _guesses(index: CheckpointIndex, weights: Collection[QuantisedWeight]) -> Iterator[str]:
    """Say what decoding these weights assumes, where the config does not tell."""
    if not quantization_config(index) and any(one.scheme in (FP8, COMPRESSED) for one in weights):
        yield f"{index.path} has no quantization_config, so the blocks of its scales are told from their shapes."
    if guessed := [one for one in weights if one.settings.get("axes_assumed")]:
        conv1d, linear = "GPT-2's Conv1D layers, [in, out]", "linear layers, [out, in]"
        taken, other = (conv1d, linear) if guessed[0].settings["transposed"] else (linear, conv1d)
        yield (
            f"{index.path} does not say what kind of model it is, so {guessed[0].name!r} and its like are decoded as "
            f"{taken}. If they are {other}, put a config.json with transformers' model_type beside it."
        )


def _obstacle(view: View) -> str | None:
    """Say why the plain model cannot be made, if it cannot."""
    config, weights = quantization_config(view.index), _still_coded(view)
    for weight in weights.values():
        if weight.scheme not in DECODERS:
            return f"it is quantised with {weight.scheme}. {ADVICE}"
        if not (weight.block or weight.damage):
            return f"nothing says which values of {weight.name!r} share a scale. Put the model's config.json beside it."
    if (method := method_of(config)) not in METHODS:
        return f"it is quantised with {method}. {ADVICE}"
    if config.get("transform_config"):
        return f"its transform_config rotates the activations, which a plain model does not. {ADVICE}"
    known = {*quantised_weights(view.index), *decoding_names(view.index), *lost_codes(view.index)}
    for name in (name for name in view.states if name not in known and view.state_of(name)):
        is_code = CODES.fullmatch(name) and CODE_DTYPES.fullmatch(view.tensor(name).dtype)
        scale = re.fullmatch(r"(.*\.weight)_scale(_inv)?", name)
        if is_code or (scale and (config or scale[2]) and scale[1] not in known):
            return f"{name!r} belongs to no scheme that is known{f' of {method}' * bool(method)}. {ADVICE}"
    return None


def _damaged(path: str, cause: str) -> DamagedError:
    return DamagedError(f"Cannot dequantize {path}: {cause}. Copy the model again from its origin.", path)


def _left_out(names: list[str]) -> list[Assumption]:
    text = f"A plain model has no use for {plural(len(names), 'scale')} that decode no weight ({some(names, 2)})."
    return [Assumption(f"{text} They are left out.", is_usual=True)] if names else []


def _model_dtype(index: CheckpointIndex) -> str:
    """Return the dtype that the config names, or else that of most of the weights that are plain."""
    config, coded = saved_config(index), {*quantised_weights(index), *decoding_names(index)}
    plain = main_dtype((info.dtype, info.numel) for info in index.table.tensors if info.name not in coded)
    named = config.get("dtype"), config.get("torch_dtype"), plain
    return next((dtype for dtype in named if dtype in TRAINING_FLOATS), None) or "bfloat16"


def dequantize(view: View, options: Options) -> View:
    return dequantized(view) if options.get("dequantize") else view
