"""Finding PEFT's LoRA adapters among a model's tensors."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptlab.basics.units import some
from ckptlab.core.table import WEIGHT
from ckptlab.errors import CkptlabError, DamagedError, UnsupportedError
from ckptlab.models.config import saved_config, typed
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

PREFIX = "base_model.model."
# A live model's names have the adapter's own name in them, and a saved adapter's do not.
FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.([^.]+))?\.weight|embedding_([AB])(?:\.([^.]+))?)")
MAGNITUDES = re.compile(r"(.+)\.lora_magnitude_vector(?:\.(?!weight$)([^.]+))?(?:\.weight)?")
BIAS = re.compile(r"(.+)\.lora_B(?:\.([^.]+))?\.bias")
TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.([^.]+))?")
TOKENS_BEFORE = re.compile(r".+\.token_adapter\.trainable_tokens_original.*")  # kept to undo a merge
WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
REPLACEMENT = re.compile(r"(.+)\.modules_to_save\.(?:([^.]+)\.)?(.+)")
OF_AN_ADAPTER = re.compile(r"\.(lora_|ia3_l|hada_|lokr_|oft_|boft_|vera_|trainable_tokens_)|^prompt_e")
# Any other `use_*` or `*_config` that is set is a variant, so that one which is newer than us is refused too.
HARMLESS = {"use_rslora", "use_dora", "astra_config", "eva_config", "loftq_config", "corda_config", "lora_ga_config"}
VARIANTS = {"alora_invocation_tokens", "layer_replication"}


class Factors(NamedTuple):
    a: Expression  # [rank, in]
    b: Expression  # [out, rank]
    of_embedding: bool
    magnitudes: Expression | None = None  # DoRA's, [out]
    bias: Expression | None = None  # B's, with lora_bias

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
    factors: dict[str, Factors] = field(default_factory=dict)  # by module; PEFT nests the wrappers of its parameters
    tokens: dict[str, Expression] = field(default_factory=dict)  # the trainable rows of an embedding, by module
    replacements: dict[str, Expression] = field(default_factory=dict)  # PEFT's modules_to_save
    wrapped: set[str] = field(default_factory=set)  # the modules of those, where the names show them
    base: dict[str, Expression] = field(default_factory=dict)
    optimized: set[str] = field(default_factory=set)  # the names of the base that have optimizer state

    @cached_property
    def modules(self) -> list[str]:
        """The modules of the base that it changes."""
        return list(dict.fromkeys(map(unwrapped, (*self.factors, *self.tokens))))

    @cached_property
    def holds_base(self) -> bool:
        held = {name.rpartition(".")[0] for name in self.base if not name.endswith("bias")}
        return not self.is_alone and held.issuperset(self.modules)

    @property
    def keeps_ties(self) -> bool:
        """Whether what it does to the embedding, it does to a tied head too."""
        return bool(self.config.get("ensure_weight_tying"))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{one}") for one in self.config.get("target_parameters") or ())

    def token_indices(self, module: str) -> list[int]:
        """Return the tokens whose rows a module trained."""
        tokens = self.config.get("trainable_token_indices")
        if isinstance(tokens, Mapping):  # a tied head that is not named has the embedding's
            tokens = next((tokens[key] for key in tokens if module.endswith(key)), next(iter(tokens.values()), None))
        is_valid = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
        if not (is_valid and isinstance(tokens, list) and (len(tokens),) == self.tokens[module].shape[:1]):
            raise CkptlabError(
                f"{self.path} has trainable tokens of shape {self.tokens[module].shape} for {module}, and its config "
                "does not say which they are. Give adapter_config the run's trainable_token_indices.",
                *(self.path, "adapter_config"),
            )
        return tokens

    def trained_base(self) -> dict[str, Expression]:
        """Return what a base from elsewhere would lack. A checkpoint that leaves its base out holds only that."""
        return {name: weight for name, weight in self.base.items() if not self.holds_base or self._was_trained(name)}

    def _was_trained(self, name: str) -> bool:
        biases = self.config.get("bias")
        is_trained_bias = biases == "all" or (biases == "lora_only" and name.removesuffix(".bias") in self.factors)
        return name in self.optimized or (name.endswith(".bias") and is_trained_bias)

    def scale(self, module: str, rank: int) -> float:
        """Return the factor of the update to a module, or to one of `target_parameters`."""
        config = self.config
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
            extras = {"lora_magnitude_vector": factors.magnitudes, "lora_B.bias": factors.bias}
            weights |= {f"{module}.{name}": weight for name, weight in extras.items() if weight is not None}
        weights |= {f"{module}.token_adapter.trainable_tokens_delta": rows for module, rows in self.tokens.items()}
        for name, weight in self.trained_base().items():
            module, _, kind = name.rpartition(".")
            wrapper = ".token_adapter.base_layer" if module in self.tokens else ".base_layer" * (module in self.factors)
            if name not in self.replacements:
                weights[f"{module}{wrapper}.{kind}"] = weight
        return {PREFIX + name: weight for name, weight in (weights | self.replacements).items()}

    def whole_config(self) -> dict[str, Any]:
        """Return its config, with what the tensors prove where that lacks a key."""
        layers = {module for module in self.factors if not self.holds_base or f"{module}.weight" in self.base}
        if "target_parameters" not in self.config and any(
            one not in layers or WRAPPER.search(one) for one in self.factors
        ):
            raise CkptlabError(
                f"{self.path} has adapters on parameters, such as stacked experts, and no adapter_config.json to say "
                "which. Give adapter_config the run's target_parameters and r, or the path of that file.",
                *(self.path, "adapter_config"),
            )
        ranks = {
            module: factors.rank
            for module, factors in self.factors.items()
            if module in layers and not WRAPPER.search(module) and not self.targets_parameter(f"{module}.weight")
        }
        first = next(iter(self.factors.values()))
        usual = self.config.get("r") or Counter(ranks.values() or [first.rank]).most_common(1)[0][0]
        return {
            "peft_type": "LORA",
            "r": usual,
            "rank_pattern": {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual},
            "target_modules": list(ranks),
            "modules_to_save": sorted(self.wrapped) or None,
            **({"use_dora": True} if first.magnitudes is not None else {}),
            **({"lora_bias": True} if first.bias is not None else {}),
        } | self.config


def unwrapped(name: str) -> str:
    """Return a name without the words that PEFT's wrappers add."""
    return WRAPPER.sub("", name)


def has_adapters(names: Iterable[str]) -> bool:
    return any(FACTOR.fullmatch(name) for name in names)


def adapter_in(view: View, given: Mapping[str, Any]) -> Adapter:
    """Sort a view's tensors into an adapter and its base. `given` has the user's keys for adapter_config.json."""
    path, saved = view.path, saved_config(view.index, "adapter_config") or _recorded_by_verl(view)
    config = typed("adapter_config", {**saved, **given}, {})
    _refuse_variants(view, config)
    adapter = Adapter(path, config, is_alone=view.index.format == "peft")
    halves, owners = dict[str, dict[str, Expression]](), set[str | None]()
    copied = config.get("modules_to_save") or ()
    for key, weight in view.tensors().items():
        name = key.removeprefix(PREFIX)
        if match := FACTOR.fullmatch(name):
            halves.setdefault(match[1], {})[match[2] or f"embedding_{match[4]}"] = weight
            owners.add(match[3] or match[5])
        elif match := MAGNITUDES.fullmatch(name) or BIAS.fullmatch(name):
            halves.setdefault(match[1], {})["bias" if match.re is BIAS else "magnitudes"] = weight
            owners.add(match[2])
        elif match := TOKENS.fullmatch(name):
            adapter.tokens[unwrapped(match[1])] = weight
            owners.add(match[2])
        elif TOKENS_BEFORE.fullmatch(name):
            continue
        elif match := REPLACEMENT.fullmatch(name):
            adapter.replacements[f"{match[1]}.{match[3]}"] = weight
            adapter.wrapped.add(match[1])
            owners.add(match[2])
        elif adapter.is_alone and name == unwrapped(name) and any(f"{module}." in name for module in copied):
            adapter.replacements[name] = weight
        else:
            adapter.base[name := unwrapped(name)] = weight
            if {*view.index.table.by_name.get(key, ())} - {WEIGHT}:
                adapter.optimized.add(name)
    if not halves:
        raise CkptlabError(f"{path} has no LoRA adapters under PEFT's names (lora_A, lora_B). Drop the option lora.")
    if len(owners) > 1:
        cause = f"{path} has several adapters: {some(sorted(map(str, owners)))}"
        raise UnsupportedError(f"{cause}. Leave all but one out with exclude.", path)
    adapter.factors = {module: _paired(path, module, found) for module, found in halves.items()}
    _require_parts(adapter)
    _require_scale(adapter, has_saved_config=bool(saved))
    return adapter


def _recorded_by_verl(view: View) -> Mapping[str, Any]:
    """Return the settings in verl's lora_train_meta.json. It writes 0 for one that it does not know."""
    meta = saved_config(view.index, "lora_train_meta")
    return {key: meta[key] for key in ("r", "lora_alpha", "task_type") if meta.get(key)}


def _refuse_variants(view: View, config: Mapping[str, Any]) -> None:
    found = [f"peft_type={config['peft_type']}"] if str(config.get("peft_type", "LORA")).upper() != "LORA" else []
    for key, value in config.items():
        if value and key not in HARMLESS and (key in VARIANTS or re.fullmatch("use_.*|.*_config", key)):
            found.append(key)
    for name in view.states:
        is_known = any(one.fullmatch(name) for one in (FACTOR, MAGNITUDES, BIAS, TOKENS, TOKENS_BEFORE))
        if OF_AN_ADAPTER.search(name) and not is_known:
            found.append(name)
    if found:
        cause = f"{view.path} has an adapter of a kind that ckptlab does not know: {found[0]}"
        raise UnsupportedError(f"{cause}. Use PEFT itself, or merge without the option lora.", view.path)


def _paired(path: str, module: str, found: Mapping[str, Expression]) -> Factors:
    stem = "embedding_" * ("embedding_A" in found)
    if found.keys() - {"magnitudes", "bias"} != {f"{stem}A", f"{stem}B"}:
        raise DamagedError(f"{path} has only one of lora_A and lora_B for {module}. Check include and exclude.", path)
    a, b = found[f"{stem}A"], found[f"{stem}B"]
    if len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
        raise UnsupportedError(
            f"{path} has factors of shapes {a.shape} and {b.shape} for {module}, which are not those of a linear "
            "layer or an embedding. For LoRA on a convolution, use PEFT itself."
        )
    for part in ("magnitudes", "bias"):
        if part in found and found[part].shape != b.shape[:1]:
            cause = f"{path} has {part} of shape {found[part].shape} for {module}, whose lora_B has {b.shape}"
            raise DamagedError(f"{cause}. Use a save that gathered the whole adapter.", path)
    return Factors(a, b, bool(stem), found.get("magnitudes"), found.get("bias"))


def _require_parts(adapter: Adapter) -> None:
    """Refuse an adapter that lacks what its config promises, as its fold would be another model."""
    factors = adapter.factors.values()
    is_dora = adapter.config.get("use_dora") or any(one.magnitudes is not None for one in factors)
    lacks = {
        "DoRA's lora_magnitude_vector": is_dora and any(one.magnitudes is None for one in factors),
        "lora_B's bias": adapter.config.get("lora_bias") and all(one.bias is None for one in factors),
        "trainable_tokens_delta": adapter.config.get("trainable_token_indices") and not adapter.tokens,
    }
    if part := next((part for part, is_absent in lacks.items() if is_absent), None):
        cause = f"{adapter.path} lacks {part}, which its adapter needs"
        raise DamagedError(f"{cause}. Check include, exclude and adapter_config.", adapter.path)
    for module in adapter.tokens:
        adapter.token_indices(module)


def _require_scale(adapter: Adapter, has_saved_config: bool) -> None:
    path, alphas = adapter.path, adapter.config.get("alpha_pattern") or {}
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
