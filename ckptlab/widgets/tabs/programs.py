"""The part of the Traffic tab that reads Paddle's static sharding programs."""

from typing import Any

import ipywidgets

from ckptlab import bundled
from ckptlab.api.programs import Programs, open_programs
from ckptlab.basics.options import COUNT
from ckptlab.widgets.code import call
from ckptlab.widgets.panel import Panel, Plot, Rows, clear_panels
from ckptlab.widgets.parts import box, field, given, on_enter, switch
from ckptlab.widgets.paths import PathField
from ckptlab.widgets.tabs.base import Tab

FRAMES = {"Collectives": "ops", "Owners": "owners", "Check": "check()", "Fused": "fuse()"}


class ProgramsView(ipywidgets.VBox):
    """`programs` is what was opened, or None."""

    def __init__(self, tab: Tab) -> None:
        self.programs: Programs | None = None
        self._tab, self._opening = tab, ""
        self.folder = PathField("Folder of programs", value=str(bundled.programs()))
        self.button = ipywidgets.Button(description="Read", button_style="primary")
        self.tp = field("Tensor ranks", "as they show")
        self.counts = {"micro_batch": field("Batch, for size -1"), "accumulation": field("Micro-batches in a step")}
        self.volume, self.sizes = Plot(), Plot()
        self.which, self.rows = switch(*FRAMES), Rows(none="None was found.")
        self.view = Panel(box("pair", self.volume, self.sizes), self.which, self.rows)
        self.button.on_click(lambda _: tab.act(self._open))
        on_enter(self.folder, self.button)
        tab.watch(self.which, *self.counts.values(), then=self._draw)
        tab.watch(self.tp, then=self._open)
        fields = box("fields", self.tp, *self.counts.values())
        super().__init__([box("row", self.folder, self.button), fields, self.view])
        self.add_class("ckptlab-stack")

    def python(self) -> list[str]:
        if not self._opening:
            return []
        plots = [call("programs.plot.traffic", **self._counts()), "programs.plot.message_sizes()"]
        return [f"programs = {self._opening}", *plots, f"programs.{FRAMES[self.which.value]}"]

    def _counts(self) -> dict[str, Any]:
        return given(**{name: _count(text) for name, text in self.counts.items()})

    def _open(self) -> None:
        folder, options = self.folder.use(), given(tp=_count(self.tp), storage_options=self._tab.storage_options)
        self.programs, self._opening = None, call("ckptlab.open_programs", folder, **options)
        clear_panels(self.view)
        self.view.ask(lambda _: open_programs(folder, **options), self._show, f"Reading {folder}")

    def _show(self, programs: Programs) -> None:
        self.programs = programs
        self._draw()

    def _draw(self) -> None:
        if (programs := self.programs) is None:
            return
        counts, frame = self._counts(), FRAMES[self.which.value]
        self.volume.draw(lambda: programs.plot.traffic(**counts))
        self.sizes.draw(programs.plot.message_sizes)
        self.rows.draw(getattr(programs, frame[:-2]) if frame.endswith("()") else lambda: getattr(programs, frame))


def _count(text: ipywidgets.Text) -> Any:
    return COUNT.parse(text.value) if text.value.strip() else None
