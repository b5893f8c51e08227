"""Reading numbers out of saved settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckptlab.basics.units import is_whole


def first_whole(settings: Iterable[Any], keys: Iterable[str], least: int = 0) -> int | None:
    """Return the first whole number under any of `keys`, the best key first, in any of the dicts among `settings`."""
    dicts = [one for one in settings if isinstance(one, Mapping)]
    found = (_as_whole(one.get(key)) for key in keys for one in dicts)
    return next((int(value) for value in found if is_whole(value, least)), None)


def _as_whole(value: Any) -> Any:
    """Convert 32.0 and "32", which people write too."""
    is_digits = isinstance(value, str) and value.isdecimal() and len(value) < 20
    return int(value) if is_digits or (isinstance(value, float) and value.is_integer()) else value
