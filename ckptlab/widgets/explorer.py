"""The explorer: a header, and tabs that are each computed when first shown."""

import os

import anywidget
import ipywidgets

from ckptlab import bundled
from ckptlab.checkpoint import Checkpoint
from ckptlab.checkpoint import open as open_checkpoint
from ckptlab.errors import HintError
from ckptlab.widgets.header import Header
from ckptlab.widgets.parts import set_visible, static
from ckptlab.widgets.tabs import Tab, make_tabs

Source = str | os.PathLike[str] | Checkpoint

HOW_TO_HINT = "To give a hint, run ckptlab.explore(ckptlab.open(path, hints={...})) in a cell."


class StyleSheet(anywidget.AnyWidget):
    _esm = 'export default { render({ el }) { el.style.display = "none"; } };'
    _css = static("explorer.css")


class Explorer(ipywidgets.VBox):
    """`checkpoint` is the one on show, or None. `tabs` holds the views by title."""

    def __init__(self, source: Source | None = None) -> None:
        self.checkpoint: Checkpoint | None = None
        self.header = Header(self.load)
        self.tabs: dict[str, Tab] = make_tabs()
        self._deck = ipywidgets.Tab(list(self.tabs.values()), titles=list(self.tabs))
        self._deck.observe(lambda _: self._fill_current_tab(), "selected_index")
        super().__init__([StyleSheet(), self.header, self._deck])
        self.add_class("ckptlab")
        self._show(None)
        if source is not None:
            self.load(source)

    def load(self, source: Source) -> None:
        """Show another checkpoint. If it does not open, the header says why."""
        path = source.path if isinstance(source, Checkpoint) else os.fspath(source)
        self.header.show_path(path)
        # The last checkpoint's numbers must never stand under this one's path.
        self._show(None)
        with self.header.notice.during(f"Opening {path}"):
            self._show(source if isinstance(source, Checkpoint) else _open(path))

    def select(self, title: str) -> Tab:
        """Bring a tab to the front."""
        self._deck.selected_index = list(self.tabs).index(title)
        return self.tabs[title]

    def _show(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        self.header.show(checkpoint)
        for tab in self.tabs.values():
            tab.reset()
        set_visible(self._deck, checkpoint is not None)
        self._fill_current_tab()

    def _fill_current_tab(self) -> None:
        if self.checkpoint is not None and self._deck.selected_index is not None:
            self._deck.children[self._deck.selected_index].show(self.checkpoint)

    def __repr__(self) -> str:
        return "<ckptlab explorer: run this cell in JupyterLab to see it live>"


def _open(path: str) -> Checkpoint:
    try:
        return open_checkpoint(path)
    except HintError as error:
        raise HintError(f"{error}\n{HOW_TO_HINT}") from error


def explore(path_or_checkpoint: Source | None = None) -> Explorer:
    """The explorer, opened on a checkpoint or a path, or else on the first sample."""
    if path_or_checkpoint is None:
        return Explorer(next(iter(bundled.samples().values()), None))
    return Explorer(path_or_checkpoint)
