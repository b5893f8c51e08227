"""What every tab shares."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.checkpoint import open as open_checkpoint
from ckptlab.errors import CkptlabError
from ckptlab.widgets.code import Code, hints_of, opening
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import clear_panels, wait_for
from ckptlab.widgets.parts import DRAWING, StyleSheet, box, set_visible

Source = str | os.PathLike[str] | Checkpoint

OUTPUT_FOLDER = "ckptlab-output"


class Tab(ipywidgets.VBox):
    """One view of a checkpoint. A subclass gives its widgets, starts their work in `fill`, and says it in `python`."""

    def __init__(self, source: Source | None = None) -> None:
        self._checkpoint: Checkpoint | None = None
        self.notice, self.code = Notice(), Code()
        self.body = box("stack", *self.build(), self.code)
        super().__init__([StyleSheet(), self.notice, self.body])
        self.add_class("ckptlab").add_class("ckptlab-tab")
        self.reset()
        if source is not None:
            self.show(source if isinstance(source, Checkpoint) else open_checkpoint(source))
            self.wait()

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

    def wait(self) -> Self:
        """Return once all that was asked for is drawn."""
        wait_for(self)
        return self

    def act(self, action: Callable[..., object], *args: Any) -> None:
        """Do what a control asks, and bring the Python up to date."""
        with self.notice.catching():
            if self._checkpoint is not None:
                action(*args)
                self.code.show(opening(self.checkpoint), *self.python())

    def watch(self, *controls: ipywidgets.Widget, then: Callable[[], object] = lambda: None) -> None:
        for control in controls:
            control.observe(lambda _: self.act(then), "value")

    def __repr__(self) -> str:
        return f"<ckptlab {type(self).__name__}: run this cell in JupyterLab to see it live>"


def open_like(checkpoint: Checkpoint, path: str) -> Checkpoint:
    """Another step of the same model needs the same hints."""
    return open_checkpoint(path, hints=hints_of(checkpoint))


def opening_like(checkpoint: Checkpoint, path: str) -> str:
    hints = hints_of(checkpoint)
    return f"ckptlab.open({path!r}, hints={hints!r})" if hints else repr(path)


def suggested_output(checkpoint: Checkpoint, kind: str) -> str:
    """A path with no extension under the working folder, named for the checkpoint."""
    source = Path(checkpoint.path)
    # A step folder's name, such as global_step500, does not tell one run from another.
    is_step = checkpoint.step is not None and source.name.endswith(str(checkpoint.step)) and "step" in source.name
    name = f"{source.parent.name}-{source.name}" if is_step else source.name
    return str(Path.cwd() / OUTPUT_FOLDER / f"{name.replace('.', '-')}-{kind}")
