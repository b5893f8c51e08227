"""What training costs on a layout. A checkpoint and a plan answer alike; pandas and plotly are imported late."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from ckptlab.api.options import GPU_MEMORY, STEP_SETTINGS, TRAFFIC_OPTIONS
from ckptlab.basics.options import checked
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.topology import Topology
from ckptlab.errors import CkptlabError
from ckptlab.sharding.planning import plan_for

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import pandas as pd
    from plotly.graph_objects import Figure

    from ckptlab.analysis.shards import Shards
    from ckptlab.analysis.training import TrainingSetup
    from ckptlab.report import ReportContents


class Costs:
    """The calls that `Checkpoint` and `Plan` share."""

    _index: CheckpointIndex
    topology: Topology
    _stage_bounds: Sequence[int] | None = None

    def traffic(
        self,
        micro_batch: int | None = None,
        seq_len: int | None = None,
        accumulation: int | None = None,
        *,
        paper: bool = False,
        bandwidth: float | tuple[float, float] | None = None,
        partial: bool = False,
        **settings: Any,
    ) -> pd.DataFrame:
        """A row per rank, axis and op, for one optimizer step. `attrs["notes"]` says what is assumed or left out.

        What is not given is as the run saved it. A figure that is needed and unknown is an error; or with `partial`,
        a note. `paper` adds the published figure, and `bandwidth`, in bytes a second, a lower bound on seconds.
        The `settings` are `config` (DeepSpeed's, as a dict or a path), `gpus_per_node`, `sequence_parallel`,
        `interleave`, `recompute`, `top_k` and `capacity_factor`.
        """
        from ckptlab.analysis import traffic

        checked(TRAFFIC_OPTIONS, {"paper": paper, "bandwidth": bandwidth, "partial": partial}, self._index.path)
        setup = self._training(micro_batch=micro_batch, seq_len=seq_len, accumulation=accumulation, **settings)
        return traffic.by_rank(traffic.step_of(setup, partial), paper, bandwidth)

    def memory(
        self,
        micro_batch: int | None = None,
        seq_len: int | None = None,
        accumulation: int | None = None,
        **settings: Any,
    ) -> pd.DataFrame:
        """A row per rank, with the bytes that it holds in training. The `settings` are those of `traffic`."""
        from ckptlab.analysis.memory import memory

        setup = self._training(micro_batch=micro_batch, seq_len=seq_len, accumulation=accumulation, **settings)
        if (micro_batch or seq_len) and not (setup.workload.micro_batch and setup.workload.seq_len):
            path, missing = self._index.path, "seq_len" if micro_batch else "micro_batch"
            raise CkptlabError(f"Activations need {missing}, which {path} does not say. Give it too.", path, missing)
        return memory(setup)

    def _report_contents(
        self,
        kind: Literal["checkpoint", "plan"],
        summary: Mapping[str, str],
        frames: dict[str, pd.DataFrame],
        shards: Shards,
        left_out: dict[str, str],
        source_topology: Topology | None = None,
    ) -> ReportContents:
        """Make a report of `frames` and the costs. A layout that cannot train has none, and the report says why."""
        from ckptlab.report import ReportContents

        index = self._index
        for name, estimate in (("memory", self.memory), ("traffic", lambda: self.traffic(partial=True))):
            try:
                frames[name] = estimate()
            except CkptlabError as error:
                left_out[name] = str(error)
        facts: dict[str, Any] = {"path": index.path, "format": index.format, "step": index.step}
        facts |= {"topology": vars(self.topology), "source_topology": vars(source_topology or index.topology)}
        assumptions = [assumption.text for assumption in index.assumptions]
        return ReportContents(kind, index.path, summary, facts, assumptions, frames, left_out, shards=shards)

    def _training(self, **settings: Any) -> TrainingSetup:
        """Set up training on this layout: as the run saved it, but for `settings`."""
        from ckptlab.analysis.model_sizes import ModelSizes
        from ckptlab.analysis.training import TrainingSetup
        from ckptlab.analysis.workload import workload_of

        index, topology = self._index, self.topology
        workload, notes = workload_of(index, **checked(STEP_SETTINGS, settings, index.path, "setting")), []
        if workload.stage is not None:
            topology = replace(topology, zero_stage=workload.stage)
        if topology.dp is None:
            notes.append("The files do not say how many data ranks trained. Name a layout: ck.reshape(dp=...).")
        if topology.zero_stage is None and index.training.framework != "fsdp":
            topology = replace(topology, zero_stage=0)
            if (topology.dp or 1) > 1:
                notes.append("No ZeRO stage is saved, so this is plain data parallelism. Name one with ck.reshape.")
        if (topology.pp or 1) > 1 and (topology.zero_stage or 0) > 1:
            notes.append(f"DeepSpeed's pipeline does not run with ZeRO stage {topology.zero_stage}.")
        if (topology.dp or 1) % (topology.ep or 1) and topology.dp:
            cause = f"{index.path} cannot train at {topology}"
            raise CkptlabError(f"{cause}. Choose an ep that divides dp.", index.path, "ep")
        topology = topology if topology.dp else replace(topology, dp=topology.ep)
        workload = replace(workload, notes=(*notes, *workload.notes))
        model = ModelSizes(index, workload)
        return TrainingSetup(model, plan_for(model.index, topology, self._stage_bounds), workload)


class CostPlots:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def traffic(self, *args: Any, by: str = "op", **settings: Any) -> Figure:
        """The bytes that each rank sends in a step, by "op", "axis" or "what". The rest is as for `traffic`."""
        from ckptlab import plots

        return plots.traffic(self._costs.traffic(*args, **{"partial": True} | settings), by)

    def traffic_matrix(self, micro_batch: int | None = None, seq_len: int | None = None, **settings: Any) -> Figure:
        """The bytes that each rank sends to each other in a step."""
        from ckptlab import plots
        from ckptlab.analysis import traffic

        setup = self._costs._training(micro_batch=micro_batch, seq_len=seq_len, **settings)
        return plots.traffic_matrix(traffic.by_pair(traffic.step_of(setup, partial=True)))

    def memory(self, *args: Any, gpu_memory: float | str | None = None, **settings: Any) -> Figure:
        """The bytes that each rank holds in training, against the GPU's limit. The rest is as for `memory`."""
        from ckptlab import plots

        limit = checked([GPU_MEMORY], {"gpu_memory": gpu_memory}, self._costs._index.path)["gpu_memory"]
        return plots.memory(self._costs.memory(*args, **settings), limit)
