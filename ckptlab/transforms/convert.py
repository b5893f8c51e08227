"""Converting a model between Hugging Face's names and config and a trainer's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.config import overridden, saved_config, size_keys, typed
from ckptlab.models.config_checks import require_fit, require_scales
from ckptlab.models.family import HUGGING_FACE, MEGATRON_CORE, best_fit, trainers
from ckptlab.models.megatron_args import megatron_args
from ckptlab.models.recognition import ARGS, ROTARY_ORDER, recognise, recognise_huggingface, weight_of
from ckptlab.models.ties import tied_names
from ckptlab.transforms import Options
from ckptlab.transforms.disk_names import to_disk_names
from ckptlab.transforms.equality import are_copies
from ckptlab.transforms.rearrange import rearranged
from ckptlab.transforms.torchtitan import tidied, with_unfused_states
from ckptlab.view.view import View

WRAPPER = re.compile(r"((model|module)\.)+")
UNTIE = "Give config={'tie_word_embeddings': False} to use both."


def convert(view: View, options: Options) -> View:
    """Return the view with Hugging Face's names and a whole config, if `format` is "hf"."""
    given = options["config"]
    if options["format"] != "hf" or options["lora"] == "extract":
        if given is not None:
            cause = "config is for a model's folder. Use format='hf', without lora='extract'"
            raise CkptlabError(f"Cannot merge {view.path}: {cause}.", view.path, "config")
        return view
    if options.get("like"):  # which converts to the base's names
        return view
    view = to_huggingface(view, given)
    return view.assuming(f"The model {cause}, so a loader may ignore it. {UNTIE}" for cause in _broken_ties(view))


def to_huggingface(view: View, given_config: Mapping[str, Any] | None = None) -> View:
    """Return the view under the names that transformers saves, with every state and a whole `config`.

    `given_config` has the user's keys for config.json. A tied head is left out.
    """
    index, given = view.index, given_config or {}
    if has_adapters(view.states):
        advice = "Give lora='fold' for a model, or lora='extract'."
        raise CkptlabError(f"{view.path} has LoRA adapters. {advice}", view.path, "lora")
    source = without_wrapper(view)
    if (model := recognise(view := tidied(source, given), given)) is None:
        return _passed_through(view, given)
    if index.format == "deepspeed-universal" and (index.topology.tp or 1) > 1 and index.model.qkv_layout == "blocks":
        cause = "may hold each rank's Q, K and V in turn, as ds_to_universal joins them"
        raise UnsupportedError(f"{view.path} {cause}. Export the checkpoint that it was made from.", view.path)
    return rearranged(with_unfused_states(view, source, model.settings), model, HUGGING_FACE)


def without_wrapper(view: View) -> View:
    """Drop a prefix that every name has, such as NeMo 1's `model.`, if that uncovers a trainer's names."""
    prefixes = {found[0] if (found := WRAPPER.match(name)) else "" for name in view.states if view.state_of(name)}
    if len(prefixes) != 1 or not (prefix := prefixes.pop()):
        return view
    bare = {name: name.removeprefix(prefix) for name in view.states}
    if best_fit(view.states, (HUGGING_FACE, *trainers())) or not best_fit(bare.values(), trainers()):
        return view
    return view.renamed(bare)


def from_huggingface(
    view: View, naming: str, layer_spec: str = "te", given_config: Mapping[str, Any] | None = None
) -> View:
    """Return the view under a trainer's names, such as "megatron", with every state. It may have any known names.

    A tied head is there, with the embedding's expression, and the vocabulary is not padded. `config` is still the
    config.json, from which `megatron_args` makes the arguments. `layer_spec` is Megatron's: "te" or "local".
    """
    view = _without_second_head(to_huggingface(view, given_config))
    model = recognise_huggingface(view, naming)
    if naming == MEGATRON_CORE:
        megatron_args(model.config)  # refuses what Megatron would compute in another way
    return rearranged(view, model, naming, te=layer_spec == "te")


def _without_second_head(view: View) -> View:
    """Drop a tied head that is a copy of the embedding. Refuse one that differs, which an import would lose."""
    for cause in _broken_ties(view):
        raise CkptlabError(f"{view.path} {cause}. {UNTIE}", view.path, "config")
    return view.without(tied_names(view.config, view.states))


def _broken_ties(view: View) -> Iterator[str]:
    """Describe each tensor that the config ties to another, and that was saved with values of its own."""
    for alias, name in tied_names(view.config, view.states).items():
        shared = [one for one in (MASTER, WEIGHT) if one in view.states.get(alias, ()) and one in view.states[name]]
        if shared and not are_copies(view.tensor(alias, shared[0]), view.tensor(name, shared[0]), view):
            yield f"has its own {alias!r}, though its config ties that to {name!r}"


def _passed_through(view: View, given: Mapping[str, Any]) -> View:
    """Return a model that has Hugging Face's names already, with its config and without the aliases of its ties."""
    if "model_type" in view.config:  # an earlier transform has converted it, and these keys were for that
        given = {key: value for key, value in given.items() if key not in (ARGS, ROTARY_ORDER)}
    config = overridden(saved_config(view.index), typed("config", given, dict.fromkeys(size_keys(), 1)))
    if "model_type" not in (config := overridden(config, view.config)):
        raise UnsupportedError(
            f"{view.path} has no config.json, and its names are not Megatron's or Meta's. If they are a Hugging Face "
            "model's, give its config, as in config='path/to/config.json'.",
            *(view.path, "config"),
        )
    require_scales(view)
    ties = tied_names(config, view.states).items()
    aliases = {
        alias for alias, name in ties if alias in view.states and weight_of(view, alias) == weight_of(view, name)
    }
    passed = to_disk_names(replace(view.without(aliases), config=config))
    require_fit(passed, given)
    return passed
