"""Finding PEFT's LoRA adapters among a model's tensors."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlab.basics.units import some
from ckptlab.core.regions import Shape
from ckptlab.core.table import WEIGHT
from ckptlab.errors import CkptlabError, DamagedError, UnsupportedError
from ckptlab.models.config import saved_config, typed
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

PREFIX = "base_model.model."
# A live model's names have the adapter's own name in them, and a saved adapter's do not.
FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.([^.]+))?\.weight|embedding_([AB])(?:\.([^.]+))?)")
REPLACEMENT = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")
OF_AN_ADAPTER = re.compile(r"\.(lora_|ia3_l|hada_|lokr_|oft_|boft_|vera_|trainable_tokens_)|^prompt_e")
# Any other `use_*` or `*_config` that is set is a variant, so that one which is newer than us is refused too.
HARMLESS = {"use_rslora", "eva_config", "loftq_config", "corda_config", "lora_ga_config"}
VARIANTS = {"lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices"}

CONV1D = re.compile(r".*\.(c_attn|q_attn|c_fc|c_proj)")  # GPT-2's layers, which are [in, out]; GPTBigCode's are not


class Factors(NamedTuple):
    a: Expression  # [rank, in]
    b: Expression  # [out, rank]
    of_embedding: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass
class Adapter:
    """A checkpoint's tensors, sorted under the names that the base model has."""

    path: str
    config: dict[str, Any]
    is_alone: bool  # an adapter's own folder, which may hold an embedding but never the base
    assumptions: list[str] = field(default_factory=list)
    factors: dict[str, Factors] = field(default_factory=dict)  # by module
    replacements: dict[str, Expression] = field(default_factory=dict)  # PEFT's modules_to_save
    wrapped: set[str] = field(default_factory=set)  # the modules of those, where the names show them
    base: dict[str, Expression] = field(default_factory=dict)
    optimized: set[str] = field(default_factory=set)  # the names of the base that have optimizer state

    @property
    def holds_base(self) -> bool:
        return not self.is_alone and all(f"{module}.weight" in self.base for module in self.factors)

    def trained_base(self) -> dict[str, Expression]:
        """Return what a base from elsewhere would lack. A checkpoint that leaves its base out holds only that."""
        return {name: weight for name, weight in self.base.items() if not self.holds_base or self._was_trained(name)}

    def _was_trained(self, name: str) -> bool:
        biases = self.config.get("bias")
        is_trained_bias = biases == "all" or (biases == "lora_only" and name.removesuffix(".bias") in self.factors)
        return name in self.optimized or (name.endswith(".bias") and is_trained_bias)

    def scale(self, module: str) -> float:
        config, rank = self.config, self.factors[module].rank
        alphas = config.get("alpha_pattern") or {}
        try:
            alpha = next((alphas[key] for key in alphas if re.match(rf"(.*\.)?({key})$", module)), config["lora_alpha"])
        except re.error as error:
            cause = f"has an alpha_pattern that is no regular expression ({error})"
            raise DamagedError(f"{self.path} {cause}. Fix it.", self.path, "adapter_config") from None
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def as_peft_saves(self) -> dict[str, Expression]:
        """Return what the adapter's run trained, under the names that PEFT saves."""
        weights: dict[str, Expression] = {}
        for module, factors in self.factors.items():
            for letter, weight in (("A", factors.a), ("B", factors.b)):
                name = f"lora_embedding_{letter}" if factors.of_embedding else f"lora_{letter}.weight"
                weights[f"{module}.{name}"] = weight
        for name, weight in self.trained_base().items():
            module, _, kind = name.rpartition(".")
            if name not in self.replacements:
                weights[f"{module}.base_layer.{kind}" if module in self.factors else name] = weight
        return {PREFIX + name: weight for name, weight in (weights | self.replacements).items()}

    def whole_config(self) -> dict[str, Any]:
        """Return its config, with what the tensors prove where that lacks a key."""
        ranks = {module: factors.rank for module, factors in self.factors.items()}
        usual = self.config.get("r") or Counter(ranks.values()).most_common(1)[0][0]
        return {
            "peft_type": "LORA",
            "r": usual,
            "rank_pattern": {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual},
            "target_modules": list(ranks),
            "modules_to_save": sorted(self.wrapped) or None,
        } | self.config


def has_adapters(names: Iterable[str]) -> bool:
    return any(FACTOR.fullmatch(name) for name in names)


def adapter_in(view: View, given: Mapping[str, Any]) -> Adapter:
    """Sort a view's tensors into an adapter and its base. `given` has the user's keys for adapter_config.json."""
    path, saved = view.path, saved_config(view.index, "adapter_config")
    config = typed("adapter_config", {**saved, **given}, {})
    _refuse_variants(view, config)
    adapter = Adapter(path, config, is_alone=view.index.format == "peft")
    halves, owners = dict[str, dict[str, Expression]](), set[str | None]()
    for key, weight in view.tensors().items():
        name = key.removeprefix(PREFIX)
        if match := FACTOR.fullmatch(name):
            halves.setdefault(match[1], {})[match[2] or f"embedding_{match[4]}"] = weight
            owners.add(match[3] or match[5])
        elif match := REPLACEMENT.fullmatch(name):
            adapter.replacements[f"{match[1]}.{match[3]}"] = weight
            adapter.wrapped.add(match[1])
            owners.add(match[2])
        elif adapter.is_alone and any(f"{module}." in name for module in config.get("modules_to_save") or ()):
            adapter.replacements[name] = weight
        else:
            adapter.base[name := re.sub(r"\.(base_layer|original_module)\.", ".", name)] = weight
            if {*view.index.table.by_name.get(key, ())} - {WEIGHT}:
                adapter.optimized.add(name)
    if not halves:
        raise CkptlabError(f"{path} has no LoRA adapters under PEFT's names (lora_A, lora_B). Drop the option lora.")
    if len(owners) > 1:
        cause = f"{path} has several adapters: {some(sorted(map(str, owners)))}"
        raise UnsupportedError(f"{cause}. Leave all but one out with exclude.", path)
    adapter.factors = {module: _paired(path, module, found) for module, found in halves.items()}
    _require_scale(path, adapter, has_saved_config=bool(saved))
    return adapter


def _refuse_variants(view: View, config: Mapping[str, Any]) -> None:
    found = [f"peft_type={config['peft_type']}"] if str(config.get("peft_type", "LORA")).upper() != "LORA" else []
    for key, value in config.items():
        if value and key not in HARMLESS and (key in VARIANTS or re.fullmatch("use_.*|.*_config", key)):
            found.append("DoRA (use_dora)" if key == "use_dora" else key)
    for name in view.states:
        if OF_AN_ADAPTER.search(name) and not FACTOR.fullmatch(name):
            found.append(f"DoRA ({name})" if "lora_magnitude_vector" in name else name)
    if found:
        cause = f"{view.path} has an adapter that is not plain LoRA: {found[0]}"
        raise UnsupportedError(f"{cause}. Use PEFT itself, or merge without the option lora.", view.path)


def _paired(path: str, module: str, found: Mapping[str, Expression]) -> Factors:
    stem = "embedding_" * ("embedding_A" in found)
    if found.keys() != {f"{stem}A", f"{stem}B"}:
        raise DamagedError(f"{path} has only one of lora_A and lora_B for {module}. Check include and exclude.", path)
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
            "in adapter_config={'lora_alpha': 16}, or the path of that file.",
            *(path, "adapter_config"),
        )
    if not has_saved_config and "use_rslora" not in adapter.config:
        adapter.assumptions.append(
            "The adapters are scaled by lora_alpha / r. If they were trained with rank-stabilised LoRA, add "
            "'use_rslora': True to adapter_config."
        )


def is_in_by_out(module: str, update: Shape, weights: Mapping[str, Expression]) -> bool:
    """Return whether a layer's weight is [in, out]. Its shape tells, or if it is square, its neighbours' do."""
    if update[0] != update[1]:
        return weights[f"{module}.weight"].shape != update
    widening = (one.shape for name, one in weights.items() if name.endswith(".c_attn.weight"))
    return bool(CONV1D.fullmatch(module)) and any(len(one) == 2 and one[0] < one[1] for one in widening)
