"""A folder's subfolders, and the checkpoints that `scan` finds under it."""

import os
from collections.abc import Callable, Iterator, Mapping

import ipywidgets
import pandas as pd

from ckptlab import bundled
from ckptlab.analysis.frames import texts
from ckptlab.api.scanning import scan
from ckptlab.api.step_names import STEP_NAME
from ckptlab.errors import PathNotFoundError
from ckptlab.storage.folders import Folder, locate
from ckptlab.widgets.code import Code, StorageOptions, call
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Rows
from ckptlab.widgets.parts import box, on_enter
from ckptlab.widgets.paths import PathField

COLUMNS = ["checkpoint", "verdict", "checked", "step", "newest good", "can resume", "format", "bytes", "reason"]
ABOUT = "This is a quick scan, which can miss a fault. Click a checkpoint to open it."


class FolderBrowser(ipywidgets.VBox):
    def __init__(self, on_choose: Callable[[str], None], storage_options: StorageOptions) -> None:
        self._storage_options = storage_options
        self._find: Callable[[], Folder] = lambda: locate(os.curdir)[0]
        self.folder, self.notice, self.code = PathField("Look in"), Notice(), Code()
        self.buttons = {name: ipywidgets.Button(description=name) for name in ("Go", "Up", "Samples")}
        self.folders = Rows(none="No folders here.")
        self.found = Rows(ABOUT, "No checkpoint lies under this folder.")
        self.buttons["Go"].on_click(lambda _: self._go_to_typed())
        self.buttons["Up"].on_click(lambda _: self._go_up())
        self.buttons["Samples"].on_click(lambda _: self.go(str(bundled.programs().parent)))
        on_enter(self.folder, self.buttons["Go"])
        self.folders.table.on_pick(lambda row: self._visit(lambda: row.name))
        self.found.table.on_pick(lambda row: on_choose(row.name))
        lists = box("pair", self.folders, self.found).add_class("ckptlab-browser")
        super().__init__([box("row", self.folder, *self.buttons.values()), self.notice, lists, self.code])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def start_near(self, path: str) -> None:
        """Start at the run's folder, where the other steps are; or in the working folder."""

        def near() -> Folder:
            try:
                folder, file = locate(path or os.curdir, self._storage_options)
            except PathNotFoundError:
                return locate(os.curdir)[0]
            return _above(folder) if path and not file and STEP_NAME.fullmatch(folder.name) else folder

        self._visit(near)

    def go(self, path: str) -> None:
        self._visit(lambda: locate(path, self._storage_options)[0])

    def stop(self) -> None:
        self.folders.clear()
        self.found.clear()

    def _go_to_typed(self) -> None:
        with self.notice.catching():
            self.go(self.folder.use())

    def _go_up(self) -> None:
        find = self._find

        def above() -> Folder:
            try:
                return _above(find())
            except PathNotFoundError as error:  # a mistyped folder
                return locate(os.path.dirname(str(error.file).rstrip("/")) or os.curdir, self._storage_options)[0]

        self._visit(above)

    def _visit(self, find: Callable[[], Folder]) -> None:
        """List the folder that `find` returns. It runs on a thread, as a remote store may be slow to answer."""
        self._find = find
        self.notice.clear()
        self.found.clear()
        self.folders.ask(lambda _: _listing(find()), self._show, "Listing the folder…")

    def _show(self, listing: tuple[Folder, pd.DataFrame]) -> None:
        (folder, subfolders), options = listing, self._storage_options
        self._find, path = lambda: folder, str(folder)
        self.folder.show(path)
        self.folders.show(subfolders)
        self.found.ask(
            lambda cancel: _listed(scan(path, storage_options=options, progress=False, cancel=cancel), path),
            self.found.show,
            "Looking for checkpoints. Choose a smaller folder if this takes long.",
        )
        self.code.show(call("ckptlab.scan", path, storage_options=options))


def _above(folder: Folder) -> Folder:
    """Return the parent folder. A bucket is the top: above it, a scan would go through every bucket of the account."""
    return folder.parent if folder.parent.paths[0] else folder


def _listing(folder: Folder) -> tuple[Folder, pd.DataFrame]:
    """Return a folder with a frame of its subfolders' names, indexed by those folders."""
    shown = {name: child for name, child in folder.folders.items() if not name.startswith(".")}
    return folder, pd.DataFrame({"folder": texts(shown)}).set_axis(list(shown.values()))


def _listed(found: pd.DataFrame, top: str) -> pd.DataFrame:
    """Return the rows of a scan with each run's newest step first, indexed by path."""
    columns = {
        "checkpoint": [path.removeprefix(f"{top.removesuffix('/')}/") for path in found["path"]],
        "newest good": ["yes" * newest for newest in found["newest_good"]],
        "can resume": found["can_resume"].map({True: "yes", False: "no"}).astype("string"),
        "run": pd.factorize(found["run"])[0],
    }
    listed = found.assign(**columns)[::-1].sort_values("run", kind="stable").set_index("path")
    both = zip(listed["reason"].astype("string").fillna(""), _assumed(listed, found.attrs["assumptions"]), strict=True)
    reasons = [" ".join(filter(None, texts)) for texts in both]
    listed = listed.assign(reason=reasons)[COLUMNS]
    return listed if any(reasons) else listed.drop(columns="reason")


def _assumed(listed: pd.DataFrame, assumptions: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield each row's assumptions in words. Steps that share them refer to the first."""
    first: dict[str, str] = {}
    for path, name in listed["checkpoint"].items():
        text = " ".join(f"Assumed: {one}" for one in assumptions[path])
        yield text if not text or first.setdefault(text, name) == name else f"Assumed: as for {first[text]}."
