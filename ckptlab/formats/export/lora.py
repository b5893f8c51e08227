"""PEFT's LoRA adapters in a checkpoint: finding them, and taking them out as a folder that PEFT loads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlab.basics.units import some
from ckptlab.core.table import WEIGHT
from ckptlab.errors import CkptlabError, DamagedError, UnsupportedError
from ckptlab.formats.export.model import Model, Weight
from ckptlab.formats.export.settings import typed
from ckptlab.formats.export.weights import json_file, weight_files
from ckptlab.formats.output import OutputFile

PREFIX = "base_model.model."
# A live model's names have the adapter's own name in them, and a saved adapter's do not.
FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.([^.]+))?\.weight|embedding_([AB])(?:\.([^.]+))?)")
REPLACEMENT = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")
OF_AN_ADAPTER = re.compile(r"\.(lora_|ia3_l|hada_|lokr_|oft_|boft_|vera_|trainable_tokens_)|^prompt_e")
# Any other `use_*` or `*_config` that is set is a variant, so that one which is newer than us is refused too.
HARMLESS = {"use_rslora", "eva_config", "loftq_config", "corda_config", "lora_ga_config"}
VARIANTS = {"lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices"}


class Factors(NamedTuple):
    a: Weight  # [rank, in]
    b: Weight  # [out, rank]
    of_embedding: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass
class Adapter:
    """A checkpoint's tensors, sorted under the names that the base model has."""

    config: dict[str, Any]
    is_alone: bool  # an adapter's own folder, which may hold an embedding but never the base
    assumptions: list[str] = field(default_factory=list)
    factors: dict[str, Factors] = field(default_factory=dict)  # by module
    replacements: dict[str, Weight] = field(default_factory=dict)  # PEFT's modules_to_save
    base: dict[str, Weight] = field(default_factory=dict)

    @property
    def holds_base(self) -> bool:
        return not self.is_alone and all(f"{module}.weight" in self.base for module in self.factors)

    def trained_base(self) -> dict[str, Weight]:
        """What a base from elsewhere would lack. A checkpoint that leaves its base out holds only such tensors."""
        if not self.holds_base:
            return self.base
        return {name: weight for name, weight in self.base.items() if self._was_trained(name, weight)}

    def _was_trained(self, name: str, weight: Weight) -> bool:
        biases = self.config.get("bias")
        if name.endswith(".bias") and (biases == "all" or (biases == "lora_only" and name[:-5] in self.factors)):
            return True
        return weight.index.table.by_name[weight.info.name].keys() != {WEIGHT}


def has_adapters(names: Iterable[str]) -> bool:
    return any(FACTOR.fullmatch(name) for name in names)


def adapter_in(model: Model, given: Mapping[str, Any]) -> Adapter:
    """`given` has the user's keys for its adapter_config.json."""
    path, saved = model.index.path, model.index.metadata.get("adapter_config")
    saved = saved if isinstance(saved, Mapping) else {}
    config = typed(f"adapter_config of {path}", {**saved, **given}, {})
    _refuse_variants(model, config)
    adapter = Adapter(config, is_alone=model.index.format == "peft")
    halves, owners = dict[str, dict[str, Weight]](), set[str | None]()
    for key, weight in model.weights.items():
        name = key.removeprefix(PREFIX)
        if match := FACTOR.fullmatch(name):
            halves.setdefault(match[1], {})[match[2] or f"embedding_{match[4]}"] = weight
            owners.add(match[3] or match[5])
        elif match := REPLACEMENT.fullmatch(name):
            adapter.replacements[f"{match[1]}.{match[3]}"] = weight
            owners.add(match[2])
        elif adapter.is_alone and any(f"{module}." in name for module in config.get("modules_to_save") or ()):
            adapter.replacements[name] = weight
        else:
            adapter.base[re.sub(r"\.(base_layer|original_module)\.", ".", name)] = weight
    if not halves:
        raise CkptlabError(f"{path} has no LoRA adapters under PEFT's names (lora_A, lora_B). Drop the option lora.")
    if len(owners) > 1:
        raise UnsupportedError(
            f"{path} has several adapters: {some(sorted(map(str, owners)))}. Leave all but one out with exclude."
        )
    adapter.factors = {module: _paired(path, module, found) for module, found in halves.items()}
    _require_scale(path, adapter, has_saved_config=bool(saved))
    return adapter


def _refuse_variants(model: Model, config: Mapping[str, Any]) -> None:
    found = [f"peft_type={config['peft_type']}"] if str(config.get("peft_type", "LORA")).upper() != "LORA" else []
    for key, value in config.items():
        if value and key not in HARMLESS and (key in VARIANTS or re.fullmatch("use_.*|.*_config", key)):
            found.append("DoRA (use_dora)" if key == "use_dora" else key)
    for name in model.weights:
        if OF_AN_ADAPTER.search(name) and not FACTOR.fullmatch(name):
            found.append(f"DoRA ({name})" if "lora_magnitude_vector" in name else name)
    if found:
        raise UnsupportedError(
            f"{model.index.path} has an adapter that is not plain LoRA: {found[0]}. Use PEFT itself, or merge "
            "without the option lora."
        )


def _paired(path: str, module: str, found: Mapping[str, Weight]) -> Factors:
    stem = "embedding_" * ("embedding_A" in found)
    if found.keys() != {f"{stem}A", f"{stem}B"}:
        raise DamagedError(f"{path} has only one of lora_A and lora_B for {module}. Check include and exclude.")
    a, b = found[f"{stem}A"], found[f"{stem}B"]
    if len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
        raise UnsupportedError(
            f"{path} has factors of shapes {a.shape} and {b.shape} for {module}, which are not those of a linear "
            "layer or an embedding. For LoRA on a convolution, use PEFT itself."
        )
    return Factors(a, b, bool(stem))


def _require_scale(path: str, adapter: Adapter, has_saved_config: bool) -> None:
    alphas = adapter.config.get("alpha_pattern") or {}
    numbers = [adapter.config.get("lora_alpha"), *(alphas.values() if isinstance(alphas, Mapping) else [None])]
    if not all(isinstance(alpha, int | float) for alpha in numbers):
        raise CkptlabError(
            f"{path} has no adapter_config.json with a number for lora_alpha, which scales the adapters. Give it, as "
            "in adapter_config={'lora_alpha': 16}, or the path of that file."
        )
    if not has_saved_config and "use_rslora" not in adapter.config:
        adapter.assumptions.append(
            "The adapters are scaled by lora_alpha / r. If they were trained with rank-stabilised LoRA, add "
            "'use_rslora': True to adapter_config."
        )


def adapter_weights(adapter: Adapter) -> dict[str, Weight]:
    """Return what the adapter's run trained, under the names that PEFT saves."""
    weights: dict[str, Weight] = {}
    for module, factors in adapter.factors.items():
        for letter, weight in (("A", factors.a), ("B", factors.b)):
            name = f"lora_embedding_{letter}" if factors.of_embedding else f"lora_{letter}.weight"
            weights[f"{module}.{name}"] = weight
    for name, weight in adapter.trained_base().items():
        module, _, kind = name.rpartition(".")
        if name not in adapter.replacements:
            weights[f"{module}.base_layer.{kind}" if module in adapter.factors else name] = weight
    return {PREFIX + name: weight for name, weight in (weights | adapter.replacements).items()}


def adapter_files(model: Model, adapter: Adapter, dtype: str | None) -> list[OutputFile]:
    """Lay out the adapter as one file, since PEFT cannot load shards."""
    tensors = Model(model.index, adapter_weights(adapter)).tensors(dtype)
    config = json_file("adapter_config.json", _proved_config(model, adapter) | adapter.config)
    return [*weight_files(tensors, file_name="adapter_model.safetensors"), config]


def _proved_config(model: Model, adapter: Adapter) -> dict[str, Any]:
    ranks = {module: factors.rank for module, factors in adapter.factors.items()}
    usual = adapter.config.get("r") or Counter(ranks.values()).most_common(1)[0][0]
    wrapped = (REPLACEMENT.fullmatch(name.removeprefix(PREFIX)) for name in model.weights)
    return {
        "peft_type": "LORA",
        "r": usual,
        "rank_pattern": {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual},
        "target_modules": list(ranks),
        "modules_to_save": sorted({match[1] for match in wrapped if match}) or None,
    }
