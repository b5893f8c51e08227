"""A base model's weights, reached by the names that an adapter has for them.

An adapter has the names of the live model. The base's files may have others, and may hold its experts one by one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptlab.errors import DamagedError
from ckptlab.models.name_rules import Rule, name_loaded, rules_of
from ckptlab.models.ties import tied_names
from ckptlab.transforms.disk_names import converted
from ckptlab.view.expressions import Expression, cast


class _Group(NamedTuple):
    """Tensors on disk that a rule turns into tensors in memory, together."""

    rule: Rule
    names: list[dict[int, str]]  # on disk: for each spelling of the rule, by the expert's number


class Base:
    """A base model that a fold changes. `weights` has its tensors under its own names."""

    def __init__(
        self, path: str, weights: Mapping[str, Expression], config: Mapping[str, Any], modules: Collection[str]
    ) -> None:
        """`modules` are those that the adapter changes. They show whether the two models' prefixes differ."""
        self.path, self.config, self._rules = path, config, rules_of(config)
        self._prefixes = "", ""  # the adapter's, and what the base has in its place
        self._index(dict(weights))
        theirs, ours = self._matching_prefixes(modules)
        if theirs and not ours:  # as the published GPT-2 lacks "transformer."
            weights = {theirs + name: weight for name, weight in weights.items()}
            self._index({alias: weights[name] for alias, name in tied_names(config, weights).items()} | weights)
        else:
            self._prefixes = theirs, ours

    def _index(self, weights: dict[str, Expression]) -> None:
        self.weights, self.before = weights, dict(weights)
        self._places: dict[str, str | tuple[_Group, int]] = {}
        self._equals = defaultdict[Expression, list[str]](list)
        converters, groups = [rule for rule in self._rules if not rule.only_renames], dict[str, _Group]()
        for own, weight in weights.items():
            self._equals[weight].append(own)
            name = name_loaded(own, self._rules)
            matches = ((rule, found) for rule in converters if (found := rule.find(rule.disk, name)))
            if (match := next(matches, None)) is None:
                self._places[name] = own
                continue
            rule, found = match
            loaded = [found.spelt(spelling) for spelling in rule.memory]
            group = groups.setdefault(loaded[0], _Group(rule, [{} for _ in rule.disk]))
            group.names[found.position][found.number] = own
            self._places |= {one: (group, position) for position, one in enumerate(loaded)}
        self.live_names = list(self._places)
        self._places = {own: own for own in weights} | self._places  # as transformers 4 has them in memory too
        self._leaves = defaultdict[str, list[str]](list)
        for name in self._places:
            module, _, leaf = name.rpartition(".")
            self._leaves[module].append(leaf)

    def _matching_prefixes(self, modules: Collection[str]) -> tuple[str, str]:
        """Return the prefixes under which the base has every module, as for a bare model and one with a head."""
        if all(map(self.parameters, modules)):
            return "", ""
        first = max(modules, key=len)
        for theirs in ("", f"{first.partition('.')[0]}."):
            rest, inner = first.removeprefix(theirs), [name.removeprefix(theirs) for name in modules]
            live = (name.rpartition(".")[0] for name in self.live_names)
            prefixes = {module.removesuffix(rest) for module in live if f".{module}".endswith(f".{rest}")}
            fits = [ours for ours in prefixes if all(ours + name in self._leaves for name in inner)]
            if len(fits := [ours for ours in fits if "language_model." in ours] or fits) == 1:
                return theirs, fits[0]
        return "", ""

    def live_name(self, name: str) -> str:
        """Return an adapter's name with the base's prefix."""
        theirs, ours = self._prefixes
        return ours + name.removeprefix(theirs) if name.startswith(theirs) else name

    def _spellings(self, name: str) -> list[str]:
        return [self.live_name(name), name_loaded(self.live_name(name), self._rules), name]

    def _place(self, name: str) -> str | tuple[_Group, int] | None:
        return next((self._places[one] for one in self._spellings(name) if one in self._places), None)

    def parameters(self, module: str) -> list[str]:
        """List the names of the tensors that a module holds itself."""
        modules = (one.rpartition(".")[0] for one in self._spellings(f"{module}.weight"))
        leaves = next((self._leaves[one] for one in modules if one in self._leaves), [])
        return [f"{module}.{leaf}" for leaf in leaves]

    def own_name(self, name: str) -> str | None:
        """Return the base's name for a tensor, if it holds it as one."""
        return place if isinstance(place := self._place(name), str) else None

    def tied_to(self, name: str) -> list[str]:
        """List the base's own names for a tensor and for those that were tied to it."""
        own = self.own_name(name)
        return self._equals[self.before[own]] if own in self.before else []

    def has_parted_ties(self) -> bool:
        """Return whether any tensors that were tied now differ."""
        ties = (names for names in self._equals.values() if len(names) > 1)
        return any(len({self.weights[name] for name in names if name in self.weights}) > 1 for names in ties)

    def get(self, name: str) -> Expression | None:
        if (place := self._place(name)) is None or isinstance(place, str):
            return None if place is None else self.weights[place]
        return self._loaded(place[0])[place[1]]

    def __getitem__(self, name: str) -> Expression:
        if (tensor := self.get(name)) is None:
            raise KeyError(name)
        return tensor

    def set(self, name: str, tensor: Expression, with_ties: bool = False) -> None:
        """Replace a tensor, or add one."""
        if (place := self._place(name)) is None:
            place = self._places[name] = name
        if isinstance(place, str):
            self.weights |= dict.fromkeys([place, *(self.tied_to(name) if with_ties else ())], tensor)
            return
        group, position = place
        loaded = [[cast(tensor, one.dtype) if at == position else one] for at, one in enumerate(self._loaded(group))]
        saved = converted(self.path, group.rule, loaded, self.config, saving=True)
        for names, tensors in zip(group.names, saved, strict=True):
            self.weights |= {names[number]: one for number, one in enumerate(tensors)}

    def _loaded(self, group: _Group) -> list[Expression]:
        count = max(map(len, group.names))
        if any(names.keys() != set(range(count)) for names in group.names):
            example = next(name for names in group.names for name in names.values())
            cause = f"{self.path} lacks some of the tensors that transformers joins with {example!r}"
            raise DamagedError(f"{cause}. Give the whole model as base.", self.path, "base")
        tensors = [[self.weights[names[number]] for number in range(count)] for names in group.names]
        return [one for (one,) in converted(self.path, group.rule, tensors, self.config, saving=False)]
