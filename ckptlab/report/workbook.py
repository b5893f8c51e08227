"""A report as an Excel workbook: a summary, and a sheet of real numbers for each frame."""

import io
from collections.abc import Iterator
from typing import Any

import pandas as pd
import xlsxwriter

from ckptlab.report.contents import ReportContents, label
from ckptlab.report.values import batches, converted, scalar

MOST_ROWS, MOST_CHARACTERS, MOST_EXACT = 1_048_575, 32_767, 10**15  # Excel's: under a heading, in a cell, in a number
SAMPLE_ROWS = 10_000  # of a table that does not fit, where a million would take minutes and still not add up
CUT_CELL = " … (cut short; a .parquet, .csv or .json report holds it all)"
WIDEST = 70  # characters


def excel_workbook(contents: ReportContents) -> bytes:
    output = io.BytesIO()
    shown = {name: rows if (rows := contents.rows(name)) <= MOST_ROWS else SAMPLE_ROWS for name in contents.frames}
    with xlsxwriter.Workbook(output, {"constant_memory": True}) as book:
        _add_summary(book, contents, shown)
        for name, frame in contents.frames.items():
            cut = f" (first {shown[name]:,})" if shown[name] < contents.rows(name) else ""
            _add_table(book, name + cut, frame.head(shown[name]))
    return output.getvalue()


def _add_summary(book: Any, contents: ReportContents, shown: dict[str, int]) -> None:
    sheet = book.add_worksheet("summary")
    sheet.set_column(0, 0, 20, book.add_format({"bold": True, "valign": "top"}))
    sheet.set_column(1, 1, 110, book.add_format({"text_wrap": True, "valign": "top"}))
    for row, cells in enumerate(_summary(contents, shown)):
        for column, text in enumerate(cells):
            _write(sheet, row, column, scalar(text))


def _summary(contents: ReportContents, shown: dict[str, int]) -> Iterator[tuple[str, ...]]:
    yield contents.heading, contents.title
    yield from contents.summary.items()
    if contents.conclusion:
        yield "Verdict", contents.conclusion
    yield "Findings", f"{contents.verdict}. {contents.scope}"
    yield from (("Assumed", text) for text in contents.assumptions)
    yield from (("Note", text) for text in contents.gaps)
    yield ()
    for name in contents.frames:
        yield label(name), "\n".join([contents.caption(name), *contents.notes(name, shown[name])])


def _add_table(book: Any, title: str, frame: pd.DataFrame) -> None:
    sheet = book.add_worksheet(title)
    bold, thousands = book.add_format({"bold": True, "bottom": 1}), book.add_format({"num_format": "#,##0"})
    for column, (name, values) in enumerate(frame.items()):
        is_count = pd.api.types.is_integer_dtype(values) and not name.endswith("rank")
        sheet.set_column(column, column, _width(name, values), thousands if is_count else None)
        _write(sheet, 0, column, scalar(name), bold)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(frame), len(frame.columns) - 1)
    for row, cells in enumerate(_rows(frame), start=1):
        for column, value in enumerate(cells):
            _write(sheet, row, column, value)


def _rows(frame: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    for rows in batches(frame):
        yield from zip(*(converted(values, scalar) for _, values in rows.items()), strict=True)


def _width(name: str, values: pd.Series) -> int:
    """Room for the filter's button, and for a number's commas: Excel shows one that does not fit as ####."""
    numeric = pd.api.types.is_numeric_dtype(values)
    sample = [values.min(), values.max()] if numeric else converted(values.head(SAMPLE_ROWS), scalar)
    return min(max(len(str(cell)) for cell in [name, *sample]) + 5, WIDEST)


def _write(sheet: Any, row: int, column: int, value: Any, *style: Any) -> None:
    """Never `sheet.write`, which would take some text for a formula or a link."""
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < MOST_EXACT):
        sheet.write_number(row, column, value)
    elif value is not None:
        text = str(value)
        if len(text) > MOST_CHARACTERS:
            text = text[: MOST_CHARACTERS - len(CUT_CELL)] + CUT_CELL
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would pass this on as XML
            sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], *style)
        else:
            sheet.write_string(row, column, text, *style)
