"""Dataframes in, report files out: one offline HTML page, or a folder of CSV."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.report.contents import Contents
from ckptlab.report.csv_folder import csv_files
from ckptlab.report.page import html_page
from ckptlab.storage.sink import Protected, write_output

__all__ = ["Contents", "write_report"]

# By the path's extension. One that gives bytes makes a file, and one that gives a mapping makes a folder.
RENDERERS: dict[str, Callable[[Contents], bytes | Mapping[str, bytes | Iterable[bytes]]]] = {
    ".html": html_page,
    "": csv_files,
}


def write_report(path: str | os.PathLike[str], contents: Contents, *, protect: Protected, overwrite: bool) -> Path:
    """Write `contents` in the format that the extension of `path` names."""
    extension = Path(path).suffix.lower()
    render = RENDERERS.get(extension)
    if render is None:
        raise CkptlabError(
            f"Cannot write a report to {path}: there is no {extension} format. "
            "End the path in .html for one page, or give it no extension for a folder of CSV files."
        )
    return write_output(path, render(contents), protect=protect, overwrite=overwrite)
