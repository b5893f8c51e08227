"""A form that exports the report."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import ipywidgets

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.checkpoint import open as open_checkpoint
from ckptlab.api.options import REPORT_OPTIONS
from ckptlab.api.reporting import write_report
from ckptlab.basics.options import options_of
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.widgets.code import Code, Name, StorageOptions, call, hints_of, opening
from ckptlab.widgets.form import Form, connect
from ckptlab.widgets.job import JobPanel, JobStrip
from ckptlab.widgets.parts import box, choice, given, on_enter, tick
from ckptlab.widgets.paths import OutputField, require_room, suggested_output, suggested_place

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


class Damaged(NamedTuple):
    """A checkpoint that does not open."""

    path: str
    hints: Mapping[str, Any]


class ReportForm(ipywidgets.VBox):
    def __init__(self, storage_options: StorageOptions, strip: JobStrip) -> None:
        self._storage_options = storage_options
        self._source: Checkpoint | Damaged | None = None
        self.out, self.format = OutputField("Save as"), choice("Kind", EXTENSIONS)
        self.overwrite, self.code = tick("Replace an earlier output"), Code()
        self.writer = JobPanel("Export", self._start, self.overwrite)
        self.writer.strip = strip
        options = [*REPORT_OPTIONS, *options_of(Output)]
        self.form = Form(options, without=("sync", "storage_options"), own={"overwrite": self.overwrite})
        on_enter(self.out, self.writer.button)
        self.format.observe(self._change_extension, "value")
        self.out.observe(self._follow_extension, "value")
        self.form.on_change(self._follow)
        self.form.submit_with(self.writer.button)
        super().__init__([box("row", self.format, self.out), self.form, self.writer, self.code])
        connect(self)
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def show(self, source: Checkpoint | Damaged) -> None:
        if source != self._source:
            self._source = source
            self.form.show()
            if isinstance(source, Checkpoint):
                self.out.show(suggested_output(source, "report") + self.format.value)
            else:
                self.out.show(suggested_place(source.path, _protected(source), "report") + self.format.value)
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
        if (source := self._source) is None:
            return
        path, options, stored = self._path, self.form.values, self._storage_options
        if isinstance(source, Checkpoint):
            if "diff" in options:
                hints = given(hints=hints_of(source) or None)
                options["diff"] = Name(call("ckptlab.open", options["diff"], **hints, storage_options=stored))
            self.code.show(opening(source, stored), "ck", f"# {call('ck.report', path, **options)}")
        else:
            reading = given(hints=source.hints or None) | {"storage_options": stored}
            line = call("ckptlab.write_report", source.path, path, **options, **reading)
            self.code.show(call("ckptlab.check", source.path, **reading), f"# {line}")
        overwrite, is_file = self.overwrite.value, not self.format.label.startswith("folder")
        self.form.unmark()
        storage: dict[str, Any] = (
            {"source_store": source._index.store} if isinstance(source, Checkpoint) else {"storage_options": stored}
        )
        self.writer.vet(lambda: require_room(path, _protected(source), overwrite, is_file=is_file, **storage))

    def _start(self) -> None:
        if (source := self._source) is not None:
            self.out.show(self._path)
            out, options = self.out.use(), self.form.values
            self.form.fields["diff"].use_all()
            work = partial(self._write, source, out, **options)
            self.writer.start(f"Writing {out}", work, lambda path: [("success", f"Wrote {path}")])

    def _write(self, source: Checkpoint | Damaged, out: str, **options: Any) -> object:
        if not isinstance(source, Checkpoint):
            return write_report(source.path, out, hints=source.hints, storage_options=self._storage_options, **options)
        if "diff" in options:  # another step of the same model needs the same hints
            options["diff"] = open_checkpoint(options["diff"], None, hints_of(source), self._storage_options)
        return source.report(out, **options)


def _protected(source: Checkpoint | Damaged) -> Protected:
    return source._index.protected if isinstance(source, Checkpoint) else Protected((source.path,))


def _extension(path: str) -> str:
    return EXTENSION.findall(path.strip())[0].lower()
