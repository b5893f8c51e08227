"""Bringing models that different programs saved to one set of names: those that transformers writes to disk."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import CkptlabError
from ckptlab.models import torchtitan
from ckptlab.models.config import overridden, saved_config
from ckptlab.models.conventions import unfused_norm_name
from ckptlab.models.family import family_of
from ckptlab.models.recognition import recognise, trainer_fit, weight_of
from ckptlab.models.rotary import flattened
from ckptlab.models.settings import keys_of
from ckptlab.models.splits import is_vocabulary
from ckptlab.transforms.convert import to_huggingface, without_wrapper
from ckptlab.transforms.disk_names import to_disk_names
from ckptlab.transforms.torchtitan import steering_biases, tidied
from ckptlab.view.expressions import narrow
from ckptlab.view.view import View

Config = Mapping[str, Any]
# from_pretrained takes a name with these parts or without, and with a norm's older words.
OPTIONAL_PARTS = re.compile(r"^(model|transformer|\w*bert\w*)\.|(?<=\.)vision_model\.")
OLD_WORDS = {"gamma": "weight", "beta": "bias"}


class CommonNames(NamedTuple):
    views: list[View]
    obstacle: CkptlabError | None = None  # what stopped a conversion, if the names still differ


def in_common_names(views: Sequence[View], states: Collection[str] = ()) -> CommonNames:
    """Return views of one model under the same names. If they share a naming already, they stay as they are.

    A view that is converted keeps its weights and `states`, and loses the vocabulary's padding that another lacks.
    """
    plain = _respelt_alike(views)
    if not _both_have_strays(plain):
        return CommonNames(plain)
    config = next((config for config in map(config_of_view, views) if "model_type" in config), {})
    converted, obstacle = list(views), None
    for at, view in enumerate(views):
        try:
            converted[at] = _converted(view, config, {WEIGHT, MASTER, *states})
        except CkptlabError as error:
            obstacle = obstacle or error
    if _matched_elements(converted := _respelt_alike(converted)) <= _matched_elements(plain):
        return CommonNames(plain, obstacle)
    return CommonNames([_trimmed(view, converted) for view in converted], obstacle)


def _respelt_alike(views: Sequence[View]) -> list[View]:
    return [views[0], *(respelt(view, views[0].states) for view in views[1:])]


def _converted(view: View, lent: Config, states: Collection[str]) -> View:
    """Return the view with the names that transformers saves. `lent` is another view's config, for what it lacks."""
    kept = {name: tuple(state for state in held if state in states) for name, held in view.states.items()}
    narrowed, own = replace(view, states={name: held for name, held in kept.items() if held}), config_of_view(view)
    config = own if "model_type" in own else lent
    biases = {name: narrowed.states[name] for name in steering_biases(narrowed, config)}  # they match nothing
    narrowed = narrowed.without(biases)
    if (saved := as_saved(narrowed, config)).states.keys() == narrowed.states.keys():
        return view
    return replace(
        saved,
        states={**saved.states, **biases},
        expression=lambda name, state: (view if name in biases else saved).expression(name, state),
        config=overridden(config, saved.config),
    )


def config_of_view(view: View) -> dict[str, Any]:
    return overridden(saved_config(view.index), view.config)


def as_saved(view: View, config: Config, given: Config | None = None) -> View:
    """Return the view under the names that transformers saves for a model of this `config`.

    If it had a trainer's names, its `config` is now whole: from `given`, then its own records, and then `config`.
    """
    family, flat, given, facts = family_of(config), flattened(config), given or {}, view.index.model
    lent = {"model_type": family.model_type if family else config["model_type"]} if "model_type" in config else {}
    has_arguments = any(saved_config(view.index, key) for key in ("args", "params"))
    # Recognition gives these a value even where the files say nothing.
    said = {"heads": facts.heads, "kv_heads": facts.kv_heads, "rope_scaling": has_arguments}
    unsaid = [setting for setting, is_said in said.items() if not is_said]
    if family:
        lent |= {key: flat[key] for one in (*unsaid, "top_experts") for key in keys_of(family, one) if key in flat}
    tidy = tidied(without_wrapper(view), {**config, **given})
    if family and (fit := trainer_fit(tidy)) and fit[1] in torchtitan.NAMINGS:  # it records only its sizes
        view, lent = tidy, {**lent, "architectures": [family.architecture]}
    if (model := recognise(tidy, {**lent, **given})) is None:
        return replace(to_disk_names(replace(view, config=config)), config=view.config)
    recorded = {key for setting in model.settings.keys() - unsaid for key in keys_of(model.family, setting)}
    lent |= {key: flat[key] for key in model.family.config if key in flat}
    return to_huggingface(view, {**{key: value for key, value in lent.items() if key not in recorded}, **given})


def respelt(view: View, names: Collection[str]) -> View:
    """Return the view in which a name that is another spelling of one of `names` is spelt as that is."""
    wanted = _by_plain_name(name for name in names if name not in view.states)
    strays = _by_plain_name(name for name in view.states if name not in names)
    new = {name: wanted[plain] for plain, name in strays.items() if plain in wanted}
    return view.renamed(new) if new else view


def _by_plain_name(names: Iterable[str]) -> dict[str, str]:
    """Key names by what is left without their optional parts. Two that are then alike are both left out."""
    found: dict[str, list[str]] = {}
    for name in names:
        module, _, last = OPTIONAL_PARTS.sub("", unfused_norm_name(name)).rpartition(".")
        found.setdefault(f"{module}.{OLD_WORDS.get(last, last)}", []).append(name)
    return {plain: name for plain, (name, *others) in found.items() if not others}


def _both_have_strays(views: Sequence[View]) -> bool:
    """Say whether some view has a name that the first lacks, and the first one that it lacks."""
    first, *others = (view.states.keys() for view in views)
    return any(first - other and other - first for other in others)


def _matched_elements(views: Sequence[View]) -> int:
    """Count the first view's elements that lie under a name which every view has."""
    shared = set.intersection(*({*view.states} for view in views))
    return sum(tensor.numel for tensor in {weight_of(views[0], name) for name in shared})


def _trimmed(view: View, others: Sequence[View]) -> View:
    """Cut the vocabulary to the shortest of the others', if the view records that the rest is padding."""
    tokens, names = view.index.model.vocab_size, [name for name in view.states if is_vocabulary(name)]
    shapes = (weight_of(other, name).shape for other in others for name in names if name in other.states)
    if not tokens or (rows := min((shape[0] for shape in shapes if shape), default=0)) < tokens:
        return view
    if not (tables := {table for name in names if (table := weight_of(view, name)).shape[:1] > (rows,)}):
        return view
    longer = {name for name in view.states if weight_of(view, name) in tables}  # with what is tied to them
    cut = view.changed(lambda name, one: narrow(one, 0, 0, rows) if name in longer and one.numel > 1 else one)
    return replace(cut, config={**view.config, "vocab_size": rows})
