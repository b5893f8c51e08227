"""The Merge tab: whole weights from the shards, alone, averaged with other steps, or combined with other models."""

import os
from typing import Any

import ipywidgets

from ckptlab.api.averaging import average, shares_of
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.combining import Combining, combine
from ckptlab.api.merging import prepared_merge
from ckptlab.basics.options import options_of
from ckptlab.engine.devices import Device
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.pipeline.merge import Merge, merge_options
from ckptlab.storage.remote.hub import HubModel
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.urls import is_url
from ckptlab.transforms import MODEL
from ckptlab.transforms.average import Average
from ckptlab.transforms.combine import METHODS
from ckptlab.transforms.combine import OPTIONS as COMBINE_OPTIONS
from ckptlab.transforms.dequantize import dequantize
from ckptlab.widgets.code import Name, call
from ckptlab.widgets.form import Form
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.parts import box, caption, card, field, on_enter, set_visible, tick
from ckptlab.widgets.paths import OutputField, PathLines, require_room, suggested_output
from ckptlab.widgets.tabs.base import Tab, opened

LABELS: dict[str, dict[str, Any]] = {
    "format": {"safetensors": "safetensors", "Hugging Face": "hf", "torch.save": "torch"},
    "dtype": {"most precise": None, "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    "lora": {"leave as saved": None, "fold in": "fold", "extract": "extract"},
    "device": {"automatic": "auto", "CPU": "cpu", "GPU": "cuda"},
}
METHOD_LABELS = {"average": None} | {name: name for name in METHODS}
FOR_ANY_MODEL = ("format", "max_shard_size", "dtype", "device")  # these stay when another checkpoint is opened
NOT_TYPED = ("executor", "storage_options")  # one is an object, and the other may hold secrets


class MergeTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.out, self.overwrite = OutputField("Folder"), tick("Replace an earlier output")
        self.others = PathLines(
            description="The others", placeholder="A path on each line", rows=2, continuous_update=False
        )
        self.weights = field("Weights", "Equal; or such as 2, 1, 1, with this checkpoint first")
        options = [*merge_options(), *options_of(JobOptions), *options_of(Output)]
        self._model_options = [option.name for option in options if option.kind is MODEL]
        self.form = Form(options, without=NOT_TYPED, labels=LABELS, own={"overwrite": self.overwrite})
        self.settings = Form(
            [option._replace(default=None) for option in COMBINE_OPTIONS],  # with no method, it is an average
            labels={"method": METHOD_LABELS},
            own={"weights": self.weights.add_class("ckptlab-grow")},
            unset="by method",
        )
        self.method = self.settings.fields["method"]
        self.writer = JobPanel("Merge", self._start, self.out, self.overwrite)
        self.watch(*self.form.fields.values(), *self.settings.fields.values(), self.out, self.others, then=self._vet)
        self.form.submit_with(self.writer.button)
        self.settings.submit_with(self.writer.button)
        on_enter(self.out, self.writer.button)
        return [
            caption("Joins the shards into whole weights, in a new folder. The source is only read."),
            self.form,
            self.writer,
            card(
                "Average or combine with others, if you wish",
                self.others,
                self.settings,
                box("row", self.weights),
            ),
        ]

    def reset(self) -> None:
        super().reset()
        self.form.show({name: value for name, value in self.form.values.items() if name in FOR_ANY_MODEL})
        self.settings.show()
        self.others.show()

    def fill(self) -> None:
        self.out.show(suggested_output(self.checkpoint, "merged"))
        self._vet()

    def python(self) -> list[str]:
        out, options, paths = self.out.path, self._options(), self.others.paths
        for name, url in self._model_urls(options).items():
            options[name] = Name(call("ckptlab.open", url, storage_options=self.storage_options))
        if "method" in options:
            models = ", ".join(["ck", *(repr(one) if HubModel.named(one) else self.opening_like(one) for one in paths)])
            return [f"models = [{models}]", call("ckptlab.combine", Name("models"), out, **options)]
        if not paths:
            return [call("ck.merge", out, **options)]
        steps = ", ".join(["ck", *map(self.opening_like, paths)])
        return [f"steps = [{steps}]", call("ckptlab.average", Name("steps"), out, **options)]

    def offer_average(self, others: list[str], remarks: Outcome) -> None:
        """Fill the form in for an average with other steps. The user starts it."""
        self.settings.show()
        self.others.show(*others)
        self.out.show(suggested_output(self.checkpoint, "averaged"))
        self.notice.show_all(remarks)

    def _settings_taken(self) -> list[str]:
        method = METHODS.get(self.method.value)
        return ["method", *(method.defaults if method else ["weights"] * bool(self.others.paths))]

    def _options(self) -> dict[str, Any]:
        """Return what is filled in. A setting that is out of sight, as its method is not chosen, is left out."""
        taken = self._settings_taken()
        return {name: value for name, value in self.settings.values.items() if name in taken} | self.form.values

    def _show_settings(self) -> None:
        taken = self._settings_taken()
        for name, widget in self.settings.fields.items():
            set_visible(widget, name in taken)

    def _vet(self) -> None:
        checkpoint, out, paths, options = self.checkpoint, self.out.path, self.others.paths, self._options()

        def trial() -> None:
            merge, output, job = self._prepared(checkpoint, paths, out or os.curdir, self._with_models(options))
            Device(job.device).require_present()
            sizes, store = {file.name: file.nbytes for file in merge.files}, output.source_store
            require_room(
                out, merge.protected, output.overwrite, names=sizes.keys, nbytes=sum(sizes.values()), source_store=store
            )

        self._show_settings()
        self.form.unmark()
        self.settings.unmark()
        self.writer.vet(trial)

    def _prepared(
        self, checkpoint: Checkpoint, paths: list[str], out: str, given: dict[str, Any]
    ) -> tuple[Merge, Output, JobOptions]:
        if "method" in given:
            combining = Combining(self._models(checkpoint, paths), out, given)
            return combining.merge, combining.output, combining.job
        view, shares = checkpoint._view, given.pop("weights", None)
        if paths:
            views = [view, *(self.open_like(checkpoint, path)._view for path in paths)]
            views = [dequantize(one, given) for one in views]
            view = Average(views, shares_of(shares, len(views))).model  # the mean has its names and shapes
        return prepared_merge(view, out, **given)

    def _models(self, checkpoint: Checkpoint, paths: list[str]) -> list[Checkpoint | str]:
        return [checkpoint, *(path if HubModel.named(path) else self.open_like(checkpoint, path) for path in paths)]

    def _model_urls(self, options: dict[str, Any]) -> dict[str, str]:
        """Return the models that are named by a URL. These need the explorer's storage options."""
        return {name: url for name in self._model_options if is_url(url := options.get(name, ""))}

    def _with_models(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {
            name: opened(url, None, self.storage_options) for name, url in self._model_urls(options).items()
        }

    def _start(self) -> None:
        checkpoint, out, paths, options = self.checkpoint, self.out.use(), self.others.use_all(), self._options()
        for name in self._model_options:
            self.form.fields[name].use_all()

        def work(**job: Any) -> JobResult:
            job |= self._with_models(options)
            if "method" in options:
                return combine(self._models(checkpoint, paths), out, **job)
            if paths:
                steps = [checkpoint, *(self.open_like(checkpoint, path) for path in paths)]
                return average(steps, out, **job)
            return checkpoint.merge(out, **job)

        activity = "Combining" if "method" in options else "Averaging" if paths else "Merging"
        self.writer.start(f"{activity} {checkpoint.path}", work)
