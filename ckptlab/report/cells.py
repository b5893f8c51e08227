"""A frame's cells as text for people, the same in the report and in the explorer."""

from typing import Any, TypedDict

import pandas as pd

from ckptlab.basics.units import format_bytes, some


class Column(TypedDict):
    name: str
    numeric: bool
    cells: list[str]
    exact: list[str]  # what a rounded cell stands for; empty where nothing is rounded


def columns_of(frame: pd.DataFrame) -> list[Column]:
    return [_column(str(name), values) for name, values in frame.items()]


def _column(name: str, values: pd.Series) -> Column:
    numeric = bool(pd.api.types.is_numeric_dtype(values))
    # Through object, a nullable integer stays an integer.
    items = [None if absent else item for item, absent in zip(values.astype(object), values.isna(), strict=True)]
    if numeric and (name == "bytes" or name.endswith("_bytes")):
        cells = ["" if item is None else format_bytes(item) for item in items]
        exact = ["" if item is None else f"{item:,} bytes" for item in items]
    else:
        cells, exact = [_text(name, item) for item in items], [""] * len(items)
    return {"name": name, "numeric": numeric, "cells": cells, "exact": exact}


def _text(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        if column == "shape":
            return " \N{MULTIPLICATION SIGN} ".join(map(str, value)) or "scalar"
        return f"({', '.join(map(str, value))})"
    if isinstance(value, list):
        return some([str(item) for item in value])
    if isinstance(value, float):
        return f"{value:.6g}"
    is_count = pd.api.types.is_integer(value) and not column.endswith("rank")
    return f"{value:,}" if is_count else str(value)
