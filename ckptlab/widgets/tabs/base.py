"""What every tab shares."""

from pathlib import Path

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.errors import CkptlabError
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import box, set_visible

OUTPUT_FOLDER = "ckptlab-output"


class Tab(ipywidgets.VBox):
    """One view of a checkpoint. A subclass gives its widgets, and fills them in `fill`."""

    def __init__(self, *children: ipywidgets.Widget) -> None:
        self.notice = Notice()
        self.body = box("stack", *children)
        self._checkpoint: Checkpoint | None = None
        super().__init__([self.notice, self.body])
        self.add_class("ckptlab-stack")
        self.reset()

    @property
    def checkpoint(self) -> Checkpoint:
        if self._checkpoint is None:
            raise CkptlabError("No checkpoint is open. Choose a sample, or type a path.")
        return self._checkpoint

    def show(self, checkpoint: Checkpoint) -> None:
        if checkpoint is self._checkpoint:
            return
        self.reset()
        self._checkpoint = checkpoint
        with self.notice.during("Working…"):
            self.fill(checkpoint)
            set_visible(self.body, True)

    def reset(self) -> None:
        self._checkpoint = None
        self.notice.clear()
        set_visible(self.body, False)

    def fill(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError


def suggested_output(checkpoint: Checkpoint, kind: str) -> Path:
    """A path with no extension under the working folder, named for the checkpoint."""
    source = Path(checkpoint.path)
    # A step folder's name, such as global_step500, does not tell one run from another.
    is_step = checkpoint.step is not None and source.name.endswith(str(checkpoint.step)) and "step" in source.name
    name = f"{source.parent.name}-{source.name}" if is_step else source.name
    return Path.cwd() / OUTPUT_FOLDER / f"{name.replace('.', '-')}-{kind}"


def typed_output(field: ipywidgets.Text) -> str:
    if not field.value.strip():
        raise CkptlabError(f"Type where to write, in the box named {field.description}.")
    return field.value.strip()
