"""Between the tensors that transformers 5 holds in memory, as a trainer saves them, and those that it writes to disk.

The two differ for most mixtures of experts, whose experts are stacked in memory, and most vision-language models.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import Assumption
from ckptlab.errors import UnsupportedError
from ckptlab.models.config import saved_config
from ckptlab.models.name_rules import OPTIONAL, Rule, Step, knows_inner_models, may_lack_rules, name_saved, rules_of
from ckptlab.models.precision import is_quantised
from ckptlab.view.expressions import Expression, concat, narrow, permute, reshape, stack, unstacked
from ckptlab.view.view import View

Tensors = list[list[Expression]]  # for each spelling of a rule's side, a tensor or one for each expert
VISION_PREFIX = (
    "The vision tower's names lack `vision_model.`, as in transformers 5. transformers 4 needs that prefix: to get "
    "it, give the published model as `like`."
)
OFTEN_IN_MEMORY = re.compile(r"\.experts\.gate_up_proj$|^model\.language_model\.")
NO_RULES = (
    "Names such as {!r} are written as they are, since ckptlab has no rules for this class. save_pretrained may write "
    "others. For the published names, give that model as `like`."
)
UNKNOWN_INNER = (
    "The inner models of a {} model may keep the names that they have in memory, as ckptlab knows only the outer "
    "one's rules. transformers 5 loads both. For the published names, give that model as `like`."
)


class _Source(NamedTuple):
    """The tensors in memory that one on disk is made from, and its place among what `rule` makes of them."""

    names: tuple[str, ...]
    rule: Rule | None = None
    position: int = 0
    number: int = 0


def to_disk_names(view: View) -> View:
    """Return the view, in all its states, as `save_pretrained` writes it. Names that are so already stay as they are.

    The model is the one of the view's config, or else of the saved one.
    """
    config = view.config if "model_type" in view.config else saved_config(view.index)
    rules = [rule for rule in rules_of(config) if rule.steps != (("keep",),)]
    saving = [rule for rule in reversed(rules) if OPTIONAL not in rule.steps]
    if may_lack_rules(config) and (name := next(filter(OFTEN_IN_MEMORY.search, view.states), None)):
        return view.assuming([NO_RULES.format(name)])
    if not saving or not (in_memory := _in_memory(view.states, saving)):
        return view
    if any(is_quantised(view.expression(name, state)) for name in in_memory for state in view.states[name]):
        return view  # the rules would part codes from their scales

    @functools.lru_cache(maxsize=8)  # the experts of a stack are asked for one after another
    def saved(rule: Rule, names: tuple[str, ...], state: str) -> Tensors:
        return converted(view.path, rule, [[view.expression(name, state)] for name in names], config, saving=True)

    def expression(name: str, state: str) -> Expression:
        names, rule, position, number = sources[name]
        if not (tensor := view.expression(names[0], state)).shape or rule is None:
            return tensor  # a scalar, such as the optimizer's step, holds for every part
        return saved(rule, names, state)[position][number]

    sources: dict[str, _Source] = {}
    for name in view.states:
        made = {name: _Source((name,))}
        if name in in_memory:
            made = _saved_as(view, name, saving, saved)
        for new, source in made.items():
            if (other := sources.setdefault(new, source)) != source:
                cause = f"{view.path} has both {other.names[0]!r} and {name!r}, which transformers saves as {new!r}"
                raise UnsupportedError(f"{cause}. Leave one of them out with exclude.", view.path, "exclude")
    states = {name: _shared_states(view, source.names) for name, source in sources.items()}
    assumptions = (*view.assumptions, *_dropped_vision_prefix(rules, view.states))
    if not knows_inner_models(config):
        assumptions += (Assumption(UNKNOWN_INNER.format(config["model_type"])),)
    return replace(view, states=states, expression=expression, assumptions=assumptions)


def _in_memory(names: Collection[str], rules: Sequence[Rule]) -> set[str]:
    """Return the names that saving changes, or none if the model is as on disk.

    A name may match both sides of the rules, so those that match one side alone decide.
    """
    in_memory = {name for name in names if any(rule.find(rule.memory, name) for rule in rules)}
    on_disk = {name for name in names if in_memory and any(rule.find(rule.disk, name) for rule in rules)}
    return in_memory if len(in_memory - on_disk) > len(on_disk - in_memory) else set()


def _saved_as(
    view: View, name: str, rules: Sequence[Rule], saved: Callable[[Rule, tuple[str, ...], str], Tensors]
) -> dict[str, _Source]:
    """Return the names on disk that a name in memory becomes, or becomes a part of."""
    converts = ((rule, found) for rule in rules if not rule.only_renames and (found := rule.find(rule.memory, name)))
    if (converter := next(converts, None)) is None:
        return {name_saved(name, rules): _Source((name,))}
    rule, found = converter
    _require_known(view.path, rule, name)
    names = tuple(found.spelt(spelling) for spelling in rule.memory) if len(rule.memory) > 1 else (name,)
    if absent := [one for one in names if one not in view.states]:
        cause = f"{view.path} has {name!r} without {some(absent)}, and transformers saves them as one tensor"
        raise UnsupportedError(f"{cause}. Take all of them or none.", view.path, "include", "exclude")
    return {
        name_saved(found.spelt(rule.disk[position], number), rules): _Source(names, rule, position, number)
        for state in _shared_states(view, names)[:1]
        for position, tensors in enumerate(saved(rule, names, state))
        for number in range(len(tensors))
    }


def _shared_states(view: View, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(state for state in view.states[names[0]] if all(state in view.states[name] for name in names))


def _dropped_vision_prefix(rules: Iterable[Rule], names: Collection[str]) -> list[Assumption]:
    for rule in rules:
        if OPTIONAL in rule.steps and rule.disk[0].template.startswith("vision_model."):
            tower = [name for name in names if rule.scope.match(name)]
            if tower and not any(rule.find(rule.disk, name) for name in tower):
                return [Assumption(VISION_PREFIX, is_usual=True)]
    return []


def _require_known(path: str, rule: Rule, name: str) -> None:
    if unknown := [step[0] for step in rule.steps if step[0] not in STEPS]:
        raise UnsupportedError(
            f"{path} has {name!r}, which transformers holds in memory and on disk in different forms, by a rule that "
            f"ckptlab lacks ({unknown[0]}). Merge it with format='safetensors' and let transformers save that.",
            *(path, "format"),
        )


def converted(path: str, rule: Rule, tensors: Tensors, config: Mapping[str, Any], saving: bool) -> Tensors:
    """Take tensors through a rule's steps: forwards to load them, or backwards to save them."""
    first = tensors[0][0]
    _require_known(path, rule, first.name)
    try:
        for step in rule.steps[::-1] if saving else rule.steps:
            tensors = _step(step, tensors, rule.disk if saving else rule.memory, config, saving)
    except (ValueError, IndexError):
        raise UnsupportedError(
            f"{path} has {first.name!r} of shape {first.shape} and dtype {first.dtype}, which cannot be cut or joined "
            f"as transformers does it for a {config.get('model_type')} model. Check that the config is this model's, "
            "or use format='safetensors'.",
            *(path, "config"),
        ) from None
    return tensors


STEPS = ("stack", "concat", "chunk", "split", "transpose", "deinterleave", "keep")


def _step(step: Step, tensors: Tensors, wanted: Collection[Any], config: Mapping[str, Any], saving: bool) -> Tensors:
    match step, saving:
        case ("keep",), _:
            return tensors
        case ("stack",), False:
            return [[stack(experts)] for experts in tensors]
        case ("stack",), True if len(tensors[0][0].shape) > 1:
            return [[unstacked(whole, at) for at in range(whole.shape[0])] for (whole,) in tensors]
        case (("concat", axis, *_), False) | (("chunk" | "split", axis), True):
            parts = [one for group in tensors for one in group]
            return [[concat(parts, range(len(parts[0].shape))[axis])]]
        case ("concat", axis, key), True:
            return [_chunks(tensors[0][0], axis, first_whole([config.get("text_config"), config], [key], 1) or 0)]
        case (("concat", axis), True) | (("chunk", axis), False):
            return [[one] for one in _chunks(tensors[0][0], axis, len(wanted))]
        case ("transpose", a, b), _:
            return [[_swapped(tensors[0][0], a, b)]]
        case ("deinterleave", axis), _:
            whole = tensors[0][0]
            halves = (2, whole.shape[axis] // 2) if saving else (whole.shape[axis] // 2, 2)
            pairs = reshape(whole, (*whole.shape[:axis], *halves, *whole.shape[axis + 1 :]))
            return [[reshape(_swapped(pairs, axis, axis + 1), whole.shape)]]
    raise ValueError(step)


def _chunks(tensor: Expression, axis: int, count: int) -> list[Expression]:
    axis = range(len(tensor.shape))[axis]
    if not count or tensor.shape[axis] % count:
        raise ValueError(f"{tensor.shape} has no {count} equal parts")
    length = tensor.shape[axis] // count
    return [narrow(tensor, axis, number * length, length) for number in range(count)]


def _swapped(tensor: Expression, a: int, b: int) -> Expression:
    axes = list(range(len(tensor.shape)))
    axes[a], axes[b] = axes[b], axes[a]
    return permute(tensor, tuple(axes))
