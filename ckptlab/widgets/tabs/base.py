"""What every tab shares."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import ipywidgets

from ckptlab.analysis.workload import workload_of
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.checkpoint import open as open_checkpoint
from ckptlab.api.options import STEP_SETTINGS
from ckptlab.errors import CkptlabError
from ckptlab.widgets.code import Code, StorageOptions, call, hints_of, opening
from ckptlab.widgets.form import connect
from ckptlab.widgets.job import JobPanel, JobStrip
from ckptlab.widgets.notice import Notice, Pointer
from ckptlab.widgets.panel import clear_panels, wait_for
from ckptlab.widgets.parts import DRAWING, StyleSheet, box, descendants, given, set_visible
from ckptlab.widgets.verdicts import Verdicts

Source = str | os.PathLike[str] | Checkpoint


def opened(
    source: Source, hints: Mapping[str, Any] | None, storage_options: StorageOptions, rescue: bool = False
) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    return open_checkpoint(source, hints=hints, storage_options=storage_options, rescue=rescue)


class Tab(ipywidgets.VBox):
    """One view of a checkpoint. A subclass gives its widgets, starts their work in `fill`, and says it in `python`."""

    writer: Any = None  # the JobPanel that writes an output, if the tab has one

    def __init__(self, source: Source | None = None, storage_options: StorageOptions = None) -> None:
        self.storage_options = storage_options
        self._checkpoint: Checkpoint | None = None
        self.notice, self.code = Notice(), Code()
        self.body = box("stack", *self.build(), self.code)
        self.jobs = [part for part in descendants(self.body) if isinstance(part, JobPanel)]
        strip = JobStrip(lambda: [self.body])
        super().__init__([StyleSheet(), strip, self.notice, self.body])
        self.add_class("ckptlab").add_class("ckptlab-tab")
        self.join(Verdicts(), strip)
        self.reset()
        if source is not None:
            self.show(opened(source, None, storage_options))
            self.wait()

    def join(self, verdicts: Verdicts, strip: JobStrip, *pointers: Pointer) -> None:
        """Share verdicts, the strip of jobs and other forms with the page that the tab is part of."""
        self.verdicts = verdicts
        connect(self, *pointers)
        for job in self.jobs:
            job.strip = strip
        if self.writer is not None:
            self.writer.objection = lambda: verdicts.objection(self.checkpoint)

    def build(self) -> list[ipywidgets.Widget]:
        raise NotImplementedError

    def fill(self) -> None:
        raise NotImplementedError

    def python(self) -> list[str]:
        """The lines that give what is on show, once `ck` is open."""
        raise NotImplementedError

    @property
    def checkpoint(self) -> Checkpoint:
        if self._checkpoint is None:
            raise CkptlabError("No checkpoint is open. Choose a sample, or type a path.")
        return self._checkpoint

    def show(self, checkpoint: Checkpoint) -> None:
        with DRAWING:
            if checkpoint is not self._checkpoint:
                self.reset()
                self._checkpoint = checkpoint
                self.act(self.fill)
                set_visible(self.body, True)

    def reset(self) -> None:
        """Forget the checkpoint, and what was chosen for it."""
        self._checkpoint = None
        self.notice.clear()
        set_visible(self.body, False)
        clear_panels(self.body)
        for job in self.jobs:
            job.let_go()
            job.vet(None)

    def wait(self) -> Self:
        """Return once all that was asked for is drawn."""
        wait_for(self)
        return self

    def act(self, action: Callable[..., object], *args: Any) -> None:
        """Do what a control asks, and bring the Python up to date."""
        with self.notice.catching():
            if self._checkpoint is not None:
                action(*args)
                self.code.show(opening(self.checkpoint, self.storage_options), *self.python())

    def watch(self, *controls: ipywidgets.Widget, then: Callable[[], object] = lambda: None) -> None:
        for control in controls:
            control.observe(lambda _: self.act(then), "value")

    def saved_settings(self) -> dict[str, Any]:
        """Return what the checkpoint saved of each of `STEP_SETTINGS`, for `Form.say_saved`."""
        workload = workload_of(self.checkpoint._index)
        return {one.name: getattr(workload, one.name) for one in STEP_SETTINGS if one.name != "config"}

    def open_like(self, checkpoint: Checkpoint, path: str) -> Checkpoint:
        """Open another step of the same model, which needs the same hints."""
        return opened(path, hints_of(checkpoint), self.storage_options)

    def opening_like(self, path: str) -> str:
        hints = given(hints=hints_of(self.checkpoint) or None)
        return call("ckptlab.open", path, **hints, storage_options=self.storage_options)

    def __repr__(self) -> str:
        return f"<ckptlab {type(self).__name__}: run this cell in JupyterLab to see it live>"
