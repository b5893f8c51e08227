"""A trainer's model as parts, with the settings that its shapes and its saved arguments give."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ckptlab.basics.units import some
from ckptlab.errors import HintError, UnsupportedError
from ckptlab.formats.export.model import Model, Weight
from ckptlab.formats.export.recorded import recorded_settings
from ckptlab.models.hub import DERIVED, NAMINGS, Naming


class Part(NamedTuple):
    name: str
    layer: int | None = None
    kind: str = "weight"  # or "bias"

    def __str__(self) -> str:
        return f"the {self.kind} of {self.name}" + ("" if self.layer is None else f" in layer {self.layer}")


Parts = dict[Part, Weight]


def naming_of(names: Collection[str]) -> Naming | None:
    """The trainer whose attention layers these are."""
    for naming in NAMINGS:
        if any((part := _part(naming, name)) and part.name in ("qkv", "q") for name in names):
            return naming
    return None


def _part(naming: Naming, name: str) -> Part | None:
    for start, patterns in ((naming.layer, naming.in_layer), ("()", naming.outside)):
        for part, pattern in patterns.items():
            if match := re.fullmatch(f"{start}(?:{pattern})(weight|bias)", name):
                return Part(part, int(match[1]) if match[1] else None, match[2])
    return None


def no_place(model: Model, names: list[str], where: str) -> UnsupportedError:
    return UnsupportedError(
        f"{model.index.path} has tensors with no place in {where}: {some(names)}. Use format='safetensors', or "
        "leave them out with exclude if the model does not need them."
    )


def parts_of(model: Model, naming: Naming) -> Parts:
    """Layers count from 0, as a pipeline's do not."""
    parts: Parts = {}
    homeless = []
    for name, weight in model.weights.items():
        part = _part(naming, name)
        if not re.fullmatch(DERIVED, name) and (part is None or parts.setdefault(part, weight) is not weight):
            homeless.append(name)
    if homeless:
        raise no_place(model, homeless, "Llama, Qwen2, GPT-2 or BLOOM")
    first = min(part.layer for part in parts if part.layer is not None)
    return {part if part.layer is None else part._replace(layer=part.layer - first): w for part, w in parts.items()}


def settings_of(model: Model, naming: Naming, parts: Parts) -> tuple[dict[str, Any], dict[str, Any]]:
    """What is known, and guesses that go before the family's own."""
    settings, guesses = recorded_settings(model.index, naming)
    settings |= _sizes(model, parts)
    if settings["layers"] != settings.get("saved_layers", settings["layers"]):
        raise UnsupportedError(
            f"{model.index.path} was trained with {settings['saved_layers']} layers, and {settings['layers']} are "
            "to be merged. Check include and exclude."
        )
    head = parts.get(Part("head"))
    settings["tied"] = head is parts[Part("embedding")] or (head is None and not settings.get("untied"))
    qkv_bias, out_bias, mlp_bias = (
        any(Part(name, 0, "bias") in parts for name in names)
        for names in (("qkv", "q"), ["attention_out"], ["mlp_out"])
    )
    settings |= {"attention_bias": out_bias, "mlp_bias": mlp_bias, "bias on QKV alone": qkv_bias and not out_bias}
    settings.setdefault("norm", "layernorm" if Part("attention_norm", 0, "bias") in parts else "rmsnorm")
    if Part("positions") in parts:
        settings.setdefault("positions", "learned")
        settings["position_rows"] = _shape(model, parts, Part("positions"))[0]
    return settings, guesses


def _sizes(model: Model, parts: Parts) -> dict[str, Any]:
    heads = model.index.model.heads
    if heads is None:
        raise HintError(
            f"{model.index.path} does not record its number of attention heads. Open it with the hint 'heads', "
            "and 'kv_heads' if they are grouped."
        )
    kv_heads = model.index.model.kv_heads or heads
    vocab, hidden = _shape(model, parts, Part("embedding"))
    width, ffn = (_shape(model, parts, Part(name, 0))[1] for name in ("attention_out", "mlp_out"))
    if width % heads or heads % kv_heads:
        raise HintError(
            f"{model.index.path} has attention of width {width}, which does not fit {heads} heads with {kv_heads} "
            "for keys. Check the hints 'heads' and 'kv_heads'."
        )
    return {
        "vocab": vocab,
        "hidden": hidden,
        "ffn": ffn,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": width // heads,
        "layers": 1 + max(part.layer or 0 for part in parts),
        "queries per key": heads // kv_heads,
        "attention width / hidden": width / hidden,
        "MLP width / hidden": ffn / hidden,
    }


def _shape(model: Model, parts: Parts, part: Part) -> tuple[int, ...]:
    if part not in parts or len(parts[part].shape) != 2:
        raise lacking(model, [str(part)], "every family")
    return parts[part].shape


def lacking(model: Model, missing: list[str], family: str) -> UnsupportedError:
    return UnsupportedError(
        f"{model.index.path} lacks {some(missing)}, which {family} needs. Check include, exclude and states, or "
        "use format='safetensors'."
    )
