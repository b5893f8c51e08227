"""The types of settings. Each converts as leniently as DeepSpeed's pydantic models do, or raises ValueError."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import PurePosixPath
from typing import Any

Kind = Callable[[Any], Any]

AUTO = "auto"
TRUTHS = dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True)
TRUTHS |= dict.fromkeys(("0", "off", "f", "false", "n", "no"), False)
WHOLE_TEXT = re.compile(r"([+-]?[0-9]+(?:_[0-9]+)*)(?:\.0+)?")


class FractionError(ValueError):
    """A fraction where a count belongs. Releases of DeepSpeed on pydantic 1 rounded it down."""


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


def flag(value: Any) -> bool:
    if isinstance(value, str) and value.lower() in TRUTHS:
        return TRUTHS[value.lower()]
    if isinstance(value, Real) and value in (0, 1):
        return bool(value)
    raise ValueError("true or false")


def whole(least: float = -math.inf, most: float = math.inf) -> Kind:
    wanted = "a whole number" + f" from {least}" * math.isfinite(least) + f" to {most}" * math.isfinite(most)

    def convert(value: Any) -> int:
        if isinstance(value, str) and (match := WHOLE_TEXT.fullmatch(value.strip())):
            value = int(match[1])
        fits = isinstance(value, Integral) or (isinstance(value, float) and abs(value) < 2**63)
        if not (fits and least <= int(value) <= most and least <= value):
            raise ValueError(wanted + ", without quotes" * isinstance(value, str))
        if value != int(value):
            raise FractionError(wanted)
        return int(value)

    return convert


def share(*, ends: bool = True) -> Kind:
    wanted = "a number from 0 to 1" if ends else "a number above 0 and below 1"

    def convert(value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(wanted) from None
        if not (0 <= number <= 1 if ends else 0 < number < 1):
            raise ValueError(wanted)
        return number

    return convert


def one_of(*choices: str) -> Kind:
    def convert(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return value

    return convert


def optional(kind: Kind) -> Kind:
    return lambda value: None if value is None else kind(value)


def interval(least: float = -math.inf) -> Kind:
    """A count that may stay "auto", and so cannot be other text."""

    def convert(value: Any) -> int:
        if isinstance(value, str):
            raise ValueError('"auto" or a whole number, without quotes')
        return whole(least)(value)

    return convert


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return str(PurePosixPath(value))


def names(value: Any) -> list[str]:
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple | set) or not all(isinstance(name, str) for name in listed):
        raise ValueError("a name or a list of names")
    return list(dict.fromkeys(listed))


def mapping_or_empty(value: Any) -> dict[str, Any]:
    return {} if value is None else mapping(value)


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("a section in braces")
    return dict(value)
