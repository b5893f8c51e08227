"""What an import into any trainer requires of its source."""

from __future__ import annotations

from collections.abc import Container

from ckptlab.basics.units import some
from ckptlab.core.table import ADAM_MOMENTS, MASTER, REMAINDER, WEIGHT
from ckptlab.errors import UnsupportedError
from ckptlab.view.view import View

WEIGHTS_ALONE = "Merge it with format='hf', and import those weights alone"


def names_with_moments(view: View, buffers: Container[str], trainer: str) -> list[str]:
    """Return the parameters if all of them have Adam's moments, or nothing if none has. Refuse any other state."""
    kinds = {name: {*held} - {WEIGHT, MASTER, REMAINDER} for name, held in view.states.items() if name not in buffers}
    if not (found := set[str]().union(*kinds.values())):
        return []
    if others := found - {*ADAM_MOMENTS}:
        cause = f"has the optimizer state {some(sorted(others))}, and only Adam's moments go to {trainer}"
    elif bare := [name for name, states in kinds.items() if states != {*ADAM_MOMENTS}]:
        cause = f"has no optimizer state for {view.tensor(bare[0]).name!r}, and {trainer} needs it for every parameter"
    else:
        return list(kinds)
    raise UnsupportedError(f"{view.path} {cause}. {WEIGHTS_ALONE}.", view.path)
