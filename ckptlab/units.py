"""Numbers for people to read. Frames hold plain numbers; these are only for display."""

BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def scale_of(value: float, steps: int) -> int:
    """The power of 1000 that brings `value` under 1000, below `steps`."""
    return next((power for power in range(steps) if abs(value) < 999.5 * 1000**power), steps - 1)


def format_bytes(count: float) -> str:
    power = scale_of(count, len(BYTE_UNITS))
    return f"{count / 1000**power:.3g} {BYTE_UNITS[power]}"


def format_count(count: float) -> str:
    suffixes = ("", "k", "M", "B", "T")
    power = scale_of(count, len(suffixes))
    return f"{count / 1000**power:.3g}{suffixes[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
