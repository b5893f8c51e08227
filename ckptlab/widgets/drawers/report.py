"""A form that exports the report."""

import re
from typing import Any

import ipywidgets

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.basics.options import options_of
from ckptlab.storage.sinks.outputs import Output
from ckptlab.widgets.code import Code, StorageOptions, call, opening
from ckptlab.widgets.form import Form, connect
from ckptlab.widgets.job import JobPanel, JobStrip
from ckptlab.widgets.parts import box, choice, given, on_enter, tick
from ckptlab.widgets.paths import PathField, require_room, suggested_output

EXTENSIONS = {
    "HTML page": ".html",
    "Excel": ".xlsx",
    "Markdown": ".md",
    "JSON": ".json",
    "folder of CSV": ".csv",
    "folder of Parquet": ".parquet",
}
# Ours, at the end or before a URL's query. It is empty if there is none: the end of `llama-1.5b` is part of the name.
EXTENSION = re.compile(rf"(?i:\.(?:{'|'.join(one[1:] for one in EXTENSIONS.values())}))?(?=/?$|\?[\w.-]+=)")


class ReportForm(ipywidgets.VBox):
    def __init__(self, storage_options: StorageOptions, strip: JobStrip) -> None:
        self._storage_options = storage_options
        self._checkpoint: Checkpoint | None = None
        self.out, self.format = PathField("Save as"), choice("Kind", EXTENSIONS)
        self.overwrite, self.code = tick("Replace an earlier output"), Code()
        self.writer = JobPanel("Export", self._start, self.overwrite, stops=False)
        self.writer.strip = strip
        self.form = Form(options_of(Output), without=("sync", "storage_options"), own={"overwrite": self.overwrite})
        on_enter(self.out, self.writer.button)
        self.format.observe(self._change_extension, "value")
        self.out.observe(self._follow_extension, "value")
        self.overwrite.observe(lambda _: self._follow(), "value")
        super().__init__([box("row", self.format, self.out), self.writer, self.code, self.form])
        connect(self)
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def show(self, checkpoint: Checkpoint) -> None:
        if checkpoint is not self._checkpoint:
            self._checkpoint, self.overwrite.value = checkpoint, False
            self.out.show(suggested_output(checkpoint, "report") + self.format.value)
            self.writer.let_go()
            self._follow()

    @property
    def _path(self) -> str:
        """The path that was typed, with the extension of the chosen kind."""
        return self.out.path and EXTENSION.sub(self.format.value, self.out.path, count=1)

    def _change_extension(self, change: Any) -> None:
        if _extension(self.out.path) != change.new:
            self.out.show(self._path)

    def _follow_extension(self, change: Any) -> None:
        """Typing one of our extensions is a way to choose the kind."""
        if _extension(change.new) in EXTENSIONS.values():
            self.format.value = _extension(change.new)
        self._follow()

    def _follow(self) -> None:
        if self._checkpoint is not None:
            line = call("ck.report", self._path, **given(overwrite=self.overwrite.value))
            self.code.show(opening(self._checkpoint, self._storage_options), "ck", f"# {line}")
            path, source, overwrite = self._path, self._checkpoint._index.protected, self.overwrite.value
            is_file = not self.format.label.startswith("folder")
            self.form.unmark()
            self.writer.vet(lambda: require_room(path, source, overwrite, is_file=is_file))

    def _start(self) -> None:
        if (checkpoint := self._checkpoint) is not None:
            self.out.show(self._path)
            out, overwrite = self.out.use(), self.overwrite.value
            self.writer.start(
                f"Writing {out}",
                lambda **_: checkpoint.report(out, overwrite=overwrite),
                lambda path: [("success", f"Wrote {path}")],
            )


def _extension(path: str) -> str:
    return EXTENSION.findall(path.strip())[0].lower()
