"""Numbers as people read and write them. Frames hold plain numbers."""

import numbers
import re
from decimal import Decimal
from typing import Any

BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
NUMBER = re.compile(
    r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,9}|[0-9]{1,30}(?:_[0-9]{3}){0,9})(?:\.[0-9]{1,30})?(?:e\+?[0-9]{1,2})?",
    re.IGNORECASE,
)
SIZE = re.compile(rf"({NUMBER.pattern})\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def scale_of(value: float, steps: int) -> int:
    """Return the power of 1000 that brings `value` under 1000, below `steps`."""
    return next((power for power in range(steps) if abs(value) < 999.5 * 1000**power), steps - 1)


def format_bytes(count: float) -> str:
    power = scale_of(count, len(BYTE_UNITS))
    return f"{count / 1000**power:.3g} {BYTE_UNITS[power]}"


def parse_number(text: str) -> int | float | None:
    """Read a number such as "1,024", "5e9" or "0.5". A whole one is an int, and text that is no number is None."""
    if not NUMBER.fullmatch(text := text.strip()):
        return None
    number = Decimal(text.replace(",", ""))
    return int(number) if number == int(number) else float(number)


def parse_bytes(text: str, *, bare_gigabytes: bool = False) -> int | None:
    """Read a size such as "5GB", "5G", "80 GiB" or "5e9". Text that is no size is None.

    With `bare_gigabytes`, a number under 1,000 that has no unit counts gigabytes.
    """
    if not (match := SIZE.fullmatch(text.strip())):
        return None
    number, (prefix, binary, byte) = Decimal(match[1].replace(",", "")), match.groups()[1:]
    if bare_gigabytes and number < 1000 and not (prefix or byte):
        prefix = "g"
    return int(number * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_count(count: float) -> str:
    suffixes = ("", "k", "M", "B", "T")
    power = scale_of(count, len(suffixes))
    return f"{count / 1000**power:.3g}{suffixes[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], most: int = 3) -> str:
    """List the first few names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def is_whole(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
