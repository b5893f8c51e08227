"""Folding LoRA adapters into their base: each adapted weight becomes W + scale * B @ A, rounded once."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, DamagedError, UnsupportedError
from ckptlab.formats.export.lora import Adapter, Factors, has_adapters
from ckptlab.formats.export.model import Formula, Model, Weight
from ckptlab.models.conventions import NO_CONVENTION, has_head, ties_embeddings
from ckptlab.models.splits import is_vocabulary
from ckptlab.storage.dtypes import TRAINING_FLOATS

KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights; PiSSA and others change it
CONV1D = re.compile(r".*\.(c_attn|q_attn|c_fc|c_proj)")  # GPT-2's layers, which are [in, out]; GPTBigCode's are not


def folded(model: Model, adapter: Adapter, base: Model | None) -> Model:
    path = model.index.path
    if base is None and not adapter.holds_base:
        raise CkptlabError(f"{path} holds adapters without their base model. Give its path as base.")
    before = adapter.base if base is None else _on_base(path, adapter, base)
    weights = before | adapter.replacements
    for module, factors in adapter.factors.items():
        weights[f"{module}.weight"] = _with_update(path, module, factors, weights, _scale(path, adapter, module))
    untied = _unties((base or model).index, before, weights)
    assumptions = [*model.assumptions, *adapter.assumptions]
    return Model((base or model).index, weights, {"tie_word_embeddings": False} if untied else {}, assumptions)


def _unties(index: CheckpointIndex, before: Mapping[str, Weight], after: Mapping[str, Weight]) -> bool:
    """Return whether the fold parts the head from the embedding: an adapter on one does not act on the other."""
    config = index.metadata.get("config") or {}
    vocabularies = [name for name, one in after.items() if len(one.shape) == 2 and is_vocabulary(name, NO_CONVENTION)]
    changed = [name for name in vocabularies if after[name] is not before.get(name)]
    if changed and len(vocabularies) == 1 and ties_embeddings(config) and has_head(config):
        raise UnsupportedError(
            f"The adapter changes {changed[0]!r}, and {index.path} ties a head to it whose name is not known. "
            f"Open the base with the hint ties={{'lm_head.weight': {changed[0]!r}}}, with the head's own name."
        )
    parted = len(set(after.values())) > len(set(before.values()))
    return parted or (bool(changed) and len({after[name] for name in vocabularies}) > 1)


def _on_base(path: str, adapter: Adapter, base: Model) -> dict[str, Weight]:
    """The named base, with whatever else the adapter's run trained."""
    if has_adapters(base.weights):
        raise UnsupportedError(f"The base {base.index.path} has adapters of its own. Fold them first.")
    if (start := adapter.config.get("init_lora_weights", True)) not in KEEPS_THE_BASE:
        raise UnsupportedError(
            f"{path} was initialised with {start!r:.40}, which changes the base. If {base.index.path} is that "
            "changed base, give adapter_config={'init_lora_weights': True}; otherwise use PEFT itself."
        )
    trained = adapter.trained_base()
    adapted = [f"{module}.weight" for module in adapter.factors]
    absent = [name for name in (*adapted, *trained, *adapter.replacements) if name not in base.weights]
    absent += [
        f"{name} of shape {weight.shape}"
        for name, weight in (trained | adapter.replacements).items()
        if name in base.weights and base.weights[name].shape != weight.shape
    ]
    if absent:
        raise CkptlabError(
            f"The base {base.index.path} lacks {some(absent)}, which {path} trained. Name the model that it was "
            "trained on, as it was then."
        )
    newer = {base.weights[name]: weight for name, weight in trained.items()}
    return {name: newer.get(weight, weight) for name, weight in base.weights.items()}


def _scale(path: str, adapter: Adapter, module: str) -> float:
    config, rank = adapter.config, adapter.factors[module].rank
    alphas = config.get("alpha_pattern") or {}
    try:
        alpha = next((alphas[key] for key in alphas if re.match(rf"(.*\.)?({key})$", module)), config["lora_alpha"])
    except re.error as error:
        raise DamagedError(f"{path} has an alpha_pattern that is no regular expression ({error}). Fix it.") from None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _with_update(path: str, module: str, factors: Factors, weights: Mapping[str, Weight], scale: float) -> Weight:
    weight, shape = weights[f"{module}.weight"], (factors.b.shape[0], factors.a.shape[1])
    if weight.info.dtype not in TRAINING_FLOATS or f"{module}.weight.absmax" in weights:
        raise UnsupportedError(
            f"{weight.index.path} holds {module} quantized, as {weight.info.dtype}. Give the unquantized model as base."
        )
    is_flipped = factors.of_embedding or _is_in_by_out(module, weight, shape, weights)
    if weight.shape != (shape[::-1] if is_flipped else shape):
        raise CkptlabError(
            f"The adapter of {module} in {path} has shape {shape}, and its weight in {weight.index.path} has "
            f"{weight.shape}. Give the model that it was trained on as base."
        )
    return replace(weight, formula=partial(Update(scale, is_flipped).formula, factors))


def _is_in_by_out(module: str, weight: Weight, shape: tuple[int, int], weights: Mapping[str, Weight]) -> bool:
    """PEFT goes by the layer's class, whatever fan_in_fan_out says. Shapes tell that, if need be a neighbour's."""
    if shape[0] != shape[1]:
        return weight.shape != shape
    widening = [one.shape for name, one in weights.items() if name.endswith(".c_attn.weight")]
    return bool(CONV1D.fullmatch(module)) and any(len(one) == 2 and one[0] < one[1] for one in widening)


@dataclass(frozen=True)
class Update:
    scale: float
    is_flipped: bool  # the weight is [in, out]

    def __call__(self, weight: Any, part: Any, whole: Any) -> Any:
        return weight.addmm_(*((part.T, whole.T) if self.is_flipped else (part, whole)), alpha=self.scale)

    def formula(self, factors: Factors, weight: Weight) -> Formula:
        # A product of fp32 matrices obeys the process's TF32 setting, which NVIDIA's images turn on. fp64 obeys none.
        rows, dtype = weight.shape[0], "float64"
        if self.is_flipped:
            inputs = factors.a.first(rows, 1).input("columns", dtype), factors.b.input("whole", dtype)
        else:
            inputs = factors.b.first(rows).input("rows", dtype), factors.a.input("whole", dtype)
        return Formula(self, (weight.input("rows", dtype), *inputs), rows)
