"""The Reshape tab: the degrees and the format, a preview of what they give, and writing it."""

import re
import shlex
from dataclasses import replace
from html import escape
from typing import Any, cast

import ipywidgets
import pandas as pd

from ckptlab.api.options import IMPORT_OPTIONS, RESHAPE_OPTIONS, WRITE_OPTIONS
from ckptlab.api.plan import Plan
from ckptlab.api.writing import DryRun
from ckptlab.basics.options import options_of
from ckptlab.core.topology import AXES
from ckptlab.engine.devices import Device
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError
from ckptlab.formats.writers import FOR_ANY_SOURCE, WRITERS, own_format
from ckptlab.storage.sinks.outputs import Output
from ckptlab.widgets.code import call
from ckptlab.widgets.degree import Degree
from ckptlab.widgets.form import Form
from ckptlab.widgets.job import JobPanel, Outcome, written
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.panel import Panel, Plot, Rows
from ckptlab.widgets.parts import box, caption, card, on_enter, switch, tick
from ckptlab.widgets.paths import OutputField, require_room, suggested_output
from ckptlab.widgets.tabs.advisor import AdvisorPanel
from ckptlab.widgets.tabs.base import Tab

# By the keyword of `reshape`: the label, and the slider's stops.
DEGREES = {
    "tp": ("Tensor parallel", (1, 2, 3, 4, 6, 8, 16)),
    "pp": ("Pipeline parallel", (*range(1, 9), 10, 12, 16, 20, 24, 32)),
    "dp": ("Data parallel", (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)),
    "ep": ("Expert parallel", (1, 2, 4, 8, 16, 32, 64)),
    "zero_stage": ("ZeRO stage", (0, 1, 2, 3)),
}
OF_THE_PLAN = [one.name for one in RESHAPE_OPTIONS]
LABELS: dict[str, dict[str, Any]] = {
    "format": {name: name for name in WRITERS},
    "layer_spec": {"Transformer Engine": None, "local": "local"},
}
NO_BOX = ("dry_run", "executor", "storage_options")  # the first is under Files; the last may hold secrets
OPTION_NAME = re.compile(r"\w+(?==)|\w+_\w+")
MOST_PROBLEMS = 5
DETAILS = {
    "New ranks": "plan.ranks",
    "Stages": "plan.plot.layers()",
    "Files": "plan.write(dry_run=True).files",
    "All problems": "plan.problems",
}


class ReshapeTab(Tab):
    """`plan` is the one on show, or None. It is the one that Write writes."""

    def build(self) -> list[ipywidgets.Widget]:
        self._is_adopting = False
        self.degrees = {keyword: Degree(*control) for keyword, control in DEGREES.items()}
        self.out, self.overwrite = OutputField("Folder"), tick("Replace an earlier output")
        own = {keyword: degree.text for keyword, degree in self.degrees.items()} | {"overwrite": self.overwrite}
        of_the_job = (*options_of(JobOptions), *options_of(Output))
        options = [*RESHAPE_OPTIONS, *WRITE_OPTIONS, *(one._replace(rare=True) for one in of_the_job)]
        self.form = Form(options, without=NO_BOX, labels=LABELS, own=own)
        self.heading, self.problems = caption(""), Notice()
        self.preview, self.sizes, self.transfers = Panel(self.heading, self.problems), Plot(), Plot()
        self.writer = JobPanel("Write", self._write, self.out, self.overwrite)
        self.advisor = AdvisorPanel(self, self._adopt)
        self.which, self.rows, self.stages = switch(*DETAILS), Rows(none="There are none."), Plot()
        self.watch(*(self.form.fields[name] for name in OF_THE_PLAN), then=self._replan)
        self.watch(
            *(one for name, one in self.form.fields.items() if name not in OF_THE_PLAN), self.out, then=self._vet
        )
        self.watch(self.which, then=self._show_details)
        on_enter(self.out, self.writer.button)
        return [
            box("degrees", *self.degrees.values()),
            self.form,
            self.preview,
            self.writer,
            box("pair", self.sizes, self.transfers),
            card("Memory in training, and other layouts", self.advisor),
            box("stack", self.which, self.rows, self.stages),
        ]

    def reset(self) -> None:
        super().reset()
        self.plan: Plan | None = None
        self._is_sound = False
        self._suggested = ""
        self.form.show()
        self.out.show()
        self.advisor.reset()

    def fill(self) -> None:
        own = own_format(self.checkpoint._index)
        self.advisor.fill()
        self._show_layout(vars(self.checkpoint.topology) | {"format": own if own in WRITERS else FOR_ANY_SOURCE[0]})

    def python(self) -> list[str]:
        lines = ["plan.problems", "plan.plot.before_after()", "plan.plot.transfers()", *self.advisor.python()]
        shown = dict.fromkeys([*lines, DETAILS[self.which.value]])
        writing = call("plan.write", self.out.path, **self._options())
        return [f"plan = {call('ck.reshape', **self._layout())}", *shown, f"# {writing}"]

    def _layout(self) -> dict[str, Any]:
        values = self.form.values
        return {name: values[name] for name in OF_THE_PLAN if name in values}

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in self.form.values.items() if name not in OF_THE_PLAN}

    def _adopt(self, row: pd.Series) -> None:
        degrees = {keyword: None if pd.isna(row[keyword]) else int(row[keyword]) for keyword in DEGREES}
        shown = self._layout()
        format = shown["format"] if pd.isna(row["format"]) else row["format"]
        kept = {one.name: shown.get(one.name) for one in IMPORT_OPTIONS if format == shown["format"]}
        self._show_layout(degrees | kept | {"format": format})

    def _show_layout(self, layout: dict[str, Any]) -> None:
        """Fill in all the boxes, and then plan once."""
        self._is_adopting = True
        try:
            self.form.show(self._options() | layout)
        finally:
            self._is_adopting = False
        self._replan()

    def _replan(self) -> None:
        if self._is_adopting:
            return
        checkpoint, layout = self.checkpoint, self._layout()

        def planned(_: object) -> tuple[Plan, pd.DataFrame]:
            plan = checkpoint.reshape(**layout)
            return plan, plan.problems

        def hide_plots(_: Exception) -> None:
            for plot in (self.sizes, self.transfers, self.advisor.held):
                plot.clear()

        self.plan, self._is_sound = None, False
        self.writer.offer(False)
        self.writer.vet(None)
        self.sizes.expire()
        self.transfers.expire()
        self.advisor.show_memory(None)
        self._show_details()
        self.preview.ask(planned, lambda answer: self.act(self._show_plan, *answer), "Planning…", hide_plots)

    def _show_plan(self, plan: Plan, problems: pd.DataFrame) -> None:
        self.plan, self._is_sound = plan, "error" not in set(problems["severity"])
        before, after = escape(str(plan.source_topology)), escape(f"{plan.topology}, as {plan.format}")
        verdict = "This is a preview: only Write makes files." if self._is_sound else "It cannot be written."
        self.heading.value = f"From <b>{before}</b> to <b>{after}</b>. {verdict}"
        self.problems.show_all(self._messages(problems[problems["code"] != "assumption"]))
        self.writer.offer(self._is_sound)
        if self.out.path == self._suggested:  # else the folder is the user's own
            self._suggested = suggested_output(self.checkpoint, self._name_of(plan))
            self.out.show(self._suggested)
        self._vet()
        self.sizes.draw(plan.plot.before_after)
        self.transfers.draw(plan.plot.transfers)
        self.advisor.show_memory(plan)
        self._show_details()

    def _vet(self) -> None:
        """Try the device and the folder, once the plan itself has no error."""
        if (plan := self.plan) is None or not self._is_sound:
            return
        out, index, overwrite = self.out.path, self.checkpoint._index, self.overwrite.value
        device = self._options().get("device", "auto")

        def trial() -> None:
            Device(device).require_present()
            nbytes = int(plan.layers["bytes"].sum())  # a lower bound; to lay the files out can take minutes
            require_room(
                out,
                index.protected,
                overwrite,
                names=lambda: _files_of(plan)["file"],
                nbytes=nbytes,
                source_store=index.store,
            )

        self.form.unmark()
        self.writer.vet(trial)

    def _name_of(self, plan: Plan) -> str:
        """Return such as `tp2-dp4-zero1`, with the format if it is not the source's."""
        topology, bounds = plan.topology, self._layout().get("stage_bounds")
        words = [f"{axis}{degree}" for axis in AXES if (degree := getattr(topology, axis)) > 1 or axis == "dp"]
        words += [f"zero{topology.zero_stage}"] * (topology.zero_stage is not None)
        words += ["stages" + "_".join(map(str, bounds))] if bounds else []
        words += ["local"] * (self._layout().get("layer_spec") == "local")
        return "-".join(words + [str(plan.format)] * (plan.format != own_format(self.checkpoint._index)))

    def _messages(self, problems: pd.DataFrame) -> Outcome:
        """Return the gravest problems, in the words of the boxes, and mark the boxes that the first error names."""
        messages, more = Outcome(), len(problems) - MOST_PROBLEMS
        for row in problems.head(MOST_PROBLEMS)[::-1].itertuples():  # each call takes away the marks of the last
            named = OPTION_NAME.findall(row.message) if row.severity == "error" else []
            error = CkptlabError(row.message, None, *dict.fromkeys(named))
            messages.insert(0, (row.severity, self.form.point_out(error, row.message)))
        return messages + [("info", f"And {more:,} more, under All problems.")] * (more > 0)

    def _show_details(self) -> None:
        plan, which = self.plan, self.which.value
        self.rows.clear()
        self.stages.clear()
        if plan is not None and which == "Stages":
            self.stages.draw(plan.plot.layers)
        elif plan is not None and which == "Files":
            self.rows.draw(lambda: _files_of(plan))
        elif plan is not None:
            self.rows.draw(lambda: plan.ranks if which == "New ranks" else plan.problems)

    def _write(self) -> None:
        plan, out, options = self.plan, self.out.use(), self._options()
        assert plan is not None  # the button is offered only with one
        layout = f"{plan.topology}, as {plan.format}"

        def outcome(result: JobResult) -> Outcome:
            (kind, text), *rest = written(replace(result, launch_flags=()))
            flags: Outcome = [("info", f"Launch with: {shlex.join(result.launch_flags)}")]
            return [(kind, f"{layout}: {text}"), *flags * bool(result.launch_flags), *rest]

        self.writer.start(f"Writing {layout}, to {out}", lambda **job: plan.write(out, **options, **job), outcome)


def _files_of(plan: Plan) -> pd.DataFrame:
    return cast(DryRun, plan.write(dry_run=True)).files
