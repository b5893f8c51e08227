"""The Traffic tab: what the ranks send in a step, by a checkpoint's settings or by Paddle's programs."""

from collections.abc import Iterable
from typing import Any

import ipywidgets

from ckptlab.analysis.workload import ZERO, workload_of
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.options import DEGREES, STEP_SETTINGS, TRAFFIC_OPTIONS
from ckptlab.api.plan import Plan
from ckptlab.basics.options import COUNT, FLAG, Option
from ckptlab.errors import CkptlabError
from ckptlab.report.contents import CAPTIONS
from ckptlab.widgets.code import call
from ckptlab.widgets.form import Form
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Plot, Rows
from ckptlab.widgets.parts import box, caption, choice, set_visible, switch
from ckptlab.widgets.tabs.base import Tab
from ckptlab.widgets.tabs.programs import ProgramsView

# The settings of a DeepSpeed config that have a box of their own. Only stage 3 uses them.
ZERO_PLUS_PLUS = (
    Option("zero_hpz_partition_size", COUNT, "The ranks that share a second copy of weights.", label="hpZ group size"),
    Option("zero_quantized_weights", FLAG, "Gather weights at 8 bits.", label="Quantized weights"),
    Option("zero_quantized_gradients", FLAG, "Exchange gradients at 4 bits.", label="Quantized gradients"),
)
LABELS = {"tp": "Tensor ranks", "pp": "Pipeline stages", "dp": "Data ranks", "ep": "Expert ranks"}
LAYOUT = [one._replace(label=LABELS.get(one.name, one.label), rare=one.name in ("tp", "pp", "ep")) for one in DEGREES]
STACKS = {"operation": "op", "parallel axis": "axis", "what is sent": "what"}


class TrafficTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.which, self.by = switch("This checkpoint", "Paddle programs"), choice("Stack by", STACKS)
        self.form = Form([*STEP_SETTINGS, *LAYOUT, *ZERO_PLUS_PLUS, *TRAFFIC_OPTIONS], without=["partial"])
        self.unused, self.volume, self.matrix = caption(""), Plot(), Plot(notes=False)
        self.caveats = Notice()
        self.rows = Rows(CAPTIONS["traffic"], "")
        plots = box("pair", self.volume, self.matrix)
        self.model = box("stack", self.form, box("row", self.by, self.unused), self.caveats, plots, self.rows)
        self.programs = ProgramsView(self)
        self.watch(*self.form.fields.values(), self.by, then=self._draw)
        self.watch(self.which, then=self._switch)
        return [self.which, self.model, self.programs]

    def reset(self) -> None:
        super().reset()
        self.which.index = 0
        self.form.show()

    def fill(self) -> None:
        index = self.checkpoint._index
        workload = workload_of(index)
        zero = {one.name: workload.zero[one.name] if workload.section(ZERO) else None for one in ZERO_PLUS_PLUS}
        self.form.say_saved(self.saved_settings() | vars(index.topology) | zero)
        self._switch()
        self._draw()

    def python(self) -> list[str]:
        if self.which.index:
            return self.programs.python()
        layout, settings = self._values(LAYOUT), self._settings()
        name = "plan" if layout else "ck"
        return [
            *([f"plan = {call('ck.reshape', **layout)}"] if layout else []),
            call(f"{name}.plot.traffic", by=self.by.value, **settings),
            call(f"{name}.plot.traffic_matrix", **settings),
            call(f"{name}.traffic", partial=True, **settings, **self._values(TRAFFIC_OPTIONS)),
        ]

    def _switch(self) -> None:
        set_visible(self.model, not self.which.index)
        set_visible(self.programs, bool(self.which.index))

    def _values(self, options: Iterable[Option]) -> dict[str, Any]:
        values = self.form.values
        return {one.name: values[one.name] for one in options if one.name in values}

    def _why_unused(self) -> str:
        """Return why the boxes of ZeRO++ do not apply, or nothing."""
        values = self.form.values
        if "config" in values:
            return "hpZ and quantizing are as the config has them."
        stage = values.get("zero_stage", self.checkpoint.topology.zero_stage)
        return "" if stage == 3 else "hpZ and quantizing need ZeRO stage 3."

    def _settings(self) -> dict[str, Any]:
        zero = {} if self._why_unused() else self._values(ZERO_PLUS_PLUS)
        return self._values(STEP_SETTINGS) | ({"config": {ZERO: zero}} if zero else {})

    def _draw(self) -> None:
        checkpoint, layout, settings, by = self.checkpoint, self._values(LAYOUT), self._settings(), self.by.value
        columns, self.unused.value = self._values(TRAFFIC_OPTIONS), self._why_unused()
        for one in ZERO_PLUS_PLUS:
            self.form.fields[one.name].disabled = bool(self.unused.value)

        def run() -> Checkpoint | Plan:
            return checkpoint.reshape(**layout) if layout else checkpoint

        def show(frame: Any) -> None:
            self.rows.show(frame)
            said = (self.form.point_out(CkptlabError(text), text) for text in frame.attrs["caveats"])
            self.caveats.show_all(("warning", text) for text in said)
            self.volume.draw(lambda: run().plot.traffic(by=by, **settings))
            self.matrix.draw(lambda: run().plot.traffic_matrix(**settings))

        def hide_plots(_: Exception) -> None:
            self.volume.clear()
            self.matrix.clear()

        self.caveats.clear()
        self.volume.expire()
        self.matrix.expire()
        self.rows.ask(lambda _: run().traffic(partial=True, **settings, **columns), show, failed=hide_plots)
