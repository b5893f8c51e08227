"""A trainer's model under the names of a Hugging Face family: fused tensors apart, transposes, rotary order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, HintError, UnsupportedError
from ckptlab.formats.export.model import Formula, Model, Runs, Weight
from ckptlab.formats.export.parts import Part, Parts, lacking, no_place, parts_of, settings_of
from ckptlab.formats.export.settings import overridden, typed
from ckptlab.models.hub import DERIVED, HUB_FAMILIES, META, HubFamily, Module, Naming

Settings = Mapping[str, Any]
# Shapes prove these, so `config` may not change them.
SIZES = {"vocab", "hidden", "ffn", "layers", "heads", "kv_heads", "head_dim", "position_rows"}
PROVED = SIZES | {"tied", "attention_bias", "mlp_bias"}
SIZE_KEYS = {key for family in HUB_FAMILIES for key, setting in family.config.items() if setting in SIZES}
ROTARY_ORDER = "rotary_interleaved"  # a key of `config` that is about the source, and is not written


def mapped(model: Model, naming: Naming, given: Settings) -> Model:
    """Its `config` is whole. `given` has the user's keys for it."""
    parts, given = parts_of(model, naming), typed("config", given, dict.fromkeys(SIZE_KEYS, 1))
    settings, guesses = settings_of(model, naming, parts)
    family = _family(model.index, settings, given)
    config, assumed = _config(model.index, family, settings, {**family.defaults, **guesses}, given)
    if (interleaved := config.pop(ROTARY_ORDER, None)) is not None:
        settings["interleaved"] = bool(interleaved)
    assumed += _unrecorded(model, naming, family, settings, parts)
    settings.setdefault("interleaved", naming is META)
    layout = model.index.model.qkv_layout or "per_head"
    weights = {}
    for name, part, module in places(family, config, settings["layers"]):
        if part.name != "head" or not settings["tied"]:
            weights[name] = _made(model, family, settings, parts, part, module, layout)
    used = {weight.tensor for weight in weights.values()}
    if left := [weight.info.name for weight in dict.fromkeys(parts.values()) if weight.tensor not in used]:
        raise no_place(model, left, family.name)
    return Model(model.index, weights, config, [*model.assumptions, *assumed])


def places(family: HubFamily, config: Settings, layers: int) -> list[tuple[str, Part, Module]]:
    """Every tensor of a model of the family, in model order."""
    found = [
        (f"{module.name.format(n=layer)}.{kind}", Part(part, layer, kind), module)
        for part, module in family.modules.items()
        for layer in (range(layers) if "{n}" in module.name else [None])
        for kind in ("weight", "bias")
        if kind == "weight" or (config.get(module.bias) if isinstance(module.bias, str) else module.bias)
    ]
    outside = {"final_norm": layers, "head": layers}
    return sorted(found, key=lambda one: outside.get(one[1].name, -1) if one[1].layer is None else one[1].layer)


def _family(index: CheckpointIndex, settings: Settings, given: Settings) -> HubFamily:
    positions, named = settings.get("positions"), given.get("model_type")
    if positions is None and named is None:
        raise HintError(
            f"{index.path} does not record whether its positions are rotary or ALiBi. Name the family, as in "
            "config={'model_type': 'llama'}."
        )
    candidates = [one for one in HUB_FAMILIES if positions in (None, one.positions) and named in (None, one.model_type)]
    objections = []
    for family in candidates:
        odd = [key for key, value in family.fixed.items() if settings.get(key, value) != value]
        if not odd:
            return family
        objections.append(f"{family.name} needs {odd[0]} = {family.fixed[odd[0]]}, and it has {settings[odd[0]]}")
    other = f"no known family{f' of model_type {named!r}' * bool(named)} has {positions or 'its'} positions"
    raise UnsupportedError(
        f"{index.path} cannot be written as a Hugging Face model: {'; '.join(objections) or other}. "
        "Use format='safetensors'."
    )


def _config(
    index: CheckpointIndex, family: HubFamily, settings: Settings, defaults: Settings, given: Settings
) -> tuple[dict[str, Any], list[str]]:
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.architecture]}
    assumed, rope = [], given.get("rope_parameters") or {}
    for key, setting in family.config.items():
        if setting in PROVED and given.get(key, settings[setting]) != settings[setting]:
            raise CkptlabError(
                f"The config gives {key}={given[key]!r:.80}, but {index.path} has {settings[setting]}. Leave that "
                f"key out{', or use trim_vocab' * (setting == 'vocab')}."
            )
        config[key] = settings[setting] if setting in settings else defaults[setting]
        is_given = key in given or (bool(rope) and (key in rope or key == "rope_scaling"))
        assumed += [f"{key}={config[key]!r}"] * (setting not in settings and not is_given)
    note = (
        f"The files do not record some of {family.name}'s settings, so config.json has {', '.join(assumed)}. "
        "The option config={...} overrides them."
    )
    return overridden(config, given), [note] * bool(assumed)


def _unrecorded(model: Model, naming: Naming, family: HubFamily, settings: Settings, parts: Parts) -> Iterator[str]:
    index = model.index
    for setting, value in family.fixed.items():
        if setting not in settings:
            yield f"The files do not record the {setting}, which is always {value} in {family.name}."
    if family.positions == "rotary" and "interleaved" not in settings:
        yield (
            f"The files do not record the rotary order, so it is taken to be {naming.trainer}'s usual one. "
            f"config={{'{ROTARY_ORDER}': {naming is not META}}} overrides it."
        )
    if settings["tied"] and Part("head") not in parts and "untied" not in settings and family.positions == "rotary":
        yield "The files have no output layer, so it is taken to be tied to the embedding."
    if derived := [name for name in model.weights if re.fullmatch(DERIVED, name)]:
        yield f"{some(derived)} is left out, as transformers computes it from config.json."
    stated = any("qkv_layout" in one.text for one in index.assumptions)
    if Part("qkv", 0) in parts and index.model.qkv_layout is None and not stated:
        yield (
            "The fused QKV is read as one head after another; the files cannot tell. If it is all of Q, then K, then "
            "V, give the hint qkv_layout='blocks'."
        )


def _made(
    model: Model, family: HubFamily, settings: Settings, parts: Parts, part: Part, module: Module, layout: str
) -> Weight:
    fused = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "mlp_in", "up": "mlp_in"}
    source = part if part in parts else part._replace(name=fused.get(part.name, part.name))
    if source not in parts:
        raise lacking(model, [str(part)], family.name)
    weight, expected = parts[source], expected_shape(source, settings, gated="gate" in family.modules)
    if weight.shape != expected:
        raise UnsupportedError(
            f"{model.index.path} has {weight.info.name!r} of shape {weight.shape}, where a {family.name} model with "
            f"its other sizes has {expected}. Check the hints 'heads' and 'kv_heads', or use format='safetensors'."
        )
    runs: Runs = ()
    if source.name == "qkv":
        runs = _qkv_runs(settings, layout, part.name, family.qkv_layout)
    elif source != part:
        runs = ((settings["ffn"] * (part.name == "up"), settings["ffn"]),)
    if weight.formula and (runs or module.transposed or (part.name in ("q", "k") and settings["interleaved"])):
        raise UnsupportedError(
            f"An adapter cannot be folded into {weight.info.name!r} of {model.index.path} while its rows are "
            "rearranged. Fold with format='safetensors', then export that."
        )
    if module.transposed and part.kind == "weight":
        return replace(weight, formula=Transposed(runs).formula, transposed=True)
    weight = weight.rows(runs) if runs else weight
    if part.name in ("q", "k") and settings["interleaved"]:
        return replace(weight, formula=HalvesApart(settings["head_dim"]).formula)
    return weight


def expected_shape(part: Part, settings: Settings, gated: bool) -> tuple[int, ...]:
    hidden, ffn, vocab = (int(settings[size]) for size in ("hidden", "ffn", "vocab"))
    q, kv = (settings[heads] * settings["head_dim"] for heads in ("heads", "kv_heads"))
    rows: dict[str, int] = {
        "q": q,
        "k": kv,
        "v": kv,
        "qkv": q + 2 * kv,
        "gate": ffn,
        "up": ffn,
        "mlp_in": ffn * (1 + gated),
    }
    rows |= {"embedding": vocab, "head": vocab, "positions": settings.get("position_rows", 0)}
    columns: dict[str, int] = {"attention_out": q, "mlp_out": ffn}
    shape = rows.get(part.name, hidden), columns.get(part.name, hidden)
    return shape[:1] if part.kind == "bias" or part.name.endswith("norm") else shape


def _qkv_runs(settings: Settings, layout: str, part: str, wanted_layout: str | None) -> Runs:
    """Where `part` lies in a fused QKV. A group is one key head, with its queries and its value."""
    size, groups = settings["head_dim"], range(settings["kv_heads"])
    widths = {"q": settings["queries per key"] * size, "k": size, "v": size}
    starts = {"q": 0, "k": widths["q"], "v": widths["q"] + size}

    def run(letter: str, group: int) -> tuple[int, int]:
        if layout == "blocks":
            return starts[letter] * len(groups) + group * widths[letter], widths[letter]
        return group * sum(widths.values()) + starts[letter], widths[letter]

    if wanted_layout == layout:
        return ()
    if wanted_layout == "per_head":
        return tuple(run(letter, group) for group in groups for letter in part)
    return tuple(run(letter, group) for letter in part for group in groups)


@dataclass(frozen=True)
class Transposed:
    runs: Runs  # the order of its rows first, if that changes

    def __call__(self, columns: Any) -> Any:
        order = [row for start, count in self.runs for row in range(start, start + count)]
        return (columns[order] if order else columns).T

    def formula(self, weight: Weight) -> Formula:
        return Formula(self, (weight.input("columns"),), weight.shape[0])


@dataclass(frozen=True)
class HalvesApart:
    """Rotary embeddings turn pairs of a head's rows: neighbours in the source, and its two halves in transformers."""

    head_dim: int

    def __call__(self, heads: Any) -> Any:
        return heads.reshape(len(heads), self.head_dim // 2, 2, -1).transpose(1, 2)

    def formula(self, weight: Weight) -> Formula:
        return Formula(self, (weight.input(),), weight.shape[0] // self.head_dim)
