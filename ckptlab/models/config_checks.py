"""Holding a model that has Hugging Face's names to its config. from_pretrained itself would only warn."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.errors import CkptlabError, DamagedError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.config import saved_config, size_keys
from ckptlab.models.family import DERIVED, HUGGING_FACE, NUMBER, Family, Place, Settings, architecture_of, family_of
from ckptlab.models.precision import is_quantised
from ckptlab.models.quantised import quantised_weights
from ckptlab.models.recognition import lacking, no_place, weight_of
from ckptlab.models.settings import settings_of
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.models.ties import ties_embeddings
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.view.view import View

OPTIONAL_PREFIX = re.compile(r"^(model|transformer)\.")  # from_pretrained takes names with this or without
FUSED_EXPERTS = ".experts.gate_up_proj"  # as transformers 5 holds them in memory; it loads these too
MANY_LAYERS = 1000  # listing the names of many more takes long


def require_fit(view: View, given: Mapping[str, Any]) -> None:
    """Refuse a model whose tensors contradict `view.config`. `given` has the keys of it that came from the user."""
    if names := ungathered_names(view):
        cause = f"{view.path} has only an empty or flattened part of {some(names)}, which no loader takes"
        raise CkptlabError(f"{cause}. Export the sharded checkpoint of this step.", view.path)
    if (described := _described(view)) is None:
        _require_some_known_name(view)
        _require_given_sizes(view, given)
        return
    family, sizes = described
    if excess := _excess(view, sizes):
        raise CkptlabError(f"{view.path} does not fit the config: {excess}. Give the true one.", view.path, "config")
    places, stray, missing = _places(view, family, sizes)
    if stray:
        raise no_place(view.path, stray, family.architecture)
    if missing:
        raise lacking(view.path, missing, family.architecture)
    for name, shape, found in _misshapen(view, family, places, sizes):
        raise CkptlabError(
            f"The config makes {name!r} of shape {shape}, but {view.path} has {found}. Give config the true "
            "sizes, or use trim_vocab for padding.",
            *(view.path, "config", "trim_vocab"),
        )


def require_scales(view: View) -> None:
    """Refuse a model that has the codes of a quantised weight without all that decodes them."""
    for name, weight in quantised_weights(view.index).items():
        if name not in view.states or not view.state_of(name) or not is_quantised(view.tensor(name)):
            continue
        if weight.damage:
            cause = f"{view.path} has a weight that no loader could decode: {weight.damage}"
            raise DamagedError(f"{cause}. Copy the model again from its origin.", view.path)
        if left_out := [part for part in weight.parts.values() if part not in view.states]:
            cause = f"{name!r} of {view.path} is quantised, and means nothing without {left_out[0]!r}"
            raise CkptlabError(f"{cause}. Select both, or add dequantize=True.", view.path, "include", "exclude")


def ungathered_names(view: View) -> list[str]:
    """Return the weights that have shape [0], and the matrices that are flat, as a sharded model's are on one rank."""
    convention, found = functools.cache(lambda: convention_of(view.states, view.index.model)), []
    for name in view.states:
        if not name.endswith(("weight", "_flat_param")) or view.state_of(name) is None:
            continue
        if len((tensor := view.tensor(name)).shape) == 1 and tensor.dtype in TRAINING_FLOATS:
            rule = None if "norm" in name else convention().rule(name)  # a norm may be cut, and is flat by nature
            if not tensor.numel or name.endswith("_flat_param") or (rule and rule.style != "replicated"):
                found.append(name)
    return found


def contradiction(index: CheckpointIndex) -> str | None:
    """Say how a checkpoint's weights contradict the config.json beside them. A head of the user's own does not."""
    if not (config := saved_config(index)) or not _is_plain(config):
        return None
    view = replace(View.of(index).in_state(None), config=config)
    if has_adapters(view.states):
        return None
    if (described := _described(view)) is None:
        return _contradicted_size(view)
    family, sizes = described
    if excess := _excess(view, sizes):
        return excess
    places, stray, missing = _places(view, family, sizes)
    for name, shape, found in _misshapen(view, family, places, sizes):
        return f"{name!r} has shape {found}, not {shape}"
    if not places:  # the names are another program's
        return None
    if missing:
        return f"it lacks {some(missing)}"
    known = {NUMBER.sub("#", name) for name in places}
    beyond = [name for name in stray if NUMBER.sub("#", name) in known]
    is_explained = view.config.get("num_nextn_predict_layers")  # such layers follow the model's own
    return (
        f"it has more than {plural(sizes['layers'], 'layer')} ({some(beyond, 1)})"
        if beyond and not is_explained
        else None
    )


def _contradicted_size(view: View) -> str | None:
    """Hold a model that no family describes to its width and vocabulary. The vocabulary may be padded."""
    hidden, vocabulary = (first_whole([view.config], [key], 1) for key in ("hidden_size", "vocab_size"))
    shapes = {name: view.tensor(name).shape for name in view.states}
    tables = {name: shape for name, shape in shapes.items() if len(shape) == 2 and is_vocabulary(name)}
    if tables and hidden and not any(hidden in shape for shape in shapes.values()):
        return f"no tensor has the hidden_size of {hidden}"
    if tables and vocabulary and max(map(max, tables.values())) < vocabulary:
        name = next(iter(tables))
        return f"{name!r} has shape {tables[name]}, too small for the vocab_size of {vocabulary}"
    return None


def _is_plain(config: Mapping[str, Any]) -> bool:
    return not any(config.get(key) for key in ("auto_map", "quantization_config", "add_cross_attention"))


def _described(view: View) -> tuple[Family, Settings] | None:
    """Return the family that gives every tensor of a model with the view's config, and the config's settings."""
    config, family = view.config, family_of(view.config)
    if family is None or not _is_plain(config) or architecture_of(config) not in ("", family.architecture):
        return None
    if any(config.get(key) not in (None, value) for key, value in family.constants.items()):
        return None
    is_fused = "router" in family.roles and any(name.endswith(FUSED_EXPERTS) for name in view.states)
    if is_fused and not any(module.stacks_experts for module in family.namings[HUGGING_FACE]):
        return None
    try:
        settings = settings_of(family, config)
    except CkptlabError:
        return None
    is_whole = settings.get("layers") and ("router" not in family.roles or settings["experts"])
    return (family, settings) if is_whole else None


def _excess(view: View, sizes: Settings) -> str | None:
    """Say what the config has so much more of that listing its names would take long."""
    layers, most = sizes["layers"] + sizes["prediction_layers"], max(len(view.states), MANY_LAYERS)
    if layers > most:
        return f"it has far fewer than {layers:,} layers"
    return f"it has far fewer than {sizes['experts']:,} experts" if layers * sizes["experts"] > 100 * most else None


def _places(view: View, family: Family, sizes: Settings) -> tuple[dict[str, Place], list[str], list[str]]:
    """Return the place of each name, the names that loading would drop, and those that it would fill at random."""
    expected = {OPTIONAL_PREFIX.sub("", place.name): place for place in family.places(sizes)}
    held = {OPTIONAL_PREFIX.sub("", name): name for name in view.states if not DERIVED.fullmatch(name)}
    needs_head = architecture_of(view.config) and not ties_embeddings(view.config)
    # Prediction layers are optional, as no logit depends on them.
    absent = (place for key, place in expected.items() if key not in held and (place.layer or 0) < sizes["layers"])
    return (
        {name: expected[key] for key, name in held.items() if key in expected},
        [name for key, name in held.items() if key not in expected],
        [place.name for place in absent if needs_head or "head" not in place.module.roles],
    )


def _misshapen(
    view: View, family: Family, places: Mapping[str, Place], sizes: Settings
) -> Iterator[tuple[str, Shape, Shape]]:
    """Yield each name whose shape is not the config's, with the config's shape and its own."""
    if not sizes.keys() >= {"hidden", "heads", "vocab"}:
        return
    sized = {name for name, role in family.roles.items() if all(sizes.get(axis) for axis in role.axes.split())}
    for name, place in places.items():
        is_sized = sized.issuperset(place.module.roles)
        if is_sized and (found := weight_of(view, name).shape) != (shape := family.shape(place, sizes)):
            yield name, shape, found


def _require_some_known_name(view: View) -> None:
    """Refuse another program's names under the config of a known family, even one that gives no sizes."""
    config, family = view.config, family_of(view.config)
    if family and _is_plain(config) and architecture_of(config) in ("", family.architecture):
        known = {OPTIONAL_PREFIX.sub("", name) for name in family.patterns[HUGGING_FACE]}
        if known.isdisjoint(NUMBER.sub("#", OPTIONAL_PREFIX.sub("", name)) for name in view.states):
            raise no_place(view.path, [*view.states], family.architecture)


def _require_given_sizes(view: View, given: Mapping[str, Any]) -> None:
    """Refuse the given sizes that cannot be right, for a model that no family describes."""
    keys = {key: setting for key, setting in size_keys().items() if key in given}
    shapes = {name: weight_of(view, name).shape for name in view.states} if keys else {}
    lengths = {length for shape in shapes.values() for length in shape}
    vocabularies = {shape[0] for name, shape in shapes.items() if shape and is_vocabulary(name)}
    layers = {number for name in shapes for number in NUMBER.findall(name)[:1]}
    for key, setting in keys.items():
        value, before = (first_whole([c, c.get("text_config")], [key]) for c in (view.config, saved_config(view.index)))
        if setting == "vocab":
            fits = value in (vocabularies or lengths)
        elif setting == "layers" and before:
            fits = value == len(layers)
        else:
            fits = before is None and (value in lengths or setting != "hidden")
        if value != before and not fits:
            cause = f"The config gives {key}={given[key]!r:.80}, but the tensors of {view.path} have another size"
            raise CkptlabError(f"{cause}. Leave that key out.", view.path, "config")
