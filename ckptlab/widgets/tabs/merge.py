"""The Merge tab: write the whole model as safetensors."""

import warnings

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.errors import CkptlabWarning
from ckptlab.widgets.job import JobPanel, Outcome
from ckptlab.widgets.parts import box, caption, path_field
from ckptlab.widgets.tabs.base import Tab, suggested_output, typed_output

DTYPES = {"most precise saved": None, "float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}


class MergeTab(Tab):
    def __init__(self) -> None:
        self.out = path_field("Folder")
        self.dtype = ipywidgets.Dropdown(description="Data type", options=DTYPES)
        self.overwrite = ipywidgets.Checkbox(description="Overwrite if it exists", indent=False)
        self.job = JobPanel("Merge", cancellable=True)
        self.job.button.on_click(lambda _: self._start())
        super().__init__(
            caption("Joins the shards into whole weights, and writes them as safetensors. The source is only read."),
            box("form", box("row", self.out, self.overwrite), box("row", self.dtype)),
            self.job,
        )

    def fill(self, checkpoint: Checkpoint) -> None:
        self.out.value = str(suggested_output(checkpoint, "merged"))
        self.overwrite.value = False
        self.job.forget()

    def _start(self) -> None:
        with self.notice.during("Starting…"):
            checkpoint, out, job = self.checkpoint, typed_output(self.out), self.job
            dtype, overwrite = self.dtype.value, self.overwrite.value

            def merge() -> Outcome:
                result = checkpoint.merge(out, dtype, overwrite=overwrite, progress=job.progress, cancel=job.cancelled)
                outcome: Outcome = [("success", str(result))]
                return outcome + [("warning", f"Assumed: {assumption}") for assumption in result.assumptions]

            # The outcome shows the assumptions. This filter matches only warnings about the call above;
            # catch_warnings on the job's thread would hide those of the user's own cells too.
            warnings.filterwarnings("ignore", category=CkptlabWarning, module=__name__)
            job.start(f"Merging {checkpoint.path}", merge)
