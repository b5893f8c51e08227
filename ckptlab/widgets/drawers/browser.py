"""A folder's subfolders, and the checkpoints that `scan` finds under it."""

import os
from collections.abc import Callable
from pathlib import Path

import ipywidgets
import pandas as pd

from ckptlab import bundled
from ckptlab.scanning import scan
from ckptlab.storage.folders import natural_key
from ckptlab.widgets.code import Code, call
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Rows
from ckptlab.widgets.parts import box, on_enter, path_field, typed_path

COLUMNS = ["checkpoint", "verdict", "step", "format", "bytes", "reason"]


class FolderBrowser(ipywidgets.VBox):
    def __init__(self, on_choose: Callable[[str], None]) -> None:
        self._place = Path.cwd()
        self.folder, self.notice, self.code = path_field("Look in"), Notice(), Code()
        self.buttons = {name: ipywidgets.Button(description=name) for name in ("Go", "Up", "Samples")}
        self.folders = Rows(none="No folders here.")
        self.found = Rows("Click a checkpoint to open it.", "No checkpoint lies under this folder.")
        self.buttons["Go"].on_click(lambda _: self._go_to_typed())
        self.buttons["Up"].on_click(lambda _: self.go(self._place.parent))
        self.buttons["Samples"].on_click(lambda _: self.go(bundled.programs().parent))
        on_enter(self.folder, self.buttons["Go"])
        self.folders.table.on_pick(lambda row: self.go(Path(row.name)))
        self.found.table.on_pick(lambda row: on_choose(row.name))
        lists = box("pair", self.folders, self.found).add_class("ckptlab-browser")
        super().__init__([box("row", self.folder, *self.buttons.values()), self.notice, lists, self.code])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def start_near(self, path: str) -> None:
        """At the run's folder, where the other steps are; or in the working folder."""
        place = Path(os.path.expanduser(path))
        if not (path and os.path.exists(place)):
            self.go(Path.cwd())
        else:
            self.go(place.parent if place.is_file() or place.name[-1:].isdigit() else place)

    def go(self, folder: Path) -> None:
        place = self._place = Path(os.path.abspath(os.path.expanduser(folder)))
        self.folder.value = str(place)
        self.notice.clear()
        self.folders.draw(lambda: _subfolders(place))
        self.found.clear()
        self.found.ask(
            lambda cancel: _listed(scan(place, progress=False, cancel=cancel), place),
            self.found.show,
            "Looking for checkpoints. Choose a smaller folder if this takes long.",
        )
        self.code.show(call("ckptlab.scan", str(place)))

    def _go_to_typed(self) -> None:
        with self.notice.catching():
            self.go(Path(typed_path(self.folder)))


def _subfolders(place: Path) -> pd.DataFrame:
    """Indexed by path."""
    names = sorted((name for name in os.listdir(place) if os.path.isdir(place / name)), key=natural_key)
    names = [name for name in names if not name.startswith(".")]
    return pd.DataFrame({"folder": names}, index=[str(place / name) for name in names])


def _listed(found: pd.DataFrame, place: Path) -> pd.DataFrame:
    """Indexed by path."""
    names = [path.removeprefix(f"{place}/") for path in found["path"]]
    listed = found.assign(checkpoint=names).set_index("path")[COLUMNS]
    return listed if listed["reason"].notna().any() else listed.drop(columns="reason")
