"""A form that exports the report."""

from pathlib import PurePath
from typing import Any

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.widgets.code import Code, call, opening
from ckptlab.widgets.job import JobPanel
from ckptlab.widgets.parts import box, choice, given, path_field, tick, typed_path
from ckptlab.widgets.tabs.base import suggested_output

EXTENSIONS = {
    "HTML page": ".html",
    "Excel": ".xlsx",
    "Markdown": ".md",
    "JSON": ".json",
    "folder of CSV": ".csv",
    "folder of Parquet": ".parquet",
}


class ReportForm(ipywidgets.VBox):
    def __init__(self) -> None:
        self._checkpoint: Checkpoint | None = None
        self.out, self.format = path_field("Save as"), choice("Kind", EXTENSIONS)
        self.overwrite, self.code = tick("Overwrite if it exists"), Code()
        self.writer = JobPanel("Export", self._start, self.overwrite, stops=False)
        self.format.observe(self._change_extension, "value")
        self.out.observe(self._follow_extension, "value")
        self.overwrite.observe(lambda _: self._show_code(), "value")
        super().__init__([box("row", self.format, self.out), self.writer, self.code])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def show(self, checkpoint: Checkpoint) -> None:
        if checkpoint is not self._checkpoint:
            self._checkpoint, self.overwrite.value = checkpoint, False
            self.out.value = f"{suggested_output(checkpoint, 'report')}{self.format.value}"
            self.writer.forget()
            self._show_code()

    def _change_extension(self, change: Any) -> None:
        if _extension(self.out.value) != change.new:
            self.out.value = self.out.value.strip().removesuffix(_extension(self.out.value)) + change.new

    def _follow_extension(self, change: Any) -> None:
        """The path decides the format, so the list must not say otherwise."""
        if _extension(change.new) in EXTENSIONS.values():
            self.format.value = _extension(change.new)
        self._show_code()

    def _show_code(self) -> None:
        if self._checkpoint is not None:
            line = call("ck.report", self.out.value.strip(), **given(overwrite=self.overwrite.value))
            self.code.show(opening(self._checkpoint), line)

    def _start(self) -> None:
        if (checkpoint := self._checkpoint) is not None:
            out, overwrite = typed_path(self.out), self.overwrite.value
            self.writer.start(
                f"Writing {out}",
                lambda **_: checkpoint.report(out, overwrite=overwrite),
                lambda path: [("success", f"Wrote {path}")],
            )


def _extension(path: str) -> str:
    return PurePath(path.strip()).suffix
