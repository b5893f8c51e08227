"""Making one naming's tensors from another's: each role is taken out of its tensor, and joined as the other has it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ckptlab.basics.units import some
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.models.family import HUGGING_FACE, Module, Part, Place
from ckptlab.models.recognition import Recognised, lacking, no_place, weight_of
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import Expression, cast, concat, narrow, permute, reshape, stack, unstacked
from ckptlab.view.fused import fused, unfused
from ckptlab.view.view import View


def rearranged(view: View, model: Recognised, naming: str, te: bool = False) -> View:
    """Return the view under the names of `naming`. An optimizer's moments move as their weights do."""
    conversion = Conversion(view, model, naming, te)
    states = {name: conversion.states(place) for name, place in conversion.places.items()}
    return replace(view, states=states, expression=conversion.tensor, config=model.config).assuming(model.assumptions)


class Conversion:
    """The tensors to be made. Making one checks that the source has each part in the right shape, and no other."""

    def __init__(self, view: View, model: Recognised, naming: str, te: bool) -> None:
        self.view, self.family, self.settings, self.held = view, model.family, model.settings, model.parts
        self.interleaved = naming != HUGGING_FACE and self.family.trainers[naming].interleaved
        self.places = {
            place.name: place
            for place in self.family.places(self.settings, naming, te)
            if not (naming == HUGGING_FACE and self.settings["tied"] and "head" in place.module.roles)
        }
        self._require_parts()

    def _require_parts(self) -> None:
        path, family = self.view.path, self.family
        wanted = dict.fromkeys(part for place in self.places.values() for part in self._parts(place))
        if missing := next((part for part in wanted if part not in self.held), None):
            raise lacking(path, [str(missing)], family.name)
        if stray := [place.name for part, place in self.held.items() if part not in wanted and part != Part("head")]:
            raise no_place(path, list(dict.fromkeys(stray)), family.name)
        for name, place in {self.held[part].name: self.held[part] for part in wanted}.items():
            if (found := weight_of(self.view, name).shape) != (expected := family.shape(place, self.settings)):
                raise UnsupportedError(
                    f"{path} has {name!r} of shape {found}, where a {family.name} model with its other sizes has "
                    f"{expected}. Check the hints 'heads' and 'kv_heads', or use format='safetensors'.",
                    *(path, "heads", "kv_heads"),
                )

    def _parts(self, place: Place) -> list[Part]:
        """Return the parts that a tensor is made of. For a role that repeats another, that is the other."""
        if original := self.family.roles[place.module.roles[0]].copy_of:
            place = place._replace(module=place.module._replace(roles=(original,)), layer=None)
        if place.module.roles == ("head",) and place.kind == "weight" and self.settings["tied"]:
            return [Part("embedding")]
        return place.parts(self.settings["experts"])

    def states(self, place: Place) -> Collection[str]:
        """Return the states of a tensor to be made. A part that has no master lends its weight."""
        names = dict.fromkeys(self.held[part].name for part in self._parts(place))
        first, *others = (self.view.states[name] for name in names)
        if all({*first} == {*other} for other in others):
            return first
        if len({frozenset(held) - {WEIGHT, MASTER} for held in (first, *others)}) > 1:
            cause = f"has optimizer state for only some of {some([*names])}, which become one tensor, {place.name!r}"
            raise UnsupportedError(f"{self.view.path} {cause}. Convert the weights alone.", self.view.path)
        union = dict.fromkeys(state for held in (first, *others) for state in held)
        has_weights = all(WEIGHT in held for held in (first, *others))
        return tuple(state for state in union if state != WEIGHT or has_weights)

    def tensor(self, name: str, state: str) -> Expression:
        place = self.places[name]
        parts, module = self._parts(place), place.module
        if state not in (WEIGHT, MASTER) and (other := self._unlike_its_weight(parts, place, state)):
            return other
        roles = [self._role(part, state) for part in parts]
        if len(dtypes := {role.dtype for role in roles}) > 1:
            widest = "float64" if max(map(itemsize, dtypes)) > 4 else "float32"
            roles = [cast(role, widest) for role in roles]
        count = len(module.roles)
        joined = [self._joined(roles[at : at + count], module) for at in range(0, len(roles), count)]
        return stack(joined) if module.stacks_experts else joined[0]

    def _unlike_its_weight(self, parts: list[Part], place: Place, state: str) -> Expression | None:
        """Return a state that is one number, such as a step count. Refuse any other that is not one per element."""
        source = self.held[parts[0]]
        tensor = self.view.expression(source.name, state)
        if tensor.shape == self.family.shape(source, self.settings):
            return None
        if tensor.numel != 1:
            cause = f"has the {state} of {source.name!r} in the shape {tensor.shape}, which cannot follow its weight"
            raise UnsupportedError(
                f"{self.view.path} {cause} to {place.name!r}. Convert the weights alone.", self.view.path
            )
        return tensor

    def _role(self, part: Part, state: str) -> Expression:
        """Take one part out of the source's tensor, as [out, in] and in the rotary order that is wanted."""
        name, module = self.held[part][:2]
        tensor = self.view.expression(name, self.view.state_of(name, state) or WEIGHT)
        if module.stacks_experts:
            tensor = unstacked(tensor, part.expert or 0)
        at, count = module.roles.index(part.role), len(module.roles)
        if module.join == "stacked":
            tensor = unstacked(tensor, at)
        tensor = _transposed(tensor, module)
        if module.join == "alternating":
            rows, *columns = tensor.shape
            tensor = reshape(tensor, (rows // count, count, *columns))
            tensor = reshape(narrow(tensor, 1, at, 1), (rows // count, *columns))
        elif module.join != "stacked" and count > 1:
            join = (self.settings["qkv_layout"] if "q" in module.roles else None) or module.join
            groups = self.settings["kv_heads"] if join == "per_head" else 1
            tensor = unfused(tensor, [self.family.rows(role, self.settings) for role in module.roles], groups, at)
        is_turned = self.family.roles[part.role].rotary and self.family.positions == "rotary"
        return (
            self._rotary_permuted(tensor) if is_turned and self.settings["interleaved"] != self.interleaved else tensor
        )

    def _joined(self, roles: list[Expression], module: Module) -> Expression:
        if module.join == "stacked":
            return stack([_transposed(role, module) for role in roles])
        if module.join == "alternating":
            rows, *columns = roles[0].shape
            pairs = concat([reshape(role, (rows, 1, *columns)) for role in roles], 1)
            return _transposed(reshape(pairs, (rows * len(roles), *columns)), module)
        groups = self.settings["kv_heads"] if module.join == "per_head" else 1
        return _transposed(fused(roles, groups), module)

    def _rotary_permuted(self, tensor: Expression) -> Expression:
        """Pair each head's rotary rows in the other way: as neighbours, or as two halves, like transformers."""
        rows, head_dim = tensor.shape[0], self.settings["head_dim"]
        turned = int(head_dim * self.settings["rotary_fraction"])
        if turned < head_dim:
            cuts = [(0, turned, True), (turned, head_dim - turned, False)]
            pieces = (
                (narrow(tensor, 0, head + at, n), turn) for head in range(0, rows, head_dim) for at, n, turn in cuts
            )
            return concat([self._swapped(piece, turned) if turn else piece for piece, turn in pieces])
        return self._swapped(tensor, head_dim)

    def _swapped(self, tensor: Expression, width: int) -> Expression:
        rows, *columns = tensor.shape
        pairs = reshape(tensor, (rows // width, *((2, width // 2) if self.interleaved else (width // 2, 2)), *columns))
        return reshape(permute(pairs, (0, 2, 1, *range(3, len(pairs.shape)))), tensor.shape)


def _transposed(tensor: Expression, module: Module) -> Expression:
    return permute(tensor, (1, 0)) if module.transposed and len(tensor.shape) == 2 else tensor
