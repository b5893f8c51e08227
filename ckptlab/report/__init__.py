"""Dataframes in, report files out."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.report.contents import Contents
from ckptlab.report.folders import csv_files, parquet_files
from ckptlab.report.json_file import json_document
from ckptlab.report.markdown import markdown_page
from ckptlab.report.page import html_page
from ckptlab.report.workbook import excel_workbook
from ckptlab.storage.sink import Protected, write_output

__all__ = ["Contents", "write_report"]

# By the path's extension. One that gives a mapping makes a folder.
RENDERERS: dict[str, Callable[[Contents], bytes | Iterable[bytes] | Mapping[str, bytes | Iterable[bytes]]]] = {
    ".html": html_page,
    ".xlsx": excel_workbook,
    ".md": markdown_page,
    ".json": json_document,
    ".parquet": parquet_files,
    ".csv": csv_files,
    "": csv_files,
}


def write_report(path: str | os.PathLike[str], contents: Contents, *, protect: Protected, overwrite: bool) -> Path:
    """Write `contents` in the format that the extension of `path` names."""
    if not isinstance(path, str | os.PathLike):
        raise CkptlabError(f"Cannot write a report to {path!r}. Give a path, such as 'report.html'.")
    extension = Path(path).suffix.lower()
    render = RENDERERS.get(extension)
    if render is None:
        raise CkptlabError(
            f"Cannot write a report to {path}: there is no {extension} format. "
            "End the path in .html, .xlsx, .md or .json for one file, or in .csv or .parquet for a folder."
        )
    return write_output(path, render(contents), protect=protect, overwrite=overwrite)
