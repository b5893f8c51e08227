"""A frame's cells as exact, plain values, for the formats that programs read."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

ROWS_AT_ONCE = 50_000


def batches(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """At least one, so that an empty table still has its heading."""
    return (frame.iloc[start : start + ROWS_AT_ONCE] for start in range(0, max(len(frame), 1), ROWS_AT_ONCE))


def converted(values: pd.Series, convert: Callable[[Any], Any]) -> list[Any]:
    """`convert` of each cell, which is None where it is missing."""
    if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.is_integer_dtype(values):
        codes, distinct = pd.factorize(values)  # a missing cell has the code -1
        return list(map([*map(convert, distinct.tolist()), convert(None)].__getitem__, codes.tolist()))
    items = values.astype(object).where(values.notna(), None).tolist()
    # Millions of rows share a few thousand names and shapes. By identity, as a list has no hash and True equals 1.
    results = {key: convert(item) for key, item in dict(zip(map(id, items), items, strict=True)).items()}
    return list(map(results.__getitem__, map(id, items)))


def plain(value: Any) -> Any:
    """What strict JSON can hold, in text that UTF-8 can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    return str(value).encode(errors="backslashreplace").decode()


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), allow_nan=False, ensure_ascii=False, indent=indent)


def scalar(value: Any) -> Any:
    """A plain value for one cell of a spreadsheet, where a list becomes JSON."""
    return as_json(value) if isinstance(value, list | tuple | dict) else plain(value)
