"""Holding a model that has Hugging Face's names to its config. from_pretrained itself would only warn."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.errors import CkptlabError
from ckptlab.models.config import saved_config, size_keys
from ckptlab.models.family import DERIVED, NUMBER, Family, Place
from ckptlab.models.recognition import lacking, no_place
from ckptlab.models.splits import is_vocabulary
from ckptlab.models.ties import architecture_of, family_of, ties_embeddings
from ckptlab.view.view import View

OPTIONAL_PREFIX = re.compile(r"^(model|transformer)\.")  # from_pretrained takes names with this or without


def require_fit(view: View, given: Mapping[str, Any]) -> None:
    """Refuse a model whose tensors contradict `view.config`. `given` has the keys of it that came from the user."""
    config, family = view.config, family_of(view.config)
    is_plain = not any(config.get(key) for key in ("auto_map", "quantization_config", "add_cross_attention"))
    if family and is_plain and architecture_of(config) in ("", family.architecture):
        sizes = {setting: size for key, setting in family.config.items() if (size := first_whole([config], [key], 1))}
        if "layers" in sizes:
            return _require_shapes(view, family, _places(view, family, sizes["layers"]), sizes)
    return _require_given_sizes(view, given)


def _places(view: View, family: Family, layers: int) -> dict[str, Place]:
    """Return the place of each name. A stray tensor would be dropped in loading, and a missing one filled at random."""
    expected = {OPTIONAL_PREFIX.sub("", place.name): place for place in family.places(view.config, layers)}
    held = {OPTIONAL_PREFIX.sub("", name): name for name in view.states if not DERIVED.fullmatch(name)}
    if stray := [name for key, name in held.items() if key not in expected]:
        raise no_place(view.path, stray, family.architecture)
    needs_head = architecture_of(view.config) and not ties_embeddings(view.config)
    absent = (place for key, place in expected.items() if key not in held)
    if missing := [place.name for place in absent if needs_head or "head" not in place.module.roles]:
        raise lacking(view.path, missing, family.architecture)
    return {name: expected[key] for key, name in held.items()}


def _require_shapes(view: View, family: Family, places: Mapping[str, Place], sizes: dict[str, int]) -> None:
    if not sizes.keys() >= {"hidden", "heads", "vocab"}:
        return
    hidden, heads = sizes["hidden"], sizes["heads"]
    sizes = {"kv_heads": heads, "head_dim": hidden // heads, "ffn": 4 * hidden} | sizes
    sizes |= {"q_width": heads * sizes["head_dim"], "kv_width": sizes["kv_heads"] * sizes["head_dim"]}
    for name, place in places.items():
        is_sized = all(axis in sizes for role in place.module.roles for axis in family.roles[role].axes.split())
        if is_sized and (found := view.tensor(name).shape) != (shape := family.shape(place, sizes)):
            raise CkptlabError(
                f"The config makes {name!r} of shape {shape}, but {view.path} has {found}. Give config the true "
                "sizes, or use trim_vocab for padding.",
                *(view.path, "config", "trim_vocab"),
            )


def _require_given_sizes(view: View, given: Mapping[str, Any]) -> None:
    """Refuse the given sizes that cannot be right, for a model that no family describes."""
    keys = {key: setting for key, setting in size_keys().items() if key in given}
    shapes = {name: view.tensor(name).shape for name in view.states} if keys else {}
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
