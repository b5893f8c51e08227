"""The rules by which transformers 5 turns a model's names on disk into its names in memory, and back.

They are held in transformers_names.json, which tests/peers/scripts/on_torch/name_rules.py writes. Its `rules` are lists
of `[names on disk, names in memory, *steps]`, in the order of loading. Its `models` say which lists each class uses,
and under which prefix; "@text_config" stands for the lists of whichever model that part of the config describes,
and "?" for lists that are not known.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

from ckptlab.models.family import architecture_of

Step = tuple[Any, ...]  # what loading does to the tensors, such as ("stack",) or ("concat", 1)
OPTIONAL: Step = ("optional",)  # of a prefix that loading adds or drops, and that a newly made model is saved without


class Spelling(NamedTuple):
    """Part of a name. In a template, `*` is an expert's number and `\\1` is what the other side's pattern captured."""

    pattern: re.Pattern[str]
    template: str


class Found(NamedTuple):
    """Where a name has one of a rule's spellings."""

    before: str
    after: str
    captured: str
    position: int  # of the spelling among those of its side
    number: int  # the expert's, or 0

    def spelt(self, spelling: Spelling, number: int = 0) -> str:
        return self.before + spelling.template.replace("*", str(number)).replace("\\1", self.captured) + self.after


class Rule(NamedTuple):
    scope: re.Pattern[str]  # the prefix of the inner model that it belongs to
    disk: tuple[Spelling, ...]
    memory: tuple[Spelling, ...]
    steps: tuple[Step, ...]

    @property
    def only_renames(self) -> bool:
        return self.steps in ((), (OPTIONAL,))

    def find(self, side: tuple[Spelling, ...], name: str) -> Found | None:
        if (scope := self.scope.match(name)) is None:
            return None
        rest = name[scope.end() :]
        for position, spelling in enumerate(side):
            if match := spelling.pattern.search(rest):
                number = match.groupdict().get("number")
                captured = (match[1] or "") if match.re.groups and number is None else ""
                return Found(
                    scope[0] + rest[: match.start()], rest[match.end() :], captured, position, int(number or 0)
                )
        return None


def rules_of(config: Mapping[str, Any]) -> list[Rule]:
    """List the rules of the model that a config describes. A class that is not transformers' own has none."""
    return list(_rules(_group(config), config, ""))


def knows_inner_models(config: Mapping[str, Any]) -> bool:
    """Return whether `rules_of` is sure to have the rules of the model's inner models too."""
    return ["", "?"] not in _group(config)["scopes"]


def may_lack_rules(config: Mapping[str, Any]) -> bool:
    """Return whether a config's class is unknown, and either its model type has rules or it is newer than they are."""
    versions = (
        re.findall(r"[0-9]{1,9}", str(one))[:2] for one in (config.get("transformers_version"), _data()["transformers"])
    )
    theirs, ours = (tuple(map(int, version)) for version in versions)
    return "classes" not in _group(config) and (str(config.get("model_type")) in _data()["models"] or theirs > ours)


def name_loaded(name: str, rules: Iterable[Rule]) -> str:
    """Return a name on disk after the rules that only rename."""
    for rule in rules:
        if rule.only_renames and (found := rule.find(rule.disk, name)):
            name = found.spelt(rule.memory[0])
    return name


def name_saved(name: str, reversed_rules: Iterable[Rule]) -> str:
    """Return a name in memory after the rules that only rename."""
    for rule in reversed_rules:
        if rule.only_renames and (found := rule.find(rule.memory, name)):
            name = found.spelt(rule.disk[0])
    return name


def _group(config: Mapping[str, Any]) -> Mapping[str, Any]:
    groups = _data()["models"].get(str(config.get("model_type")), ())
    architecture = architecture_of(config).removeprefix("FSDP")  # fully_shard renames the class
    return next((one for one in groups if not architecture or architecture in one["classes"]), {"scopes": []})


def _rules(group: Mapping[str, Any], config: Mapping[str, Any], outer: str) -> Iterator[Rule]:
    for prefix, key, *default_type in group["scopes"]:
        scope = outer + prefix.replace(".", r"\.")
        if not key.startswith("@"):
            for disk, memory, *steps in _data()["rules"].get(key, ()):
                yield Rule(re.compile(scope), _side(disk), _side(memory), tuple(map(tuple, steps)))
            continue
        inner = given if isinstance(given := config.get(key[1:]), Mapping) else {}
        groups = _data()["models"].get(str(inner.get("model_type", *default_type)), ())
        if chosen := next((one for one in groups if one.get("inner")), groups and groups[0]):
            yield from _rules(chosen, inner, scope)


def _side(spellings: Any) -> tuple[Spelling, ...]:
    return tuple(map(_spelling, spellings if isinstance(spellings, list) else [spellings]))


def _spelling(entry: str | Mapping[str, str]) -> Spelling:
    if isinstance(entry, str):
        pattern, template = entry, re.sub(r"^\^|\\(?=\.)", "", entry)
    else:
        pattern, template = entry["pattern"], entry["template"]
    if "*." in template:
        pattern = re.sub(r"\*\\?\.", lambda _: r"(?P<number>\d+)\.", pattern)
    ends_a_word = r"(?!\w)" if pattern[-1:].isalnum() else ""
    return Spelling(re.compile(pattern + ends_a_word), template)


@functools.cache
def _data() -> Any:
    return json.loads(resources.files("ckptlab.models").joinpath("transformers_names.json").read_text())
