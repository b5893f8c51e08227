"""Folding an adapter into its base, to give the model that PEFT's `merge_and_unload` does."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.units import some
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import Adapter, has_adapters
from ckptlab.models.config import overridden, saved_config
from ckptlab.models.precision import is_quantised
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms.equality import are_copies
from ckptlab.transforms.lora import configs, updates
from ckptlab.transforms.lora.base import Base
from ckptlab.transforms.lora.targets import Target, targets
from ckptlab.view.expressions import Expression, cast
from ckptlab.view.view import View

# Of init_lora_weights. PiSSA and the others change the base.
KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
OF_THE_RUN = {"quantization_config", "_name_or_path"}  # keys of a run's config that do not hold for the folded model


def folded(view: View, adapter: Adapter, named: View | None, given: Mapping[str, Any]) -> View:
    """Return the adapted model under its base's names. The base is `named`, or the one that `view` holds.

    `given` has the user's keys for config.json.
    """
    own_config = saved_config(view.index)
    if named is None:
        base = Base(view.path, adapter.base, _config(view, given), adapter.modules)
    else:
        base = _named_base(adapter, named, given)
        kept = (one for one in named.assumptions if one.hint != "lora")  # that the base is read without an adapter
        view = replace(named, sources=(*view.sources, *named.sources), assumptions=(*view.assumptions, *kept))
    _require_unquantised(view, adapter, base)
    classifier = configs.classifier_class(adapter, base)
    trained = adapter.trained_base() if named else {}
    added = _put_trained(view, adapter, base, trained)
    _put_tokens(adapter, base)
    found, assumptions = targets(adapter, base)
    alone = _put_updates(view, adapter, base, found) + ([] if adapter.keeps_ties else [*adapter.replacements])

    config: dict[str, Any] = {}
    if classifier:
        config, assumed = configs.as_classifier(adapter, base, classifier)
        assumptions += assumed
    elif added and "model_type" in own_config:  # as LLaVA saves it, beside an adapter on a language model
        config = {key: value for key, value in own_config.items() if key not in OF_THE_RUN}
    elif added:
        assumptions.append(f"The base has no {some(added)}. They are added, and its config may not describe them.")
    config |= configs.grown_vocabulary(adapter, base)
    config |= configs.untied(base, overridden(base.config, config), alone)
    view = view.with_weights(base.weights, base.weights.__getitem__).assuming(assumptions)
    return replace(view, config={**view.config, **config})


def _config(base: View, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base's config. The user's keys stand in for those that it lacks, and name a classifier's labels."""
    labels = {key: given[key] for key in given.keys() & {"id2label"}}
    return {**given, **saved_config(base.index), **base.config, **labels}


def _named_base(adapter: Adapter, named: View, given: Mapping[str, Any]) -> Base:
    if has_adapters(weights := named.tensors()):
        raise UnsupportedError(f"The base {named.path} has adapters of its own. Fold them first.", named.path, "base")
    if (start := adapter.config.get("init_lora_weights", True)) not in KEEPS_THE_BASE:
        raise UnsupportedError(
            f"{adapter.path} was initialised with {start!r:.40}, which changes the base. If {named.path} is that "
            "changed base, give adapter_config={'init_lora_weights': True}; otherwise use PEFT itself.",
            *(adapter.path, "adapter_config"),
        )
    base = Base(named.path, weights, _config(named, given), adapter.modules)
    if absent := [module for module in adapter.modules if not base.parameters(module)]:
        is_packed = any(map(is_quantised, weights.values()))  # packed codes have names of their own
        raise _quantised(named.path, absent[0]) if is_packed else _lacking(adapter, base, absent)
    return base


def _lacking(adapter: Adapter, base: Base, names: list[str]) -> CkptlabError:
    cause = f"The base {base.path} lacks {some(names)}, which {adapter.path} trained"
    return CkptlabError(f"{cause}. Name the model that it was trained on, as it was then.", base.path, "base")


def _require_unquantised(view: View, adapter: Adapter, base: Base) -> None:
    for module in adapter.modules:
        for tensor in (base[name] for name in base.parameters(module)):
            if tensor.dtype not in TRAINING_FLOATS or is_quantised(tensor):
                raise _quantised(view.path, module)


def _quantised(path: str, module: str) -> UnsupportedError:
    advice = "Add dequantize=True, or give the unquantized model as base."
    return UnsupportedError(f"{path} holds {module} quantized. {advice}", path, "dequantize", "base")


def _put_trained(view: View, adapter: Adapter, base: Base, trained: Mapping[str, Expression]) -> list[str]:
    """Put in the tensors that the run trained whole. Return the names of those that the base did not have.

    One that was trained in its place takes those that are tied to it along. One of modules_to_save is a copy, and does
    not.
    """
    whole = {**trained, **adapter.replacements}
    added = [name for name in whole if base.get(name) is None]
    resized = {name: old for name in whole if (old := base.get(name)) and old.shape != whole[name].shape}
    for name, tensor in trained.items():
        base.set(name, tensor, with_ties=True)
    for name, tensor in trained.items():
        # PEFT saves tied tensors as two copies. If they differ, the run had untied them.
        if not are_copies(cast(tensor, "float64"), cast(base[name], "float64"), view):
            base.set(name, tensor)
    for name, tensor in adapter.replacements.items():
        base.set(name, tensor, with_ties=adapter.keeps_ties)

    tables = configs.vocabulary_tables(base)
    unfit = [name for name in added if not adapter.is_alone and name not in adapter.replacements]
    for name, old in resized.items():
        has_free_rows = base.own_name(name) in tables or configs.CLASSIFIER.fullmatch(name)
        if not has_free_rows or old.shape[1:] != whole[name].shape[1:]:
            unfit.append(f"{name} of shape {whole[name].shape}")
    if unfit:
        raise _lacking(adapter, base, unfit)
    return added


def _put_tokens(adapter: Adapter, base: Base) -> None:
    """Put in the rows of trainable tokens. A tied head gets the embedding's, unless it has other tokens of its own."""
    tables = {module: base[f"{module}.weight"] for module in adapter.tokens}
    for module, rows in adapter.tokens.items():
        name, table, tokens = f"{module}.weight", tables[module], adapter.token_indices(module)
        beyond = sorted({token for token in tokens if token >= table.shape[0]})
        if rows.shape[1:] != table.shape[1:] or beyond != list(range(table.shape[0], table.shape[0] + len(beyond))):
            raise _lacking(adapter, base, [f"{name} of shape {(max(tokens) + 1, *rows.shape[1:])}"])
        others = [one for one in adapter.tokens if tables[one] == table and adapter.token_indices(one) != tokens]
        if base[name] == table:  # otherwise it has followed the embedding
            base.set(name, updates.with_rows(table, rows, tokens), with_ties=not others)


def _put_updates(view: View, adapter: Adapter, base: Base, found: Collection[Target]) -> list[str]:
    """Add the low-rank updates. Return the names that they change without those that are tied to them."""
    shared = [one.name for one in found if one.factors.of_embedding and adapter.keeps_ties]
    followers = {own for name in shared for own in base.tied_to(name) if own != base.own_name(name)}
    for name, factors, scale, is_flipped in found:
        if base.own_name(name) in followers:
            continue
        weight = updates.with_low_rank(base[name], factors, scale, bool(is_flipped))
        if factors.magnitudes is not None:
            weight = updates.with_magnitudes(weight, factors.magnitudes, bool(is_flipped), view.files)
        base.set(name, weight, with_ties=name in shared)
        if factors.bias is not None:
            if (bias := base.get(name := f"{name.rpartition('.')[0]}.bias")) is None:
                cause = f"{adapter.path} trained a bias (lora_bias), and the model has no {name} to add it to"
                raise UnsupportedError(f"{cause}. Serve the adapter unmerged.", adapter.path)
            base.set(name, updates.with_bias(bias, factors.bias, scale))
    return [one.name for one in found if one.name not in shared]
