"""The checkpoint that users hold: opening one, the calls that read its data, and its plots.

pandas, plotly and torch take from half a second to several to import, and a plain merge needs none of them.
So the floors that use them are imported when first needed.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptlab.analysis import checks
from ckptlab.api.checking import findings_frame
from ckptlab.api.checkpoint_report import Written, write_checkpoint_report
from ckptlab.api.costs import CostPlots
from ckptlab.api.inventory import Inventory
from ckptlab.api.merging import merge_view
from ckptlab.api.options import LAYOUTS_OPTIONS, REPORT_OPTIONS, STEP_SETTINGS
from ckptlab.basics.options import checked
from ckptlab.basics.progress import Progress
from ckptlab.core.index import FaultsError
from ckptlab.core.topology import Topology
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.engine.tensors import LazyTensors, read_part
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats import detect
from ckptlab.models.config import Config
from ckptlab.storage.folders import PathLike
from ckptlab.storage.sinks.outputs import Output

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from plotly.graph_objects import Figure

    from ckptlab.api.plan import Plan
    from ckptlab.api.zero import ZeroConfig


def open(
    path: PathLike | Sequence[PathLike],
    tag: str | None = None,
    hints: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    rescue: bool = False,
) -> Checkpoint:
    """Open a checkpoint from its headers. No code in it is run, and nothing is written.

    `path` is a run's folder, a step's folder, one file, or a list of per-node folders: on a disk, or as an fsspec URL
    whose driver takes `storage_options`. `tag` picks a step of a run; by default the one that `latest` names.
    `hints` say what the files do not, such as `{"heads": 32}`.
    A damaged checkpoint is refused; with `rescue` it opens with the tensors that are whole, and `lost` lists the rest.
    """
    index = detect.read(path, tag, hints, storage_options)
    if rescue:
        from ckptlab.formats.rescue import rescued

        return Checkpoint(rescued(checks.with_all_faults(index)))
    if index.faults:
        raise FaultsError(index.faults)
    return Checkpoint(index)


class Checkpoint(Inventory):
    """One saved step of a training run. Made by `ckptlab.open`."""

    def check(
        self,
        deep: bool = False,
        *,
        progress: bool | Progress = True,
        cancel: threading.Event | None = None,
        executor: Any = None,
    ) -> pd.DataFrame:
        """A row per finding, the gravest first. `deep` also reads every byte; the rest is as for `merge`."""
        options, changed = JobOptions("cpu", progress, cancel, executor), checks.changed_since_opening(self._index)
        return findings_frame(self._index, list(changed) or checks.findings(self._index, deep, options))

    def tensor(self, name: str, state: str | None = None, index: Any = None) -> torch.Tensor:
        """A whole tensor; or with `index`, such as `(slice(0, 8), 3)`, just that part, and only it is read.

        With no `state` it is the most precise copy of the weight: the master, if there is one.
        """
        return read_part(self.path, self._view.tensor(name, state), index)

    def state_dict(self, state: str | None = None) -> Mapping[str, torch.Tensor]:
        """A mapping from name to whole tensor, which reads each when it is asked for."""
        return LazyTensors(self._view.in_state(state), state or "the most precise weights")

    def stats(
        self,
        names: str | Sequence[str] | None = None,
        state: str | None = None,
        by: str = "tensor",
        *,
        device: Any = "auto",
        progress: bool | Progress = True,
        cancel: threading.Event | None = None,
        executor: Any = None,
    ) -> pd.DataFrame:
        """A row of statistics per tensor and state; or, `by="rank"`, per rank and state, of all that the rank saved.

        Only `names` and `state` are read; by default, all. NaN and infinities are counted, and left out of the rest.
        """
        from ckptlab.analysis.stats import stats

        return stats(self._view, names, state, by, JobOptions(device, progress, cancel, executor))

    def merge(
        self,
        out: PathLike,
        dtype: Any = None,
        format: str = "safetensors",
        device: Any = "auto",
        *,
        max_shard_size: int | str | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        states: str | Sequence[str] | None = None,
        trim_vocab: bool | int = False,
        config: Config = None,
        like: Checkpoint | PathLike | None = None,
        lora: str | None = None,
        base: Checkpoint | PathLike | None = None,
        adapter_config: Config = None,
        keep_dtype: str | Sequence[str] | None = None,
        dequantize: bool = False,
        quantize: str | None = None,
        overwrite: bool = False,
        sync: bool = True,
        progress: bool | Progress = True,
        cancel: threading.Event | None = None,
        executor: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> JobResult:
        """Write every weight, whole, to the new folder `out`. A merge that fails leaves no output.

        `format` is "safetensors", "torch", or "hf" for a folder that `from_pretrained` loads, whose config.json takes
        the keys of `config`. `max_shard_size` is bytes, or such as "5GB". `include` and `exclude` are glob patterns.
        `states` chooses among "weight", "master", "exp_avg" and so on. `trim_vocab` cuts the vocabulary's padding.
        `like` is the model that was tuned, as a folder or a Hub id: the output gets its names, dtypes and side files.
        `lora` is "fold", into the checkpoint's own base or into `base`, or "extract"; `adapter_config` says what its
        files do not.

        `dtype` casts the floats, on `device`; without it each keeps its most precise copy. It leaves alone the parts of
        quantised weights, routers that stay in fp32, and names that match `keep_dtype`. `dequantize` decodes quantised
        weights first, and `quantize="fp8"` rounds the projections to FP8 last.

        `sync=False` does not wait for the disk. `progress` is a bar, or a function of the bytes done and in all.
        Setting `cancel` stops the job with a `CancelledError`. `executor` is a Dask client or another executor.
        `out` may be a URL, with `storage_options`; by default the source's, if their protocol is the same.
        Further `options` go to the transforms of installed plugins.
        """
        given = {name: value for name, value in locals().items() if name not in ("self", "options")}
        return merge_view(self._view, **given, **options)

    def reshape(
        self,
        tp: int | None = None,
        pp: int | None = None,
        dp: int | None = None,
        ep: int | None = None,
        zero_stage: int | None = None,
        *,
        stage_bounds: Sequence[int] | None = None,
        format: str | None = None,
        layer_spec: str | None = None,
        config: Config = None,
        schedule: Mapping[str, Any] | None = None,
        dequantize: bool = False,
    ) -> Plan:
        """Preview another layout, which the plan can then write. A degree left out stays as it is.

        `stage_bounds` has the layer number at which each pipeline stage starts, and then the end. With a `format`, the
        sizes and problems are those of writing it; without one, those of the layout alone. "megatron-dist" imports
        another framework's model: `layer_spec` is "te" or "local", `config` says what its config.json does not, and
        `schedule` what the run did not save of its learning rates and its batch. A quantised model needs `dequantize`.
        """
        from ckptlab.api.plan import Plan

        wanted = Topology(tp, pp, dp, ep, zero_stage)
        options = {"layer_spec": layer_spec, "config": config, "schedule": schedule, "dequantize": dequantize}
        return Plan(self._index, wanted, stage_bounds, format, **options)

    def layouts(
        self, gpus: int, gpu_memory: float | str | None = None, *, illegal: bool = False, **settings: Any
    ) -> pd.DataFrame:
        """A row per layout on that many GPUs, the best first, all at one global batch.

        `gpu_memory` is bytes, or text such as "80GB". `illegal` adds those that cannot run, each with its `reason`.
        The `settings` are those of `traffic`; a figure that has to be assumed gives a warning.
        """
        from ckptlab.analysis import layouts
        from ckptlab.analysis.workload import workload_of

        given = {"gpus": gpus or 0, "gpu_memory": gpu_memory, "illegal": illegal}  # None has no default here
        gpus, limit, illegal = checked(LAYOUTS_OPTIONS, given, self.path).values()
        saved = workload_of(self._index, **checked(STEP_SETTINGS, settings, self.path, "setting"))
        workload = layouts.for_comparison(self._index, saved, gpus, bool(settings.get("accumulation")))
        for note in workload.notes:
            warnings.warn(note, CkptlabWarning, stacklevel=2)
        return layouts.Advisor(self._index, workload).layouts(gpus, limit, illegal)

    def zero_config(self) -> ZeroConfig:
        """The ZeRO settings that the run saved, as `ckptlab.zero_config` gives them."""
        from ckptlab.api.zero import zero_config

        if not isinstance(config := self.metadata.get("ds_config"), Mapping):
            raise CkptlabError(f"{self.path} holds no DeepSpeed config. Give the run's file to ckptlab.zero_config.")
        return zero_config(config)

    @property
    def plot(self) -> CheckpointPlots:
        return CheckpointPlots(self)

    def report(
        self,
        path: PathLike,
        *,
        deep: bool = False,
        stats: bool = False,
        diff: Checkpoint | PathLike | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        device: Any = "auto",
        progress: bool | Progress = True,
        cancel: threading.Event | None = None,
        executor: Any = None,
    ) -> Path | str:
        """Write an `.html`, `.xlsx`, `.md` or `.json` file, or a `.csv` or `.parquet` folder, by the extension.

        It reads only headers, unless it is to have a `deep` check, the `stats` of every tensor, or the `diff` from
        another checkpoint. The rest is as for `merge`.
        """
        output = Output(path, overwrite, True, storage_options, self._index.store)
        parts, job = {"deep": deep, "stats": stats, "diff": diff}, JobOptions(device, progress, cancel, executor)
        return self._report(output, parts, job).path

    def _report(
        self, output: Output, parts: Mapping[str, Any], job: JobOptions, hints: Mapping[str, Any] | None = None
    ) -> Written:
        """Write the report. `parts` has the values of `REPORT_OPTIONS`, and `hints` serve a `diff` that is a path."""
        deep, stats, other = checked(REPORT_OPTIONS, parts, self.path).values()
        if other is not None and not isinstance(other, Checkpoint):
            other = open(other, hints=hints, storage_options=output.options_for(other))
        return write_checkpoint_report(self, output, deep, stats, other, job)


class CheckpointPlots(CostPlots):
    """Each method returns a plotly Figure."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._checkpoint = checkpoint

    def rank_sizes(self, held: bool = False) -> Figure:
        """The bytes that each rank saved, stacked by state; or those that it held in training."""
        from ckptlab import plots

        return self.memory() if held else plots.rank_sizes(self._checkpoint.ranks)

    def treemap(self) -> Figure:
        """The model's bytes as areas, by layer and state."""
        from ckptlab import plots

        return plots.treemap(self._checkpoint.layers)

    def cut(self, name: str, state: str | None = None) -> Figure:
        """A picture of one tensor, coloured by the rank that saved each part."""
        from ckptlab import plots

        view = self._checkpoint._view
        tensor = view.tensor(name, state)
        return plots.cut(self._checkpoint.shards_of(tensor.name, view.state_of(name, state)), tensor.shape)

    def disk(self) -> Figure:
        """Where the bytes of the files went: to each state, to replicas, to padding and to the rest."""
        from ckptlab import plots

        return plots.disk(self._checkpoint.files, self._checkpoint.tensors)

    def layouts(self, *args: Any, **settings: Any) -> Figure:
        """Each layout's memory against its traffic. Takes the arguments of `Checkpoint.layouts`."""
        from ckptlab import plots

        return plots.layouts(self._checkpoint.layouts(*args, **settings))

    def stats(self, statistic: str = "std", state: str | None = None, **job: Any) -> Figure:
        """A column of `Checkpoint.stats` as a heat map by layer. `job` is its options, such as `device`."""
        from ckptlab.analysis.stats import stats_of_state
        from ckptlab.plots import by_layer

        by_layer.statistic_name(statistic)  # refuses a wrong one before any data is read
        return by_layer.stats_by_layer(stats_of_state(self._checkpoint._view, state, JobOptions(**job)), statistic)

    def histogram(self, name: str, state: str | None = None, bins: int = 64, **job: Any) -> Figure:
        """The values of one tensor. `job` is as for `stats`."""
        from ckptlab import plots
        from ckptlab.analysis.stats import histogram

        return plots.value_histogram(histogram(self._checkpoint._view, name, state, bins, JobOptions(**job)))

    def __repr__(self) -> str:
        plots = "rank_sizes(), disk(), traffic(), traffic_matrix(), memory(), layouts(), stats(), histogram()"
        return f"Plots of a checkpoint: treemap(), cut(), {plots}"
