"""Recognising a model: its family, the place of each tensor, and the config.json that describes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.errors import CkptlabError, HintError, UnsupportedError
from ckptlab.models import torchtitan
from ckptlab.models.config import overridden, saved_config, size_keys, token_ids, typed
from ckptlab.models.family import (
    DERIVED,
    HUGGING_FACE,
    META,
    Family,
    Part,
    Place,
    Settings,
    best_fit,
    families,
    trainers,
)
from ckptlab.models.megatron_args import names_of, said
from ckptlab.models.recorded import Recorded, recorded
from ckptlab.models.settings import (
    COMPUTED,
    PLAIN,
    SIZES,
    SPELLINGS,
    completed,
    config_of,
    convertible_family,
    keys_of,
    settings_of,
)
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

# The tensors prove these, so `config` may not change them.
PROVED = SIZES | {"tied", "qkv_bias", "attention_bias", "mlp_bias", "qk_norm", "dense_layers"}
# Keys of `config` that are about the source, and are not written.
ROTARY_ORDER, ARGS = "rotary_interleaved", "args"
MAX_EXPERTS = 2**16  # in one stack
SHOWN_BY = {"qk_norm": "q_norm", "sinks": "sinks", "shared_gate": "shared_scale", "router_bias": "router_bias"}

Parts = dict[Part, Place]  # the tensor that holds each, alone or joined with others


class Recognised(NamedTuple):
    family: Family
    parts: Parts
    settings: Settings
    config: dict[str, Any]
    assumptions: list[str]


def recognise(view: View, given: Settings) -> Recognised | None:
    """Describe a model that has a trainer's names, or return None. `given` has the user's keys for config.json."""
    if (fit := trainer_fit(view)) is None:
        return None
    nearest, naming = fit
    given, parts = typed("config", given, dict.fromkeys(size_keys(), 1)), _parts(view, nearest, naming, "any family")
    corrections, is_torchtitan = given.pop(ARGS, None) or {}, naming in torchtitan.NAMINGS
    if is_torchtitan:
        given = overridden(saved_config(view.index), given)
        record = torchtitan.record(view.path, nearest, naming, given)
    else:
        record = recorded(view.index, naming, corrections)
    settings = completed(record.settings | _proved_settings(view, nearest, parts, record.settings, given))
    family = _family(view.path, naming, [nearest, *families()], settings, record, given)
    # A whole config.json says something by what it leaves out.
    usual = {} if "architectures" in given else torchtitan.usual_settings(family, naming, settings["layers"])
    config, assumed = _config(view.path, family, settings, {**family.defaults, **record.guesses, **usual}, given)
    if is_torchtitan:
        convertible_family(config, naming)  # refuses a key that transformers would ignore
        assumed += torchtitan.departures(family, naming, config)
        settings["scores_per_group"] = torchtitan.SCORES_PER_GROUP
    if (interleaved := config.pop(ROTARY_ORDER, None)) is not None:
        settings["interleaved"] = bool(interleaved)
    parts = parts if family is nearest else _parts(view, family, naming, family.name)
    assumed += _unrecorded(view, naming, family, settings, record, parts)
    settings["rotary_fraction"] = settings_of(family, config)["rotary_fraction"]  # the user may have given it
    layout = {"interleaved": family.trainers[naming].interleaved, "qkv_layout": view.index.model.qkv_layout}
    return Recognised(family, parts, layout | settings, token_ids(record.saved) | config, assumed)


def trainer_fit(view: View) -> tuple[Family, str] | None:
    """Return the family and the trainer's naming that fit a view's names best.

    torchtitan 0.2's Llama has Meta's names. It is told apart by being DCP, with no biases and no params.json.
    """
    index, is_metas = view.index, view.index.format == "meta-llama" or saved_config(view.index, "params")
    is_torchtitans = index.format == "dcp" and not is_metas and not any(name.endswith(".bias") for name in view.states)
    others = torchtitan.NAMINGS if is_metas else (META,) * is_torchtitans
    return best_fit(view.states, (naming for naming in trainers() if naming not in others))


def recognise_huggingface(view: View, naming: str) -> Recognised:
    """Describe a model that has Hugging Face's names and a whole config, and is to get the names of `naming`."""
    family, config, assumed = convertible_family(view.config, naming), dict(view.config), []
    settings, parts = settings_of(family, config), _parts(view, family, HUGGING_FACE, family.name)
    if lacks := [key for key, one in family.config.items() if one.setting in SIZES - settings.keys()]:
        raise CkptlabError(f"The config of {view.path} has no {some(lacks)}. Add it.", view.path, "config")
    for key in keys_of(family, "prediction_layers"):  # transformers drops these layers, and leaves the key
        held = len({part.layer for part in parts if family.roles[part.role].when == "prediction"})
        config[key] = settings["prediction_layers"] = held
    repeats = {part: family.roles[part.role].copy_of for part in parts if family.roles[part.role].copy_of}
    repeats |= {Part("head"): "embedding"} if settings["tied"] and Part("head") in parts else {}
    for part, role in repeats.items():
        name, original = parts.pop(part).name, parts.get(Part(str(role)))
        if original and weight_of(view, name) != weight_of(view, original.name):
            assumed.append(f"{name} is left out, as the model shares {original.name} there. They were not compared.")
    return Recognised(family, parts, settings | {"interleaved": False, "qkv_layout": None}, config, assumed)


def weight_of(view: View, name: str) -> Expression:
    """Return a name's weight, or in a view without weights, a state that has the weight's shape."""
    return view.expression(name, view.state_of(name) or next(iter(view.states[name])))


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
    """Find the tensor that holds each part. Layers count from 0, though a pipeline's do not."""
    places = {name: family.place_of(naming, name) for name in view.states if not DERIVED.fullmatch(name)}
    if homeless := [name for name, place in places.items() if place is None]:
        raise no_place(view.path, homeless, where)
    layers = {one.layer or 0 for one in places.values() if one and "{layer}" in one.module.template} or {0}
    first, count = min(layers), max(layers) + 1 - min(layers)
    parts: Parts = {}
    for place in filter(None, places.values()):
        if place.layer is not None:
            place = place._replace(layer=place.layer + (count if "{extra}" in place.module.template else -first))
        stacked = weight_of(view, place.name).shape[:1] if place.module.stacks_experts else ()
        for part in place.parts(min(sum(stacked), MAX_EXPERTS)):
            other = parts.setdefault(part, place).name
            homeless += [place.name] * (other != place.name and weight_of(view, other) != weight_of(view, place.name))
    if homeless:
        raise no_place(view.path, homeless, where)
    return parts


def _proved_settings(view: View, family: Family, parts: Parts, saved: Settings, given: Settings) -> dict[str, Any]:
    extra = {part.layer for part, place in parts.items() if "{extra}" in place.module.template}
    layers = 1 + max(part.layer or 0 for part in parts) - len(extra)
    if layers != saved.get("layers", layers):
        cause = f"was trained with {saved['layers']} layers, and {layers} are to be merged"
        raise UnsupportedError(f"{view.path} {cause}. Check include and exclude.", view.path, "exclude", "include")
    embedding, head = (
        Part(role) in parts and weight_of(view, parts[Part(role)].name) for role in ("embedding", "head")
    )
    held, biased = (
        {part.role for part in parts},
        {part.role for part in parts if part.kind == "bias" and not part.layer},
    )
    dense = {part.layer for part in parts if part.role == "mlp_out"}
    experts = max((part.expert + 1 for part in parts if part.expert is not None), default=0)
    return {
        **{setting: role in held or bool(saved.get(setting)) for setting, role in SHOWN_BY.items()},
        **{size: saved.get(size, PLAIN[size]) for size in ("shared_ffn", "q_rank", "kv_rank")},
        **_sizes(view, family, parts, given),
        "layers": layers,
        "prediction_layers": len(extra),
        "experts": experts or saved.get("experts", 0),
        "dense_layers": sorted(dense & {*range(layers)}) if experts else saved.get("dense_layers", []),
        "tied": head == embedding or not (head or saved.get("tied") is False),
        "qkv_bias": "q" in biased,
        "attention_bias": "attention_out" in biased,
        "mlp_bias": "mlp_out" in biased or "expert_down" in biased,
        "norm": saved.get("norm", "layernorm" if "attention_norm" in biased else "rmsnorm"),
        "positions": saved.get("positions", "learned" if Part("positions") in parts else None),
    }


def _sizes(view: View, family: Family, parts: Parts, given: Settings) -> dict[str, Any]:
    """Read the length of each named axis from the first weight that has it and is not fused."""
    path, sizes, firsts = view.path, dict[str, Any](), dict[str, Place]()
    for part, place in parts.items():
        if part.kind == "weight" and not place.module.is_fused:
            firsts.setdefault(part.role, place)
    for role in (role for role in family.roles if role in firsts):
        module, axes = firsts[role].module, family.roles[role].axes.split()
        if len(shape := weight_of(view, firsts[role].name).shape[module.stacks_experts :]) == len(axes):
            sizes = dict(zip(axes, shape[::-1] if module.transposed else shape, strict=True)) | sizes
    for role, axis in {"embedding": "vocab", "attention_out": "q_width", "mlp_out": "ffn"}.items():
        if not sizes.get(axis) and not (axis == "ffn" and sizes.get("expert_ffn")):
            raise lacking(path, [str(Part(role, None if role == "embedding" else 0))], "every family")
    heads = view.index.model.heads or first_whole([given], _keys("heads"), 1) or _shown_heads(sizes)
    if not heads:
        advice = "Open it with the hint 'heads', and 'kv_heads' if they are grouped."
        raise HintError(f"{path} does not record its number of attention heads. {advice}", path, "heads", "kv_heads")
    hints, key = view.index.hints, parts.get(Part("k", 0))
    # The hint 'heads' alone implies as many for keys, which a matrix of keys alone may refute.
    is_implied = view.index.model.kv_heads == hints.heads and not hints.kv_heads and key and not key.module.is_fused
    kv_heads = (not is_implied and view.index.model.kv_heads) or first_whole([given], _keys("kv_heads"), 1)
    kv_heads = kv_heads or _key_width(view, parts, sizes["q_width"]) * heads // sizes["q_width"] or heads
    if (width := sizes["q_width"]) % heads or heads % kv_heads:
        cause = f"has attention of width {width}, which does not fit {heads} heads with {kv_heads} for keys"
        raise HintError(f"{path} {cause}. Check the hints 'heads' and 'kv_heads'.", path, "heads", "kv_heads")
    sizes |= {"heads": heads, "kv_heads": kv_heads, "head_dim": width // heads}
    if sizes.keys() >= {"kv_rank", "kv_down_width", "kv_up_width"}:  # every head has its own key
        sizes |= {"kv_heads": heads, "rope_dim": sizes["kv_down_width"] - sizes["kv_rank"]}
        sizes["nope_dim"] = sizes["kv_up_width"] // heads - sizes["head_dim"]
    return sizes


def _shown_heads(sizes: Settings) -> int:
    """Return the number of heads where a sink, a head's norm or latent attention shows it, and otherwise 0."""
    if sizes.keys() >= {"latent_q_width", "kv_up_width", "kv_down_width", "kv_rank"}:
        rotary_rows = sizes["latent_q_width"] - (sizes["kv_up_width"] - sizes["q_width"])
        return int(max(rotary_rows, 0) // max(sizes["kv_down_width"] - sizes["kv_rank"], 1))
    return int(sizes["q_width"] // sizes["head_dim"] if sizes.get("head_dim") else sizes.get("heads", 0))


def _key_width(view: View, parts: Parts, q_width: int) -> int:
    """Return the rows of the first layer's keys, or 0 if it has no such matrix."""
    place = parts.get(Part("k", 0))
    if place is None or len(shape := weight_of(view, place.name).shape) != 2:
        return 0
    rows = shape[place.module.transposed]
    return max(rows - q_width, 0) // 2 if place.module.is_fused else rows


def _keys(size: str) -> list[str]:
    """Return every family's keys for a size. The nearest family by names need not be the model's."""
    return [key for key, setting in size_keys().items() if setting == size]


def _family(
    path: str, naming: str, among: Sequence[Family], settings: Settings, record: Recorded, given: Settings
) -> Family:
    """Return the first family that computes what the settings say, or refuse with the nearest ones' objections."""
    positions, named = settings["positions"], given.get("model_type")
    if positions is None and named is None:
        advice = "Name the family, as in config={'model_type': 'llama'}."
        raise HintError(f"{path} does not record whether its positions are rotary or ALiBi. {advice}", path, "config")
    objections: dict[str, list[str]] = {}
    for family in dict.fromkeys(among):
        if naming in family.namings and positions in (None, family.positions) and named in (None, family.model_type):
            objections[family.name] = [*_objections(family, settings, record)]
            if not objections[family.name]:
                return family
    fewest = min(map(len, objections.values()), default=0)
    nearest = [f"{name} {', and '.join(odd)}" for name, odd in objections.items() if len(odd) == fewest][:3]
    other = f"no known family{f' of model_type {named!r}' * bool(named)} has {positions or 'its'} positions"
    cause = f"cannot be written as a Hugging Face model: {'; '.join(nearest) or other}"
    advice = "Use format='safetensors', or change an argument on purpose, as in config={'args': {...}}."
    raise UnsupportedError(f"{path} {cause}. {advice}", path, "format")


def _objections(family: Family, settings: Settings, record: Recorded) -> Iterator[str]:
    """Yield what a model of this family would compute in another way."""
    yield from (
        f"has no {key}={value!r:.80}" for key, value in record.unexpressed.items() if key not in family.expresses
    )
    needs = {key: value for key, value in family.requires.items() if settings.get(key, value) not in (value, None)}
    if not needs.keys() & COMPUTED.keys():  # else it lacks sizes that the config needs
        built = settings_of(family, config_of(family, PLAIN | dict(settings)))
        needs |= {key: built[key] for key in PLAIN if key in settings and built[key] != settings[key]}
    for key, value in needs.items():
        if {*names_of(key)} & {*family.expresses}:
            continue
        if (quoted := said(key, record.saved)) and key not in family.requires:
            yield f"has no {quoted}"
        else:
            yield f"needs {key} = {value}, and it has {settings[key]}" + f" ({quoted})" * bool(quoted)


def _config(
    path: str, family: Family, settings: Settings, defaults: Settings, given: Settings
) -> tuple[dict[str, Any], list[str]]:
    # A mixture without a dense layer has no tensor that shows the width of one.
    unproved = {"ffn"} if settings["experts"] and not settings["dense_layers"] else set()
    filled = {**PLAIN, "ffn": settings.get("expert_ffn"), **family.requires, **defaults, **settings}
    config, assumed, rope = config_of(family, filled), [], given.get("rope_parameters") or {}
    for key, (word, also, _) in ((key, one) for key, one in family.config.items() if key in config):
        setting, value = SPELLINGS[word].setting if word in SPELLINGS else word, given.get(key, given.get(also or key))
        if setting in PROVED - unproved and value is not None and value != config[key] and word != "sparse_step":
            advice = f"Leave that key out{', or use trim_vocab' * (setting == 'vocab')}."
            raise CkptlabError(
                f"The config gives {key}={value!r:.80}, but {path} has {config[key]}. {advice}", path, "config"
            )
        is_given = key in given or (bool(rope) and (key in rope or key == "rope_scaling"))
        if setting not in settings and not is_given and setting not in unproved:
            if setting == "top_experts":
                advice = f"Give it, as in config={{'{key}': 2}}."
                raise HintError(f"{path} does not record how many experts a token goes to. {advice}", path, "config")
            assumed.append(f"{key}={config[key]!r}")
    note = (
        f"The files do not record some of {family.name}'s settings, so config.json has {', '.join(assumed)}. "
        "The option config={...} overrides them."
    )
    return overridden(config, given), [note] * bool(assumed)


def _unrecorded(
    view: View, naming: str, family: Family, settings: Settings, record: Recorded, parts: Parts
) -> Iterator[str]:
    trainer = family.trainers[naming]
    for setting, value in family.requires.items():
        if setting not in settings and setting not in COMPUTED:
            yield f"The files do not record the {setting}, which is always {value} in {family.name}."
    if (
        any(role.rotary for role in family.roles.values())
        and family.positions == "rotary"
        and "interleaved" not in settings
    ):
        yield (
            f"The files do not record the rotary order, so it is taken to be {trainer.title}'s usual one. "
            f"config={{'{ROTARY_ORDER}': {not trainer.interleaved}}} overrides it."
        )
    if (
        settings["tied"]
        and Part("head") not in parts
        and "tied" not in record.settings
        and family.positions == "rotary"
    ):
        yield "The files have no output layer, so it is taken to be tied to the embedding."
    if derived := [name for name in view.states if DERIVED.fullmatch(name)]:
        yield f"{some(derived)} is left out, as transformers computes it from config.json."
    is_said = view.index.model.qkv_layout or settings.get("qkv_layout")
    is_said = is_said or any(one.hint == "qkv_layout" for one in view.assumptions)
    if not is_said and any(place.module.join == "per_head" for place in parts.values()):
        yield (
            "The fused QKV is read as one head after another; the files cannot tell. If it is all of Q, then K, then "
            "V, give the hint qkv_layout='blocks'."
        )
