"""Recognising a trainer's model: its family, the place of each tensor, and the config.json that describes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.errors import CkptlabError, HintError, UnsupportedError
from ckptlab.models.config import SIZES, overridden, size_keys, typed
from ckptlab.models.family import DERIVED, META, TRAINERS, Family, Place, best_fit, families
from ckptlab.models.recorded import recorded_settings, unexpressed
from ckptlab.view.view import View

Settings = Mapping[str, Any]
PROVED = SIZES | {"tied", "attention_bias", "mlp_bias"}  # the tensors prove these, so `config` may not change them
ROTARY_ORDER = "rotary_interleaved"  # a key of `config` that is about the source, and is not written


class Part(NamedTuple):
    role: str
    layer: int | None = None
    kind: str = "weight"

    def __str__(self) -> str:
        return f"the {self.kind} of {self.role}" + ("" if self.layer is None else f" in layer {self.layer}")


Parts = dict[Part, tuple[str, Place]]  # the name that holds each, alone or fused with others


class Recognised(NamedTuple):
    family: Family
    parts: Parts
    settings: Settings
    config: dict[str, Any]
    assumptions: list[str]


def recognise(view: View, given: Settings) -> Recognised | None:
    """Describe a model that has a trainer's names, or return None. `given` has the user's keys for config.json."""
    if (fit := best_fit(view.states, TRAINERS)) is None:
        return None
    (nearest, naming), index = fit, view.index
    given, parts = typed("config", given, dict.fromkeys(size_keys(), 1)), _parts(view, nearest, naming, "any family")
    settings, guesses = recorded_settings(index, naming)
    settings |= _proved_settings(view, nearest, parts, settings)
    family = _family(index, naming, [nearest, *families()], settings, given)
    config, assumed = _config(index, family, settings, {**family.defaults, **guesses}, given)
    if (interleaved := config.pop(ROTARY_ORDER, None)) is not None:
        settings["interleaved"] = bool(interleaved)
    parts = _parts(view, family, naming, family.name)
    assumed += _unrecorded(view, naming, family, settings, parts)
    return Recognised(family, parts, {"interleaved": naming == META} | settings, config, assumed)


def no_place(path: str, names: list[str], where: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} has tensors with no place in {where}: {some(names)}. Use format='safetensors', or leave them out "
        "with exclude if the model does not need them.",
        *(path, "format", "exclude"),
    )


def lacking(path: str, missing: list[str], family: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} lacks {some(missing)}, which {family} needs. Check include, exclude and states, or use "
        "format='safetensors'.",
        *(path, "format", "include", "exclude", "states"),
    )


def _parts(view: View, family: Family, naming: str, where: str) -> Parts:
    """Find the name of each part. Layers count from 0, though a pipeline's do not."""
    places = {name: family.place_of(naming, name) for name in view.states if not DERIVED.fullmatch(name)}
    first = min(place.layer for place in places.values() if place and place.layer is not None)
    parts: Parts = {}
    homeless = [name for name, place in places.items() if place is None]
    for name, place in ((name, place) for name, place in places.items() if place):
        for role in place.module.roles:
            part = Part(role, None if place.layer is None else place.layer - first, place.kind)
            other, _ = parts.setdefault(part, (name, place))
            homeless += [name] * (other != name and view.tensor(other) != view.tensor(name))
    if homeless:
        raise no_place(view.path, homeless, where)
    return parts


def _proved_settings(view: View, family: Family, parts: Parts, recorded: Settings) -> dict[str, Any]:
    sizes = _sizes(view, family, parts)
    if sizes["layers"] != recorded.get("saved_layers", sizes["layers"]):
        cause = f"was trained with {recorded['saved_layers']} layers, and {sizes['layers']} are to be merged"
        raise UnsupportedError(f"{view.path} {cause}. Check include and exclude.", view.path, "exclude", "include")
    embedding, head = (Part(role) in parts and view.tensor(parts[Part(role)][0]) for role in ("embedding", "head"))
    biased = {part.role for part in parts if part.kind == "bias" and not part.layer}
    return sizes | {
        "tied": head == embedding or not (head or recorded.get("untied")),
        "attention_bias": "attention_out" in biased,
        "mlp_bias": "mlp_out" in biased,
        "bias on QKV alone": "q" in biased and "attention_out" not in biased,
        "norm": recorded.get("norm", "layernorm" if "attention_norm" in biased else "rmsnorm"),
        "positions": recorded.get("positions", "learned" if Part("positions") in parts else None),
    }


def _sizes(view: View, family: Family, parts: Parts) -> dict[str, Any]:
    """Read the length of each named axis from the first weight that has it and is not fused."""
    path, heads, sizes = view.path, view.index.model.heads, dict[str, Any]()
    if heads is None:
        advice = "Open it with the hint 'heads', and 'kv_heads' if they are grouped."
        raise HintError(f"{path} does not record its number of attention heads. {advice}", path, "heads", "kv_heads")
    for role, described in family.roles.items():
        name, place = parts.get(Part(role)) or parts.get(Part(role, 0)) or ("", None)
        shape: Shape = view.tensor(name).shape if place and not place.module.is_fused else ()
        if len(shape) == len(axes := described.axes.split()):
            sizes = dict(zip(axes, shape, strict=True)) | sizes
        elif role in ("embedding", "attention_out", "mlp_out"):
            raise lacking(path, [str(Part(role, None if role == "embedding" else 0))], "every family")
    width, kv_heads = sizes["q_width"], view.index.model.kv_heads or heads
    if width % heads or heads % kv_heads:
        cause = f"has attention of width {width}, which does not fit {heads} heads with {kv_heads} for keys"
        raise HintError(f"{path} {cause}. Check the hints 'heads' and 'kv_heads'.", path, "heads", "kv_heads")
    return sizes | {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": width // heads,
        "kv_width": width // heads * kv_heads,
        "layers": 1 + max(part.layer or 0 for part in parts),
        "queries per key": heads // kv_heads,
        "attention width / hidden": width / sizes["hidden"],
        "MLP width / hidden": sizes["ffn"] / sizes["hidden"],
    }


def _family(
    index: CheckpointIndex, naming: str, among: Sequence[Family], settings: Settings, given: Settings
) -> Family:
    """Return the first family that computes what the settings say, or refuse with each one's objection."""
    path, positions, named = index.path, settings["positions"], given.get("model_type")
    if positions is None and named is None:
        advice = "Name the family, as in config={'model_type': 'llama'}."
        raise HintError(f"{path} does not record whether its positions are rotary or ALiBi. {advice}", path, "config")
    objections, special = [], unexpressed(index, naming)
    for family in dict.fromkeys(among):
        if naming in family.namings and positions in (None, family.positions) and named in (None, family.model_type):
            odd = [f"has no {key}={value!r:.80}" for key, value in special.items() if key not in family.expresses]
            needs = {key: value for key, value in family.requires.items() if settings.get(key, value) != value}
            odd += [f"needs {key} = {value}, and it has {settings[key]}" for key, value in needs.items()]
            if not odd:
                return family
            objections.append(f"{family.name} {odd[0]}")
    other = f"no known family{f' of model_type {named!r}' * bool(named)} has {positions or 'its'} positions"
    cause = f"cannot be written as a Hugging Face model: {'; '.join(objections) or other}"
    raise UnsupportedError(f"{path} {cause}. Use format='safetensors'.", path, "format")


def _config(
    index: CheckpointIndex, family: Family, settings: Settings, defaults: Settings, given: Settings
) -> tuple[dict[str, Any], list[str]]:
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.architecture]}
    assumed, rope = [], given.get("rope_parameters") or {}
    for key, setting in family.config.items():
        if setting in PROVED and given.get(key, settings[setting]) != settings[setting]:
            advice = f"Leave that key out{', or use trim_vocab' * (setting == 'vocab')}."
            cause = f"The config gives {key}={given[key]!r:.80}, but {index.path} has {settings[setting]}"
            raise CkptlabError(f"{cause}. {advice}", index.path, "config")
        config[key] = settings.get(setting, defaults.get(setting))
        is_given = key in given or (bool(rope) and (key in rope or key == "rope_scaling"))
        assumed += [f"{key}={config[key]!r}"] * (setting not in settings and not is_given)
    note = (
        f"The files do not record some of {family.name}'s settings, so config.json has {', '.join(assumed)}. "
        "The option config={...} overrides them."
    )
    return overridden(config, given), [note] * bool(assumed)


def _unrecorded(view: View, naming: str, family: Family, settings: Settings, parts: Parts) -> Iterator[str]:
    for setting, value in family.requires.items():
        if setting not in settings:
            yield f"The files do not record the {setting}, which is always {value} in {family.name}."
    if family.positions == "rotary" and "interleaved" not in settings:
        yield (
            f"The files do not record the rotary order, so it is taken to be {TRAINERS[naming]}'s usual one. "
            f"config={{'{ROTARY_ORDER}': {naming != META}}} overrides it."
        )
    if settings["tied"] and Part("head") not in parts and "untied" not in settings and family.positions == "rotary":
        yield "The files have no output layer, so it is taken to be tied to the embedding."
    if derived := [name for name in view.states if DERIVED.fullmatch(name)]:
        yield f"{some(derived)} is left out, as transformers computes it from config.json."
    is_said = view.index.model.qkv_layout or any(one.hint == "qkv_layout" for one in view.assumptions)
    if not is_said and any(place.module.per_head for _, place in parts.values()):
        yield (
            "The fused QKV is read as one head after another; the files cannot tell. If it is all of Q, then K, then "
            "V, give the hint qkv_layout='blocks'."
        )
