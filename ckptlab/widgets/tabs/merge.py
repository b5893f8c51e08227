"""The Merge tab: whole weights from the shards, alone or averaged with other steps."""

import os
from typing import Any

import ipywidgets

from ckptlab.api.averaging import average, shares_of
from ckptlab.api.checkpoint import prepared_merge
from ckptlab.basics.options import Option, literal, options_of, words
from ckptlab.engine.devices import Device
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.pipeline.merge import merge_options
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.urls import is_url
from ckptlab.transforms import MODEL
from ckptlab.transforms.average import Average
from ckptlab.transforms.dequantize import dequantize
from ckptlab.widgets.code import Name, call
from ckptlab.widgets.form import Form
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.parts import box, caption, card, field, on_enter, tick
from ckptlab.widgets.paths import PathField, PathLines, require_room, suggested_output
from ckptlab.widgets.tabs.base import Tab, opened

LABELS: dict[str, dict[str, Any]] = {
    "format": {"safetensors": "safetensors", "Hugging Face": "hf", "torch.save": "torch"},
    "dtype": {"most precise": None, "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    "lora": {"leave as saved": None, "fold in": "fold", "extract": "extract"},
    "device": {"automatic": "auto", "CPU": "cpu", "GPU": "cuda"},
}
WEIGHTS = Option("weights", words("N"), "The share of each step in the mean.")
FOR_ANY_MODEL = ("format", "max_shard_size", "dtype", "device")  # these stay when another checkpoint is opened
NOT_TYPED = ("executor", "storage_options")  # one is an object, and the other may hold secrets


class MergeTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.out, self.overwrite = PathField("Folder"), tick("Replace an earlier output")
        self.others = PathLines(
            description="Other steps", placeholder="A path on each line", rows=2, continuous_update=False
        )
        self.weights = field("Their shares", "Equal; or such as 2, 1, 1, with this checkpoint first")
        options = [*merge_options(), *options_of(JobOptions), *options_of(Output), WEIGHTS]
        self._model_options = [option.name for option in options if option.kind is MODEL]
        own = {"overwrite": self.overwrite, "weights": self.weights.add_class("ckptlab-grow")}
        self.form = Form(options, without=NOT_TYPED, labels=LABELS, own=own)
        self.writer = JobPanel("Merge", self._start, self.out, self.overwrite)
        self.watch(*self.form.fields.values(), self.out, self.others, then=self._vet)
        self.form.submit_with(self.writer.button)
        on_enter(self.out, self.writer.button)
        return [
            caption("Joins the shards into whole weights, in a new folder. The source is only read."),
            self.form,
            self.writer,
            card("Average with other steps, if you wish", self.others, box("row", self.weights)),
        ]

    def reset(self) -> None:
        super().reset()
        self.form.show({name: value for name, value in self.form.values.items() if name in FOR_ANY_MODEL})
        self.others.show()

    def fill(self) -> None:
        self.out.show(suggested_output(self.checkpoint, "merged"))
        self._vet()

    def python(self) -> list[str]:
        out, options = self.out.path, self._options()
        for name, url in self._model_urls(options).items():
            options[name] = Name(call("ckptlab.open", url, storage_options=self.storage_options))
        if not (paths := self.others.paths):
            return [call("ck.merge", out, **options)]
        steps = ", ".join(["ck", *map(self.opening_like, paths)])
        return [f"steps = [{steps}]", call("ckptlab.average", Name("steps"), out, **options)]

    def offer_average(self, others: list[str], remarks: Outcome) -> None:
        """Fill the form in for an average with other steps. The user starts it."""
        self.others.show(*others)
        self.out.show(suggested_output(self.checkpoint, "averaged"))
        self.notice.show_all(remarks)

    def _options(self) -> dict[str, Any]:
        options = self.form.values
        if (shares := options.pop("weights", None)) and self.others.paths:
            options["weights"] = [literal(share.strip("[]()")) for share in shares]
        return options

    def _vet(self) -> None:
        checkpoint, out, paths, options = self.checkpoint, self.out.path, self.others.paths, self._options()
        shares = options.pop("weights", None)

        def trial() -> None:
            view, given = checkpoint._view, self._with_models(options)
            if paths:
                views = [view, *(self.open_like(checkpoint, path)._view for path in paths)]
                views = [dequantize(one, given) for one in views]
                view = Average(views, shares_of(shares, len(views))).model  # the mean has its names and shapes
            merge, output, job = prepared_merge(view, out or os.curdir, **given)
            Device(job.device).require_present()
            require_room(out, merge.protected, output.overwrite, lambda: (file.name for file in merge.files))

        self.form.unmark()
        self.writer.vet(trial)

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
            if paths:
                steps = [checkpoint, *(self.open_like(checkpoint, path) for path in paths)]
                return average(steps, out, **job)
            return checkpoint.merge(out, **job)

        self.writer.start(f"{'Averaging' if paths else 'Merging'} {checkpoint.path}", work)
