"""The Report tab: export what the explorer shows."""

from pathlib import PurePath
from typing import Any

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.parts import box, caption, path_field
from ckptlab.widgets.tabs.base import Tab, suggested_output, typed_output

EXTENSIONS = {"one HTML page": ".html", "a folder of CSV": ""}


class ReportTab(Tab):
    def __init__(self) -> None:
        self.out = path_field("Save as")
        self.format = ipywidgets.Dropdown(description="Format", options=EXTENSIONS)
        self.overwrite = ipywidgets.Checkbox(description="Overwrite if it exists", indent=False)
        self.job = JobPanel("Export", cancellable=False)
        self.format.observe(self._change_extension, "value")
        self.out.observe(self._follow_extension, "value")
        self.job.button.on_click(lambda _: self._start())
        super().__init__(
            caption("The page holds the summary, the plots and the tables, and works offline. CSV holds every row."),
            box("form", box("row", self.out, self.overwrite), box("row", self.format)),
            self.job,
        )

    def fill(self, checkpoint: Checkpoint) -> None:
        self.out.value = f"{suggested_output(checkpoint, 'report')}{self.format.value}"
        self.overwrite.value = False
        self.job.forget()

    def _change_extension(self, change: Any) -> None:
        if _extension(self.out.value) != change.new:
            self.out.value = self.out.value.strip().removesuffix(_extension(self.out.value)) + change.new

    def _follow_extension(self, change: Any) -> None:
        """The path decides the format, so the list must not say otherwise."""
        if _extension(change.new) in EXTENSIONS.values():
            self.format.value = _extension(change.new)

    def _start(self) -> None:
        with self.notice.during("Starting…"):
            checkpoint, out, overwrite = self.checkpoint, typed_output(self.out), self.overwrite.value

            def export() -> Outcome:
                return [("success", f"Wrote {checkpoint.report(out, overwrite=overwrite)}")]

            self.job.start(f"Writing {out}", export)


def _extension(path: str) -> str:
    return PurePath(path.strip()).suffix
