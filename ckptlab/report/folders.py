"""A report as a folder: every row of each frame as CSV or Parquet, and a manifest for the rest."""

import contextlib
import csv
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ckptlab.errors import DamagedError
from ckptlab.report.contents import FORMAT, ReportContents
from ckptlab.report.values import as_json, converted, plain, scalar
from ckptlab.storage.folders import Folder

# A spreadsheet runs text that starts with one of these. The quote is here too, so that guarding can be undone.
GUARDED_STARTS = ("=", "+", "-", "@", "'")
MANIFEST = "manifest.json"

Files = dict[str, bytes | Iterable[bytes]]


def csv_files(contents: ReportContents) -> Files:
    return _folder(contents, ".csv", _csv)


def parquet_files(contents: ReportContents) -> Files:
    return _folder(contents, ".parquet", _parquet)


def _folder(
    contents: ReportContents, extension: str, encode: Callable[[ReportContents, str], Iterator[bytes]]
) -> Files:
    manifest = as_json(contents.manifest(extension), indent=2) + "\n"
    tables = {name + extension: encode(contents, name) for name in contents.frames}
    return {**tables, MANIFEST: manifest.encode()}


def stale_tables(names: Collection[str], out: Folder) -> list[str]:
    """Return the tables that an earlier report in `out` lists, and that a report of these `names` lacks."""
    with contextlib.suppress(DamagedError, AttributeError, KeyError, TypeError):  # it is no manifest of ours
        if (manifest := out.files[MANIFEST].json())["format"] == FORMAT:
            listed = {table["file"] for table in manifest["tables"].values()}
            return sorted(listed.intersection(out.files).difference(names))
    return []


def _csv(contents: ReportContents, name: str) -> Iterator[bytes]:
    yield _lines([map(_field, contents.frames[name].columns)])
    for rows in contents.pages(name):
        yield _lines(zip(*(converted(values, _field) for _, values in rows.items()), strict=True))


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    # With this line end, a lone carriage return in a name is quoted too, and so cannot start a new row.
    csv.writer(text, lineterminator="\r\n").writerows(rows)
    return text.getvalue().encode()


def _field(value: Any) -> Any:
    if type(value) is int:  # most cells, and so worth a short cut
        return value
    field = scalar(value)
    return f"'{field}" if isinstance(value, str) and field.lstrip().startswith(GUARDED_STARTS) else field


def _parquet(contents: ReportContents, name: str) -> Iterator[bytes]:
    """Write a row group for each page of a table that is too long to build."""
    start = _typed_frame(contents.frames[name])
    if contents.is_whole(name):
        yield start.to_parquet(index=False, compression="zstd")
        return
    found, out = pa.Schema.from_pandas(start, preserve_index=False), _Outbox()
    schema = pa.schema([one.with_type(_for_any_page(one.type)) for one in found], found.metadata)
    with pq.ParquetWriter(out, schema, compression="zstd") as writer:
        for page in contents.pages(name):
            writer.write_table(pa.Table.from_pandas(_typed_frame(page), schema, preserve_index=False))
            yield out.taken()
    yield out.taken()


def _for_any_page(kind: pa.DataType) -> pa.DataType:
    """Widen the type of a column of shards. Its first rows may have few names, or only the shapes of scalars."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type)
    return pa.list_(pa.int64()) if pa.types.is_list(kind) else kind


class _Outbox(io.BytesIO):
    """A file that holds only what was written since it was last emptied."""

    def taken(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def _typed_frame(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({plain(name): _typed(values) for name, values in frame.items()})


def _typed(values: pd.Series) -> pd.Series:
    """A Parquet column has one type. Saved settings may have several, and then each becomes JSON."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.rename_categories(plain)
    if values.dtype != object:
        return values
    kinds = set().union(*set(converted(values, _kinds)))
    uniform = len(kinds) <= 1 or (len(kinds) == 2 and "list" in kinds and all("list" in kind for kind in kinds))
    convert = plain if uniform and not any("other" in kind for kind in kinds) else _json_or_none
    return pd.Series(converted(values, convert), index=values.index, dtype=object)


def _kinds(value: Any) -> frozenset[str]:
    """Such as {"int"}, or {"list", "list of int"}. A missing value has none."""
    value = plain(value)
    if isinstance(value, list):
        return frozenset(["list", *(f"list of {_kind(item)}" for item in value)])
    return frozenset([] if value is None else [_kind(value)])


def _kind(value: Any) -> str:
    fits = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63)
    return type(value).__name__ if fits else "other"


def _json_or_none(value: Any) -> str | None:
    return None if value is None else as_json(value)
