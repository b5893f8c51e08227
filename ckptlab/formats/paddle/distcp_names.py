"""Which parameter, and which of its states, each key of a distributed checkpoint is."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.errors import HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.nesting import WEIGHT_KEYS
from ckptlab.formats.paddle.names import COUNTERS, MASTERS, state_name

MASTER_SUFFIX = ".w_0"  # after the model's own name; an internal name ends so too


class Meaning(NamedTuple):
    name: str
    state: str


def meanings_of(builder: IndexBuilder, keys: Sequence[str], paths: Mapping[str, Sequence[str]]) -> dict[str, Meaning]:
    """`paths` has each key's place in the nested dict that was saved."""
    places = {key: tuple(map(str, paths.get(key) or (key,))) for key in keys}
    holder = _holder(builder, {place[0] for place in places.values() if len(place) > 1})
    optimizers = {place[0] for place in places.values() if len(place) > 1 and state_name(place[-1])} - {holder}
    own = {
        key: ".".join(place[1:]) if holder else key
        for key, place in places.items()
        if (place[0] == holder if holder else place[0] not in optimizers) and MASTERS not in place
    }
    known = {
        *own.values(),
        *(name.parameter for place in places.values() if (name := state_name(place[-1])) and name.dotted),
    }
    meanings: dict[str, Meaning] = {}
    taken: set[Meaning] = set()
    for key, place in places.items():
        meaning = _meaning(own.get(key, place[-1]), key in own, MASTERS in place, known)
        meanings[key] = (
            meaning if meaning and (meaning not in taken or meaning.state in COUNTERS) else Meaning(key, UNNAMED)
        )
        taken.add(meanings[key])
    return meanings


def _holder(builder: IndexBuilder, containers: Collection[str]) -> str | None:
    """The key that the model's state dict was saved under."""
    hinted = builder.hints.weights_key
    if hinted is not None and containers and hinted not in containers:
        advice = f"Give one of {sorted(containers)} as 'weights_key'."
        raise HintError(f"{builder} has nothing under {hinted!r}. {advice}", builder, "weights_key")
    return next((key for key in (hinted, *WEIGHT_KEYS) if key in containers), None)


def _meaning(key: str, in_model: bool, in_masters: bool, known: Collection[str]) -> Meaning | None:
    if in_masters:
        return Meaning(key, MASTER) if key in known else None
    if name := state_name(key):
        return Meaning(name.parameter, name.state) if name.is_counter or name.parameter in known else None
    parameter = key.removesuffix(MASTER_SUFFIX)
    if parameter != key and (parameter in known or parameter.endswith((".weight", ".bias"))):
        return Meaning(parameter, MASTER)
    return Meaning(key, WEIGHT) if in_model else None
