"""The Merge tab: write the whole model, alone or averaged with other steps."""

from typing import Any

import ipywidgets

from ckptlab.api.averaging import average
from ckptlab.engine.jobs import JobResult
from ckptlab.widgets.code import Name, call
from ckptlab.widgets.job import JobPanel
from ckptlab.widgets.parts import box, caption, card, choice, given, tick, typed
from ckptlab.widgets.paths import PathField, PathLines, suggested_output
from ckptlab.widgets.tabs.base import Tab

FORMATS = {"safetensors": None, "Hugging Face": "hf", "torch.save": "torch"}
DTYPES = {"most precise": None, "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
DEVICES = {"automatic": None, "CPU": "cpu", "GPU": "cuda"}
ADAPTERS = {"leave as saved": None, "fold in": "fold", "extract": "extract"}
SHARES = "Equal; or such as 2, 1, 1, with this checkpoint first"


class MergeTab(Tab):
    def build(self) -> list[ipywidgets.Widget]:
        self.format, self.dtype = choice("Format", FORMATS), choice("Data type", DTYPES)
        self.device, self.lora = choice("Device", DEVICES), choice("LoRA adapters", ADAPTERS)
        self.shard_size = ipywidgets.Text(description="Largest file", placeholder="e.g. 5GB")
        self.keep_dtype = ipywidgets.Text(description="Do not cast", placeholder="e.g. *.gate.*, *norm*")
        self.out, self.overwrite = PathField("Folder"), tick("Replace an earlier output")
        self.others = PathLines(description="Other steps", placeholder="A path on each line", rows=3)
        self.weights = ipywidgets.Text(description="Their shares", placeholder=SHARES).add_class("ckptlab-grow")
        self.writer = JobPanel("Merge", self._start, self.overwrite)
        fields = [self.format, self.dtype, self.keep_dtype, self.device, self.shard_size, self.lora]
        self.watch(*fields, self.out, self.overwrite, self.others, self.weights)
        return [
            caption("Joins the shards into whole weights, in a new folder. The source is only read."),
            box("fields", *fields),
            card("Average with other steps, if you wish", self.others, box("row", self.weights)),
            box("row", self.out),
            self.writer,
        ]

    def reset(self) -> None:
        super().reset()
        self.overwrite.value, self.weights.value, self.lora.index = False, "", 0
        self.keep_dtype.value = ""
        self.others.show()
        self.writer.forget()

    def fill(self) -> None:
        self.out.show(suggested_output(self.checkpoint, "merged"))

    def python(self) -> list[str]:
        out, options = self.out.path, self._options()
        if not (paths := self.others.paths):
            return [call("ck.merge", out, **options)]
        steps = ", ".join(["ck", *map(self.opening_like, paths)])
        return [f"steps = [{steps}]", call("ckptlab.average", Name("steps"), out, **options)]

    def _options(self) -> dict[str, Any]:
        return given(
            weights=typed(self.weights) if self.others.paths else None,
            dtype=self.dtype.value,
            keep_dtype=self.keep_dtype.value.replace(",", " ").split() or None,
            format=self.format.value,
            device=self.device.value,
            max_shard_size=typed(self.shard_size),
            lora=self.lora.value,
            overwrite=self.overwrite.value,
        )

    def _start(self) -> None:
        checkpoint, out, paths, options = self.checkpoint, self.out.use(), self.others.use_all(), self._options()

        def work(**job: Any) -> JobResult:
            if paths:
                steps = [checkpoint, *(self.open_like(checkpoint, path) for path in paths)]
                return average(steps, out, **options, **job)
            return checkpoint.merge(out, **options, **job)

        self.writer.start(f"{'Averaging' if paths else 'Merging'} {checkpoint.path}", work)
