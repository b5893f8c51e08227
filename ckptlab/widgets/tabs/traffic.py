"""The Traffic tab: what the ranks send in a step, by a checkpoint's settings or by Paddle's programs."""

from typing import Any

import ipywidgets

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.plan import Plan
from ckptlab.report.contents import CAPTIONS
from ckptlab.widgets.code import call
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import box, choice, field, given, set_visible, switch, typed
from ckptlab.widgets.tabs.base import Tab
from ckptlab.widgets.tabs.programs import ProgramsView

AS_SAVED = "as saved"
COUNTS = {"micro_batch": "Micro-batch", "seq_len": "Sequence length", "accumulation": "Accumulation steps"}
QUANTIZED = {"zero_quantized_weights": "Quantized weights", "zero_quantized_gradients": "Quantized gradients"}
STACKS = {"operation": "op", "parallel axis": "axis", "what is sent": "what"}


class TrafficTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.which = switch("This checkpoint", "Paddle programs")
        self.counts = {name: field(label, AS_SAVED) for name, label in COUNTS.items()}
        self.counts["gpus_per_node"] = field("GPUs in a node", "not given")
        self.dp, self.hpz = field("Data ranks", AS_SAVED), field("hpZ group size", AS_SAVED)
        self.stage = choice("ZeRO stage", {AS_SAVED: None} | {str(stage): stage for stage in range(4)})
        settings = {AS_SAVED: None, "on": "on", "off": "off"}
        self.quantized = {key: choice(label, settings) for key, label in QUANTIZED.items()}
        self.by = choice("Stack by", STACKS)
        self.volume, self.matrix = Plot(), Plot(notes=False)
        self.rows = Rows(CAPTIONS["traffic"], "")
        self._controls = [*self.counts.values(), self.dp, self.stage, self.hpz, *self.quantized.values(), self.by]
        self.model = box("stack", box("fields", *self._controls), box("pair", self.volume, self.matrix), self.rows)
        self.programs = ProgramsView(self)
        self.watch(*self._controls, then=self._draw)
        self.watch(self.which, then=self._switch)
        return [self.which, self.model, self.programs]

    def reset(self) -> None:
        super().reset()
        self.which.index = 0
        for text in (*self.counts.values(), self.dp, self.hpz):
            text.value = ""
        for menu in (self.stage, *self.quantized.values()):
            menu.index = 0

    def fill(self) -> None:
        self._switch()
        self._draw()

    def python(self) -> list[str]:
        if self.which.index:
            return self.programs.python()
        layout, settings = self._layout(), self._settings()
        name = "plan" if layout else "ck"
        return [
            *([f"plan = {call('ck.reshape', **layout)}"] if layout else []),
            call(f"{name}.plot.traffic", by=self.by.value, **settings),
            call(f"{name}.plot.traffic_matrix", **settings),
            call(f"{name}.traffic", partial=True, **settings),
        ]

    def _switch(self) -> None:
        set_visible(self.model, not self.which.index)
        set_visible(self.programs, bool(self.which.index))

    def _layout(self) -> dict[str, Any]:
        return given(dp=typed(self.dp), zero_stage=self.stage.value)

    def _settings(self) -> dict[str, Any]:
        zero = given(zero_hpz_partition_size=typed(self.hpz))
        zero |= {key: menu.value == "on" for key, menu in self.quantized.items() if menu.value}
        counts = {name: typed(text) for name, text in self.counts.items()}
        return given(**counts, config={"zero_optimization": zero} if zero else None)

    def _draw(self) -> None:
        checkpoint, layout, settings, by = self.checkpoint, self._layout(), self._settings(), self.by.value

        def run() -> Checkpoint | Plan:
            return checkpoint.reshape(**layout) if layout else checkpoint

        def show(frame: Any) -> None:
            self.rows.show(frame)
            self.volume.draw(lambda: run().plot.traffic(by=by, **settings))
            self.matrix.draw(lambda: run().plot.traffic_matrix(**settings))

        def hide_plots(_: Exception) -> None:
            self.volume.clear()
            self.matrix.clear()

        self.volume.expire()
        self.matrix.expire()
        self.rows.ask(lambda _: run().traffic(partial=True, **settings), show, failed=hide_plots)
