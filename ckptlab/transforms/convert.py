"""Converting a model to Hugging Face's names and config: fused tensors are parted, and rows are put in its order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.options import Option
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.config import CONFIG, overridden, saved_config, size_keys, typed
from ckptlab.models.config_checks import require_fit
from ckptlab.models.family import Place
from ckptlab.models.recognition import Part, Recognised, lacking, no_place, recognise
from ckptlab.models.ties import tied_names
from ckptlab.transforms import Options, Transform
from ckptlab.view.expressions import Expression, concat, narrow, permute, reshape
from ckptlab.view.view import View


def convert(view: View, options: Options) -> View:
    """Return the view with Hugging Face's names and a whole config, if `format` is "hf"."""
    index, given = view.index, options["config"]
    if options["format"] != "hf" or options["lora"] == "extract":
        if given is not None:
            cause = "config is for a model's folder. Use format='hf', without lora='extract'"
            raise CkptlabError(f"Cannot merge {view.path}: {cause}.", view.path, "config")
        return view
    if has_adapters(view.states):
        advice = "Give lora='fold' for a model, or lora='extract'."
        raise CkptlabError(f"{view.path} has LoRA adapters. {advice}", view.path, "lora")
    if (model := recognise(view, given or {})) is None:
        return _passed_through(view, given or {})
    if index.format == "deepspeed-universal" and (index.topology.tp or 1) > 1 and index.model.qkv_layout == "blocks":
        cause = "may hold each rank's Q, K and V in turn, as ds_to_universal joins them"
        raise UnsupportedError(f"{view.path} {cause}. Export the checkpoint that it was made from.", view.path)
    places = _places(view, model)
    converted = view.with_weights(places, lambda name: _joined(view, model, places[name]))
    return replace(converted, config=model.config).assuming(model.assumptions)


def _passed_through(view: View, given: Mapping[str, Any]) -> View:
    """Return a model that has Hugging Face's names already, with its config and without the aliases of its ties."""
    config = overridden(saved_config(view.index), typed("config", given, dict.fromkeys(size_keys(), 1)))
    if "model_type" not in (config := overridden(config, view.config)):
        raise UnsupportedError(
            f"{view.path} has no config.json, and its names are not Megatron's or Meta's. If they are a Hugging Face "
            "model's, give its config, as in config='path/to/config.json'.",
            *(view.path, "config"),
        )
    ties = tied_names(config, view.states).items()
    aliases = {alias for alias, name in ties if alias in view.states and view.tensor(alias) == view.tensor(name)}
    passed = replace(
        view, states={name: held for name, held in view.states.items() if name not in aliases}, config=config
    )
    require_fit(passed, given)
    return passed


def _places(view: View, model: Recognised) -> dict[str, Place]:
    """Return the tensors to be made, once sure that the source has each in the right shape, and no other."""
    family, settings, left = model.family, model.settings, dict(model.parts)
    places = [
        one
        for one in family.places(model.config, settings["layers"])
        if "head" not in one.module.roles or not settings["tied"]
    ]
    for part in (Part(role, place.layer, place.kind) for place in places for role in place.module.roles):
        if part not in left:
            raise lacking(view.path, [str(part)], family.name)
        name, source = left.pop(part)
        if (found := view.tensor(name).shape) != (expected := family.shape(source, settings)):
            raise UnsupportedError(
                f"{view.path} has {name!r} of shape {found}, where a {family.name} model with its other sizes has "
                f"{expected}. Check the hints 'heads' and 'kv_heads', or use format='safetensors'.",
                *(view.path, "heads", "kv_heads"),
            )
    if stray := [name for part, (name, _) in left.items() if part != Part("head")]:
        raise no_place(view.path, list(dict.fromkeys(stray)), family.name)
    return {place.name: place for place in places}


def _joined(view: View, model: Recognised, place: Place) -> Expression:
    """Make one of Hugging Face's tensors from the roles that it holds."""
    groups = model.settings["kv_heads"] if place.module.per_head else 1
    roles = [_role(view, model, Part(role, place.layer, place.kind)) for role in place.module.roles]
    rows = [role.shape[0] // groups for role in roles]
    joined = concat(
        [narrow(role, 0, n * group, n) for group in range(groups) for role, n in zip(roles, rows, strict=True)]
    )
    return permute(joined, (1, 0)) if place.module.transposed and place.kind == "weight" else joined


def _role(view: View, model: Recognised, part: Part) -> Expression:
    """Take one role out of the source's tensor, as [out, in] and in the rotary order of transformers."""
    (name, (module, _, kind)), family, settings = model.parts[part], model.family, model.settings
    tensor = permute(view.tensor(name), (1, 0)) if module.transposed and kind == "weight" else view.tensor(name)
    if len(module.roles) > 1:
        layout = view.index.model.qkv_layout if "q" in module.roles else None
        groups = settings["kv_heads"] if (layout == "per_head" if layout else module.per_head) else 1
        rows = [settings[family.roles[role].axes.split()[0]] // groups for role in module.roles]
        at = module.roles.index(part.role)
        tensor = concat([narrow(tensor, 0, group * sum(rows) + sum(rows[:at]), rows[at]) for group in range(groups)])
    if family.roles[part.role].rotary and settings["interleaved"] and family.positions == "rotary":
        return _rotary_permuted(tensor, settings["head_dim"])
    return tensor


def _rotary_permuted(tensor: Expression, head_dim: int) -> Expression:
    """Reorder each head's rows. Rotary embeddings pair neighbours in the source, and two halves in transformers."""
    pairs = reshape(tensor, (tensor.shape[0] // head_dim, head_dim // 2, 2, *tensor.shape[1:]))
    return reshape(permute(pairs, (0, 2, 1, *range(3, len(pairs.shape)))), tensor.shape)


OPTIONS = (
    Option(
        "config",
        CONFIG,
        "Keys for `config.json`, as a dict or a JSON file.",
        example='{"model_type": "llama"}',
        rare=True,
    ),
)
TRANSFORM = Transform(convert, 40, OPTIONS)
