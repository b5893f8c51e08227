"""What a table's search box means."""

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from ckptlab.analysis.shards import OF_A_PIECE, Shards
from ckptlab.basics.units import parse_bytes, parse_number

Mask = npt.NDArray[np.bool_]

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
TERM = re.compile(r"(\w+)(>=|<=|[<>=:])(.*)")
FIRST_COLUMNS = ("rank", "state")  # "17" and "exp_avg" are also parts of many other cells


def matches(frame: pd.DataFrame, query: str) -> Mask:
    """Mark the rows that match every word of `query`. A word such as `rank=17` or `bytes>1MB` looks in one column."""
    columns = {str(name).lower(): values for name, values in frame.items()}
    kept = np.ones(len(frame), dtype=bool)
    for word in _words(query, columns):
        if (term := TERM.fullmatch(word)) and term[1] in columns:
            kept &= _in_column(columns[term[1]], term[2], term[3]) if term[3] else True
        else:
            kept &= _anywhere(columns, word)
    return kept


def narrowed(shards: Shards, query: str) -> tuple[Shards, str]:
    """Search shards without listing them, and return the words that need a list, such as `bytes>1MB`.

    Any other word is taken for a rank; or else looked for among the tensors; or else among the files.
    """
    runs, holders, left = shards.runs, shards.holders, []
    kept_runs, kept_holders = np.ones(len(runs), bool), np.ones(len(holders), bool)
    for word in _words(query, [*runs.columns, *holders.columns, *OF_A_PIECE]):
        if (term := TERM.fullmatch(word)) and term[1] in OF_A_PIECE:
            left += [word] if term[3] else []
        elif not matches(holders[["rank"]], word).any() and (found := matches(runs, word)).any():
            kept_runs &= found
        else:
            kept_holders &= matches(holders, word)
    return shards.where(kept_runs, kept_holders), " ".join(left)


def _words(query: str, columns: Collection[str]) -> list[str]:
    """Split a query, in which `rank 17` and `rank = 17` are both the one word `rank=17`."""
    query = re.sub(r"\s*([<>=:]=?)\s*", r"\1", query.lower())
    query = re.sub(r"(?<!\S)(\w+)\s+(?=[0-9])", lambda word: f"{word[1]}=" if word[1] in columns else word[0], query)
    return query.split()


def _anywhere(columns: dict[str, pd.Series], word: str) -> Mask | bool:
    if word in columns and pd.api.types.infer_dtype(columns[word]) == "boolean":
        return _in_column(columns[word], "=", "true")
    for name in FIRST_COLUMNS:
        if name in columns and (found := _in_column(columns[name], "=", word)).any():
            return found
    # Shapes are slow to search, and are searched only by name.
    plain = (values for values in columns.values() if pd.api.types.infer_dtype(values) != "mixed")
    return np.logical_or.reduce([_in_column(values, ":", word) for values in plain])


def _in_column(values: pd.Series, relation: str, word: str) -> Mask:
    """Compare numbers by value. In text, "=" asks for the whole cell and ":" for a part of it."""
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        if (number := _number(word, str(values.name).endswith("bytes"))) is None:
            return np.zeros(len(values), dtype=bool)
        return np.asarray(COMPARISONS.get(relation, operator.eq)(values.to_numpy(float, na_value=np.nan), number))
    if relation == "=":
        return _where_text(values, word.__eq__)
    part = rf"(?<![0-9]){word}(?![0-9])" if word.isdecimal() else re.escape(word)
    return _where_text(values, re.compile(part).search)


def _number(word: str, is_size: bool) -> float | None:
    try:
        return float(word)
    except ValueError:
        return parse_bytes(word) if is_size else parse_number(word)


def _where_text(values: pd.Series, accepts: Callable[[str], Any]) -> Mask:
    """Test each distinct value once, since names repeat over millions of shards."""
    try:
        codes, distinct = pd.factorize(values)
    except TypeError:  # lists
        codes, distinct = pd.factorize(values.map(str))
    texts = ("x".join(map(str, one)) if isinstance(one, tuple) else str(one).lower() for one in distinct)
    return np.array([*(bool(accepts(text)) for text in texts), False])[codes]  # a missing value has the code -1
