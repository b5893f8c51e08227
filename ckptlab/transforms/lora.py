"""Folding LoRA adapters into their base, as W + scale * B @ A, or taking them out as PEFT would save them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.basics.options import Option, one_of
from ckptlab.basics.units import some
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import Adapter, adapter_in, has_adapters, is_in_by_out
from ckptlab.models.config import ADAPTER_CONFIG, saved_config
from ckptlab.models.precision import quantised_names
from ckptlab.models.splits import is_vocabulary
from ckptlab.models.ties import has_head, ties_embeddings
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms import MODEL, Options, Transform
from ckptlab.transforms.select import select
from ckptlab.view.expressions import Expression, Map, cast
from ckptlab.view.view import View

KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights; PiSSA and others change it
Weights = Mapping[str, Expression]


def lora(view: View, options: Options) -> View:
    path, action, base = view.path, options["lora"], options["base"]
    if base is not None and action != "fold":
        cause = f"Cannot merge {path}: base is what adapters are folded into"
        raise CkptlabError(f"{cause}. Add lora='fold'.", path, "lora")
    if options["adapter_config"] is not None and not action:
        raise CkptlabError(f"Cannot merge {path}: adapter_config is for adapters. Add the option lora.", path, "lora")
    if not action:
        return view
    adapter = adapter_in(view, options["adapter_config"] or {})
    if action == "fold":
        return _folded(view, adapter, base and select(base, {})).assuming(adapter.assumptions)
    saved = adapter.as_peft_saves()
    return replace(view.with_weights(saved, saved.__getitem__), config=adapter.whole_config()).assuming(
        adapter.assumptions
    )


def _folded(view: View, adapter: Adapter, base: View | None) -> View:
    if base is None and not adapter.holds_base:
        advice = "Give its path as base."
        raise CkptlabError(f"{view.path} holds adapters without their base model. {advice}", view.path, "base")
    before = adapter.base if base is None else _on_base(adapter, base)
    if base is not None:
        kept = (one for one in base.assumptions if one.hint != "lora")  # that the base is read without an adapter
        view = replace(base, sources=(*view.sources, *base.sources), assumptions=(*view.assumptions, *kept))
    weights, quantised = before | adapter.replacements, quantised_names(view.index)
    for module in adapter.factors:
        if (weight := weights[f"{module}.weight"]).dtype not in TRAINING_FLOATS or weight.name in quantised:
            cause = f"{view.path} holds {module} quantized, as {weight.dtype}"
            raise UnsupportedError(f"{cause}. Give the unquantized model as base.", view.path, "base")
        weights[f"{module}.weight"] = _with_update(view.path, adapter, module, weights)
    config = {"tie_word_embeddings": False} if _unties(view, adapter, before, weights) else {}
    return replace(view.with_weights(weights, weights.__getitem__), config={**view.config, **config})


def _unties(view: View, adapter: Adapter, before: Weights, after: Weights) -> bool:
    """Return whether the fold parts the head from the embedding: an adapter on one does not act on the other."""
    config = saved_config(view.index)
    embeddings = {f"{module}.weight" for module, factors in adapter.factors.items() if factors.of_embedding}
    tables = [
        name for name in (*embeddings, *adapter.replacements) if after[name].shape[:1] == (view.index.model.vocab_size,)
    ]
    vocabularies = [
        name for name, one in after.items() if len(one.shape) == 2 and (name in tables or is_vocabulary(name))
    ]
    changed = [name for name in vocabularies if after[name] != before.get(name)]
    parted = len(set(after.values())) > len(set(before.values()))
    if changed and not parted and len(vocabularies) == 1 and ties_embeddings(config) and has_head(config):
        raise UnsupportedError(
            f"The adapter changes {changed[0]!r}, and {view.path} ties a head to it whose name is not known. "
            f"Open the base with the hint ties={{'lm_head.weight': {changed[0]!r}}}, with the head's own name.",
            *(view.path, "ties"),
        )
    return parted or (bool(changed) and len({after[name] for name in vocabularies}) > 1)


def _on_base(adapter: Adapter, base: View) -> dict[str, Expression]:
    """Return the weights of the named base, with whatever else the adapter's run trained."""
    if has_adapters(weights := base.tensors()):
        raise UnsupportedError(f"The base {base.path} has adapters of its own. Fold them first.", base.path, "base")
    if (start := adapter.config.get("init_lora_weights", True)) not in KEEPS_THE_BASE:
        raise UnsupportedError(
            f"{adapter.path} was initialised with {start!r:.40}, which changes the base. If {base.path} is that "
            "changed base, give adapter_config={'init_lora_weights': True}; otherwise use PEFT itself.",
            *(adapter.path, "adapter_config"),
        )
    trained = adapter.trained_base()
    own = trained | adapter.replacements
    absent = [name for name in (*(f"{module}.weight" for module in adapter.factors), *own) if name not in weights]
    absent += [f"{name} of shape {one.shape}" for name, one in own.items() if weights.get(name, one).shape != one.shape]
    if absent:
        cause = f"The base {base.path} lacks {some(absent)}, which {adapter.path} trained"
        raise CkptlabError(f"{cause}. Name the model that it was trained on, as it was then.", base.path, "base")
    newer = {weights[name]: weight for name, weight in trained.items()}
    return {name: newer.get(weight, weight) for name, weight in weights.items()}


def _with_update(path: str, adapter: Adapter, module: str, weights: Weights) -> Expression:
    (a, b, of_embedding), weight = adapter.factors[module], weights[f"{module}.weight"]
    shape = b.shape[0], a.shape[1]
    is_flipped = of_embedding or is_in_by_out(module, shape, weights)
    if weight.shape != (shape[::-1] if is_flipped else shape):
        raise CkptlabError(
            f"The adapter of {module} in {adapter.path} has shape {shape}, and its weight in {path} has "
            f"{weight.shape}. Give the model that it was trained on as base.",
            *(path, "base"),
        )
    # A product of fp32 matrices obeys the process's TF32 setting, which NVIDIA's images turn on. fp64 obeys none.
    inputs = tuple(cast(one, "float64") for one in (weight, b, a))
    axes = (0, 1), (int(is_flipped), None), (None, int(not is_flipped))
    return Map(weight.shape, weight.dtype, LowRankUpdate(adapter.scale(module), is_flipped), axes, inputs=inputs)


@dataclass(frozen=True)
class LowRankUpdate:
    scale: float
    is_flipped: bool  # the weight is [in, out]

    def __call__(self, weight: Any, b: Any, a: Any) -> Any:
        return weight.addmm_(*((a.T, b.T) if self.is_flipped else (b, a)), alpha=self.scale)


OPTIONS = (
    Option("lora", one_of("fold", "extract"), "Fold adapters into their base, or extract them for PEFT.", label="LoRA"),
    Option(
        "base",
        MODEL,
        "The model that was tuned: adapters are folded into it, and `combine` adds changes to it.",
        rare=True,
    ),
    Option(
        "adapter_config",
        ADAPTER_CONFIG,
        "Keys for `adapter_config.json`, as a dict or a JSON file.",
        example='{"lora_alpha": 16}',
        rare=True,
    ),
)
TRANSFORM = Transform(lora, 20, OPTIONS)
