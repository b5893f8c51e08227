"""Which of the base's tensors each pair of LoRA factors changes, and which way round that tensor lies."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from ckptlab.basics.units import some
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import Adapter, Factors, unwrapped
from ckptlab.models.conv1d import CONV1D, conv1d_verdict
from ckptlab.models.family import architecture_of
from ckptlab.transforms.lora.base import Base
from ckptlab.view.expressions import Expression

EXPERT_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # as transformers registers them
FLIPPED_EXPERTS = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")  # these are [experts, in, out]
MOST_PARAMETERS = 6  # of one module; every order of them is tried


class Target(NamedTuple):
    name: str  # of the tensor, as the adapter's model had it
    factors: Factors
    scale: float
    is_flipped: bool | None  # its last axes are [in, out]; None while that is not known


def targets(adapter: Adapter, base: Base) -> tuple[list[Target], list[str]]:
    """Return what the adapter changes, and the assumptions on which that rests."""
    wrappers = defaultdict[str, list[Factors]](list)
    for wrapper in sorted(adapter.factors, key=len, reverse=True):  # the innermost wraps the module's first parameter
        wrappers[unwrapped(wrapper)].append(adapter.factors[wrapper])
    found = [target for module, factors in wrappers.items() for target in _of_module(adapter, base, module, factors)]
    stacks = {target.is_flipped for target in found if len(base[target.name].shape) == 3}
    is_flipped, assumptions = True in stacks, []
    if stacks == {None}:
        is_flipped = base.config.get("model_type") in FLIPPED_EXPERTS
        assumptions.append(
            f"The experts' matrices are square, and are taken as {'[in, out]' if is_flipped else '[out, in]'}, as "
            f"PEFT 0.22 takes those of {architecture_of(base.config) or 'this model'}."
        )
    return [one._replace(is_flipped=is_flipped) if one.is_flipped is None else one for one in found], assumptions


def _of_module(adapter: Adapter, base: Base, module: str, wrappers: list[Factors]) -> list[Target]:
    """Match a module's wrappers to its parameters. PEFT's names do not say which wraps which, but the shapes do."""
    tensors = {name: base[name] for name in base.parameters(module)}
    listed = [name for name in tensors if adapter.targets_parameter(name)]
    is_layer = not listed and f"{module}.weight" in tensors
    names = [f"{module}.weight"] if is_layer else listed or [name for name in tensors if len(tensors[name].shape) > 1]
    ranks = {f"{module}.{leaf}": rank for rank, leaf in enumerate(EXPERT_ORDER)}
    orders = itertools.permutations(
        sorted(names, key=lambda name: ranks.get(name, -1))[:MOST_PARAMETERS], len(wrappers)
    )
    fits = [order for order in orders if all(map(_fits, map(tensors.__getitem__, order), wrappers))]
    if not fits:
        updates = some([str((one.b.shape[0], one.a.shape[1])) for one in wrappers])
        raise CkptlabError(
            f"The adapter of {module} in {adapter.path} has shape {updates}, and its weight in {base.path} has "
            f"{some([str(tensors[name].shape) for name in names or tensors])}. Give the model that it was trained "
            "on as base.",
            *(base.path, "base"),
        )
    if len(fits) > 1 and (len(names) > len(wrappers) or not ranks.keys() >= set(names)):
        raise UnsupportedError(
            f"The adapters of {module} in {adapter.path} could belong to several of {some(names)}. Give "
            "adapter_config the run's target_parameters, or use PEFT itself.",
            *(adapter.path, "adapter_config"),
        )
    found = []
    for name, factors in zip(fits[0], wrappers, strict=True):
        shape = tensors[name].shape
        scale = adapter.scale(module if is_layer else name, factors.rank // (shape[0] if len(shape) == 3 else 1))
        found.append(Target(name, factors, scale, _is_flipped(module, tensors[name], factors, base)))
    return found


def _fits(tensor: Expression, factors: Factors) -> bool:
    shape, update = tensor.shape, (factors.b.shape[0], factors.a.shape[1])
    if factors.of_embedding:
        return shape == update[::-1]
    is_stack = len(shape) == 3 and shape[0] > 0 and factors.rank % shape[0] == 0 and factors.magnitudes is None
    return (len(shape) == 2 or is_stack) and shape[-2:] in (update, update[::-1])


def _is_flipped(module: str, tensor: Expression, factors: Factors, base: Base) -> bool | None:
    """Return whether a tensor is [in, out]. Its shape tells, or if it is square, its neighbours' do."""
    if factors.of_embedding or tensor.shape[-2] != tensor.shape[-1]:
        return factors.of_embedding or tensor.shape[-1] != factors.a.shape[1]
    if len(tensor.shape) == 3:
        return None
    if not CONV1D.fullmatch(module):
        return False
    return conv1d_verdict(base.config, {name: one.shape for name, one in base.weights.items()}).is_conv1d
