"""What a method of combining models has to say, and the settings that it may take."""

from __future__ import annotations

import math
from argparse import BooleanOptionalAction
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from ckptlab.basics.options import FLAG, Kind, Option, kind, literal
from ckptlab.basics.units import is_whole, plural
from ckptlab.engine.passes import Passes
from ckptlab.errors import CkptlabError
from ckptlab.view.expressions import Expression

Terms = tuple[Expression, ...]  # one tensor, in fp32 or fp64, as each model has it and then as the base has it


class Method:
    """A way to make one tensor of several. Making a method refuses the settings that do not fit it."""

    name: str
    defaults: Mapping[str, Any]  # of the settings that it takes; None where the user must say
    has_base = False
    passes = 0  # how often `measure` calls `Passes.run`

    def __init__(self, models: int, given: Mapping[str, Any]) -> None:
        if stray := [name for name, value in given.items() if value is not None and name not in self.defaults]:
            cause = f"The method {self.name} takes {' and '.join(self.defaults)}, and no {stray[0]}"
            raise CkptlabError(f"{cause}. Drop it, or choose another method.", None, stray[0], "method")
        defaults: dict[str, Any] = {
            **self.defaults,
            **({"weights": [1.0] * models} if "weights" in self.defaults else {}),
        }
        self.settings = {name: value if given[name] is None else given[name] for name, value in defaults.items()}
        self.weights: Sequence[float] = self.settings.get("weights", [1.0] * models)
        if len(self.weights) != models:
            cause = f"Cannot share {plural(len(self.weights), 'weight')} among {plural(models, 'model')}"
            raise CkptlabError(f"{cause}. Give a weight for each model, and none for the base.", None, "weights")

    def measure(self, tensors: Sequence[Terms], passes: Passes) -> Sequence[Any]:
        """Return what `combined` needs to know of each tensor. It is called only if the method has `passes`."""
        raise NotImplementedError

    def combined(self, name: str, terms: Terms, dtype: str, measured: Any) -> Expression:
        """Return the tensor. `measured` is None with no passes, and while the job is only being laid out."""
        raise NotImplementedError

    def shares(self) -> list[float]:
        """Return the weights, divided by their sum if the setting `normalize` is on."""
        total = sum(self.weights) if self.settings["normalize"] else 1
        if abs(total) <= 1e-9 * max(map(abs, self.weights)) * self.settings["normalize"] or not math.isfinite(total):
            cause = f"The weights {self.weights} add up to {total:.3g}, so they cannot be divided by their sum"
            raise CkptlabError(f"{cause}. Change them, or give normalize=False.", None, "weights")
        return [weight / total for weight in self.weights]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not -1e38 < float(value) < 1e38:  # fp32 must hold it
        raise ValueError
    return float(value)


def _numbers(value: Any) -> list[float]:
    value = literal(value) if isinstance(value, str) else value
    if isinstance(value, Mapping | set):
        raise TypeError
    return [_number(one) for one in (value if isinstance(value, Iterable) else [value])]


def _between(wanted: str, low: float, high: float) -> Kind:
    def clean(value: Any) -> float:
        if not low <= (number := _number(value)) <= high:
            raise ValueError
        return number

    return Kind(wanted, clean, "number", (), {"metavar": "X"})


NUMBERS = Kind("a list of finite numbers", _numbers, "json", (), {"metavar": "W,W,..."})
SETTINGS = (
    Option("weights", NUMBERS, "A weight for each model, which may be negative. By default each is 1."),
    Option(
        "t",
        _between("a number from 0 to 1", 0, 1),
        "Where `slerp` stops, from 0 at the first model to 1 at the second.",
        label="t",
        example="0.5",
    ),
    Option(
        "density",
        _between("a number above 0, up to 1", 1e-30, 1),
        "The share of each model's changes that TIES and DARE keep. By default it is 1.",
        example="0.5",
    ),
    Option(
        "seed",
        kind("a whole number from 0", lambda value: is_whole(value, 0), "number", metavar="N"),
        "Chooses the changes that DARE keeps. By default it is 0.",
        example="7",
    ),
    Option(
        "scale",
        _between("a finite number", -math.inf, math.inf),
        "A factor on the combined changes, which mergekit calls `lambda`. By default it is 1.",
        example="1.2",
    ),
    Option(
        "normalize",
        FLAG._replace(argument={"action": BooleanOptionalAction}),
        "Divide by the sum of the weights. By default `linear` and `ties` do, and the others do not.",
    ),
)
