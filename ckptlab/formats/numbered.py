"""What the numbers in the names of files and folders count: steps, or the ranks and parts of one save."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

NUMBER = re.compile("[0-9]{1,30}")
BEFORE_A_PART = re.compile(r"(rank|shard|part|node|gpu|proc|worker|(?<![a-z])[tpmd]p)[_.=-]?$")
BEFORE_A_STEP = re.compile(r"(step|iter|iteration|epoch|(?<![a-z])(ep|ba))s?[_.=-]?$")
BEFORE_A_COUNT = re.compile(r"[_.-]?of[_.-]?([0-9]{1,6})")
# A higher number may be an adapter's rank, and one after `tp` a degree.
SECOND_PART = re.compile(r"(rank|shard|part|(?<![a-z])mp_)[_.=-]?0*1(?![0-9])")
NAMES_STEPS = re.compile(r"step|iter|epoch|checkpoint|ckpt|(?<![a-z])ep[_-]ba(?![a-z])")


class Numbered(NamedTuple):
    stem: str  # the name without its numbers
    steps: tuple[int, ...]
    parts: tuple[int, ...]  # of ranks, stages or shards
    others: tuple[int, ...]
    total: int | None  # the 4 of "1-of-4"

    @property
    def save(self) -> object:
        """Equal for the names that may be of one save."""
        return self.stem, self.steps, self.others if self.parts else None


def numbered(name: str) -> Numbered:
    name, count = name.lower(), None
    steps, parts, others = list[int](), list[int](), list[int]()
    for match in NUMBER.finditer(name):
        before, total = name[: match.start()], BEFORE_A_COUNT.match(name, match.end())
        count = int(total[1]) if total else count
        kind = parts if total or BEFORE_A_PART.search(before) else steps if BEFORE_A_STEP.search(before) else others
        kind.append(int(match[0]))
    return Numbered(NUMBER.sub("", name), tuple(steps), tuple(parts), tuple(others), count)


def are_steps(names: Iterable[str]) -> bool:
    """Say whether these are one series of steps, and so differ in no rank."""
    kinds = {(one.stem, one.parts) for one in map(numbered, names)}
    return len(kinds) == 1 and bool(NAMES_STEPS.search(kinds.pop()[0]))


def are_ranks(names: Iterable[str]) -> bool:
    """Say whether these names of one save number its ranks or parts. `rank8` beside `rank16` is an adapter's rank."""
    parts = {part for name in names for part in numbered(name).parts}
    return any(part <= 1 or part + 1 in parts for part in parts)


def of_one_save(name: str, names: Iterable[str]) -> list[str]:
    """Return those of `names` that, by their numbers, may be of the save of `name`."""
    save = numbered(name).save
    return [other for other in names if numbered(other).save == save] or [name]


def neighbours(name: str, names: Iterable[str]) -> dict[int, str]:
    """Return, for each number in `name` that has no label, a name of its save that differs in that number alone."""
    ours, found = numbered(name).others, {}
    for other in of_one_save(name, names):
        places = [
            place for place, pair in enumerate(zip(ours, numbered(other).others, strict=False)) if len({*pair}) > 1
        ]
        if len(places) == 1:
            found[places[0]] = other
    return found


def has_gaps(names: Sequence[str]) -> bool:
    """Say whether the numbering shows that a file of this save is not among `names`."""
    found = list(map(numbered, names))
    if found[0].total is not None:
        return len(names) < found[0].total
    for column in map(set, zip(*(one.parts or one.others for one in found), strict=True)):
        if len(column) > 1 and max(column) >= len(column) + (min(column) == 1):
            return True
    return len(names) == 1 and bool(SECOND_PART.search(names[0].lower()))
