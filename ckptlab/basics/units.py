"""Numbers as people read and write them. Frames hold plain numbers."""

import numbers
import re
from typing import Any

BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]+)?)\s*(?:(?:([kmgt])(i?))?b)?", re.IGNORECASE)


def scale_of(value: float, steps: int) -> int:
    """The power of 1000 that brings `value` under 1000, below `steps`."""
    return next((power for power in range(steps) if abs(value) < 999.5 * 1000**power), steps - 1)


def format_bytes(count: float) -> str:
    power = scale_of(count, len(BYTE_UNITS))
    return f"{count / 1000**power:.3g} {BYTE_UNITS[power]}"


def parse_bytes(text: str) -> int | None:
    """From such as "5GB", "80 GiB" or "4096". None if it is no size."""
    if not (match := SIZE.fullmatch(text.strip())):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_count(count: float) -> str:
    suffixes = ("", "k", "M", "B", "T")
    power = scale_of(count, len(suffixes))
    return f"{count / 1000**power:.3g}{suffixes[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def is_whole(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
