"""A dataframe in a widget. It is searched, sorted and paged in the kernel, so the browser holds only one page."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import traitlets

from ckptlab.analysis.shards import Shards
from ckptlab.report.cells import Column, columns_of
from ckptlab.storage.urls import without_secrets
from ckptlab.widgets.notice import explain
from ckptlab.widgets.parts import DRAWING, Listener, static
from ckptlab.widgets.search import matches, narrowed

PAGE_ROWS = 12
LONGEST_CELL = 2000  # characters
MOST_BUILT = 3_000_000  # rows of shards; more are built a page at a time


class TableWidget(Listener):
    """`frame` is what is on show. Of shards that are too many to build, it is those that the search leaves."""

    _esm = static("listen.js") + static("table.js")

    caption = traitlets.Unicode().tag(sync=True)
    query = traitlets.Unicode().tag(sync=True)
    sort_by = traitlets.Unicode().tag(sync=True)
    descending = traitlets.Bool().tag(sync=True)
    page = traitlets.Int().tag(sync=True)
    has_ticks = traitlets.Bool().tag(sync=True)
    ticked = traitlets.List(traitlets.Int()).tag(sync=True)  # positions in the frame
    view = traitlets.Dict().tag(sync=True)

    def __init__(self, caption: str = "") -> None:
        super().__init__(caption=caption)
        self._on_pick: Callable[[pd.Series], object] | None = None
        self._edition = 0
        self.show(pd.DataFrame())

    def show(self, frame: pd.DataFrame | Shards) -> None:
        with DRAWING:
            self.frame = self._whole = frame
            self._empty = _empty_columns(frame)
            self._rows: range | npt.NDArray[np.intp] = range(len(frame))
            self._picked, self._remark = -1, ""
            self._edition += 1
            self.sort_by, self.descending, self.query, self.page = "", False, "", 0
            self._send_page()

    def on_pick(self, callback: Callable[[pd.Series], object]) -> None:
        """Let rows be clicked. `callback` gets the row."""
        self._on_pick = callback
        self.on_msg(lambda _, content, __: self.pick(content["row"], content["edition"]))

    def on_tick(self, callback: Callable[[], object]) -> None:
        """Give each row that can be clicked a tick box too. `callback` is called when `ticked` changes."""
        self.has_ticks = True
        self.observe(lambda _: callback(), "ticked")

    def pick(self, row: int, edition: int | None = None) -> None:
        """Act on a click on a row. One on a frame that has since been replaced is dropped."""
        with DRAWING:
            if self._on_pick is not None and edition in (None, self._edition):
                self._picked = row
                self._send_page()
                self._on_pick(self.frame.take([row]).iloc[0])

    @traitlets.observe("query", "sort_by", "descending")
    def _select(self, _change: object) -> None:
        with DRAWING:
            try:
                rows = self._selected()
            except Exception as error:
                self.view = {"columns": [], "status": explain(error), "page": 0, "pages": 1}
                return
            self._rows, self.page = rows, 0
            self._send_page()

    def _selected(self) -> range | npt.NDArray[np.intp]:
        """Return the positions in `frame` of the rows to show, in order."""
        frame, query = self._whole, self.query
        if isinstance(frame, Shards):
            self.frame, query = narrowed(frame, query)
            self._edition, self._picked, self._remark = self._edition + 1, -1, ""
            if not (query or self.sort_by):
                return range(len(self.frame))
            if len(self.frame) > MOST_BUILT:
                wish = f"search for {query}" if query else "sort"
                self._remark = f". These are too many to {wish}. Search for a name or a rank first."
                return range(len(self.frame))
            frame = self.frame.frame()
        rows = np.flatnonzero(matches(frame, query))
        return rows[_order(frame[self.sort_by].iloc[rows], self.descending)] if self.sort_by in frame else rows

    @traitlets.observe("page")
    def _send_page(self, _change: object = None) -> None:
        with DRAWING:
            count, total = len(self._rows), len(self._whole)
            pages = max(-(-count // PAGE_ROWS), 1)
            page = min(max(self.page, 0), pages - 1)
            first = page * PAGE_ROWS
            rows = np.array(self._rows[first : first + PAGE_ROWS], np.intp)
            status = f"{first + 1:,} to {first + len(rows):,} of {count:,}" if count else "No rows"
            if count < total:
                status += f" (filtered from {total:,})"
            view = {
                "columns": _columns(self.frame.take(rows).drop(columns=self._empty)),
                "status": status + self._remark,
                "page": page,
                "pages": pages,
            }
            picking = {"rows": rows.tolist(), "picked": self._picked, "edition": self._edition}
            self.view = view | (picking if self._on_pick else {})


def _empty_columns(frame: pd.DataFrame | Shards) -> list[str]:
    """List the columns that no row has a value in, such as a plain model's `scheme`. They are not drawn."""
    if isinstance(frame, Shards) or frame.empty:
        return []
    return [name for name in frame.columns[frame.head(1).isna().all()] if frame[name].isna().all()]


def _columns(page: pd.DataFrame) -> list[Column]:
    columns = columns_of(page)
    for column, (_, values) in zip(columns, page.items(), strict=True):
        if pd.api.types.is_float_dtype(values) and not any(column["exact"]):
            column["exact"] = column["cells"]
            column["cells"] = ["" if pd.isna(value) else f"{value:.4g}" for value in values]
        cells = map(without_secrets, column["cells"])
        column["cells"] = [cell[:LONGEST_CELL] + "…" * (len(cell) > LONGEST_CELL) for cell in cells]
    return columns


def _order(values: pd.Series, descending: bool) -> npt.NDArray[np.intp]:
    """The positions of `values` in sorted order, with the missing ones last."""
    if not (pd.api.types.is_numeric_dtype(values) or getattr(values.dtype, "ordered", False)):
        try:
            codes, distinct = pd.factorize(values)
        except TypeError:  # lists
            codes, distinct = pd.factorize(values.map(str))
        keys = [_natural(value) for value in distinct]
        places = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
        values = pd.Series(np.append(places, np.nan)[codes])
    return values.reset_index(drop=True).sort_values(ascending=not descending, kind="stable").index.to_numpy()


def _natural(value: object) -> Any:
    """A key that puts layer 2 before layer 10."""
    if isinstance(value, tuple):
        return value
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d{1,18})", str(value)))]
