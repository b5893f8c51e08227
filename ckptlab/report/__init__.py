"""Dataframes in, report files out."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from ckptlab.analysis.shards import Shards
from ckptlab.errors import CkptlabError
from ckptlab.report.contents import EVERY_BYTE, HEADERS, LAYOUT, UNREADABLE, ReportContents
from ckptlab.report.folders import csv_files, parquet_files, stale_tables
from ckptlab.report.incident import incident_report
from ckptlab.report.json_file import json_document
from ckptlab.report.markdown import markdown_page
from ckptlab.report.page import html_page
from ckptlab.report.workbook import MOST_ROWS, SAMPLE_ROWS, excel_workbook
from ckptlab.storage.sinks.outputs import Content, Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import without_secrets

__all__ = [
    "EVERY_BYTE",
    "HEADERS",
    "LAYOUT",
    "UNREADABLE",
    "ReportContents",
    "enough_of",
    "incident_report",
    "require_room",
    "write_report",
]

Renderer = Callable[[ReportContents], Content | Mapping[str, Content]]

# By the path's extension. One that gives a mapping makes a folder.
RENDERERS: dict[str, Renderer] = {
    ".html": html_page,
    ".xlsx": excel_workbook,
    ".md": markdown_page,
    ".json": json_document,
    ".parquet": parquet_files,
    ".csv": csv_files,
    "": csv_files,
}


def require_room(output: Output, protect: Protected) -> None:
    """Refuse an output as `write_report` would, so that no long check is run in vain."""
    if _renderer(output) in (csv_files, parquet_files):
        output.sink(protect)
    else:
        output.require_room_for_file(protect)


def enough_of(shards: Shards) -> pd.DataFrame:
    """Build the rows that a report holds in memory: all, or of very many only the start."""
    if len(shards) <= MOST_ROWS:
        return shards.frame()
    start = shards.take(np.arange(SAMPLE_ROWS))
    start.attrs["rows"] = len(shards)
    return start


def write_report(output: Output, contents: ReportContents, protect: Protected) -> Path | str:
    """Write `contents` in the format that the output's extension names."""
    content = _renderer(output)(contents)
    if isinstance(content, Mapping):
        return output.write_folder(content, protect, stale_tables)
    return output.write_file(content, protect)


def _renderer(output: Output) -> Renderer:
    path = without_secrets(os.fspath(output.path))
    extension = PurePath(path).suffix.lower()
    if extension not in RENDERERS:
        advice = "End the path in .html, .xlsx, .md or .json for one file, or in .csv or .parquet for a folder."
        raise CkptlabError(f"Cannot write a report to {path}: there is no {extension} format. {advice}", path)
    return RENDERERS[extension]
