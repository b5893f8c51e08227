"""A report as a folder: every row of each frame as CSV, and a manifest for the rest."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from ckptlab.report.contents import Contents

MANIFEST_VERSION = 1
ROWS_AT_ONCE = 50_000
# A spreadsheet runs text that starts with one of these. The quote is here too, so that guarding can be undone.
GUARDED_STARTS = ("=", "+", "-", "@", "'")


def csv_files(contents: Contents) -> dict[str, bytes | Iterable[bytes]]:
    tables = {f"{name}.csv": _chunks(frame) for name, frame in contents.frames.items()}
    return {"manifest.json": _manifest(contents), **tables}


def _manifest(contents: Contents) -> bytes:
    manifest = {
        "format": "ckptlab-report",
        "version": MANIFEST_VERSION,
        "title": contents.title,
        "summary": dict(contents.summary),
        "assumptions": list(contents.assumptions),
        "tables": {
            name: {"file": f"{name}.csv", "rows": len(frame), "notes": list(frame.attrs.get("notes", ()))}
            for name, frame in contents.frames.items()
        },
    }
    return json.dumps(manifest, indent=2).encode() + b"\n"


def _chunks(frame: pd.DataFrame) -> Iterator[bytes]:
    for start in range(0, max(len(frame), 1), ROWS_AT_ONCE):
        rows = frame.iloc[start : start + ROWS_AT_ONCE]
        plain = pd.DataFrame({_field(name): _fields(values) for name, values in rows.items()})
        # With this line end, a lone carriage return in a name is quoted too, and so cannot start a new row.
        text = plain.to_csv(index=False, header=start == 0, lineterminator="\r\n")
        yield text.encode(errors="backslashreplace")


def _fields(values: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(values):
        return values
    codes, distinct = pd.factorize(values)
    fields = np.array([*map(_field, distinct), ""], dtype=object)  # a missing value has the code -1
    return pd.Series(fields[codes], index=values.index, dtype=object)


def _field(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(str, value))}]"
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(GUARDED_STARTS) else text
