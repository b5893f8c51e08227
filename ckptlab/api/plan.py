"""A reshape: previewed, and then written. pandas and plotly are imported late, as a write needs neither."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.problems import problems, quantised_problems
from ckptlab.api.costs import CostPlots, Costs
from ckptlab.api.options import FORMAT, IMPORT_OPTIONS, RESHAPE_OPTIONS, WRITE_OPTIONS
from ckptlab.api.writing import DryRun, Writing
from ckptlab.basics.display import Described, Description
from ckptlab.basics.limits import MAX_RUNS
from ckptlab.basics.options import checked
from ckptlab.basics.progress import Progress
from ckptlab.basics.units import format_bytes, is_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints
from ckptlab.core.table import WEIGHT, Table
from ckptlab.core.topology import AXES, MAX_RANKS, Grid, Topology
from ckptlab.engine.jobs import JobResult
from ckptlab.engine.options import JobOptions
from ckptlab.engine.tensors import LazyTensors
from ckptlab.errors import CkptlabError
from ckptlab.formats.writers import WRITERS, writer_for
from ckptlab.models.config import Config
from ckptlab.models.layers import layers_of
from ckptlab.models.quantised import parameter_counts
from ckptlab.pipeline.renaming import Model, model_for
from ckptlab.sharding.plan import place, place_shares
from ckptlab.sharding.planning import plan_for
from ckptlab.storage.folders import PathLike
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.view.expressions import Expression, flat, sharded
from ckptlab.view.view import View

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from plotly.graph_objects import Figure

    from ckptlab.analysis.shards import Shards
    from ckptlab.analysis.training import TrainingSetup


def _target(
    index: CheckpointIndex, wanted: Topology, stage_bounds: Sequence[int] | None, stage: int | None
) -> Topology:
    """Fill in the degrees that are left out, from the bounds or else from the source. `stage` is the usual one."""
    given = checked(RESHAPE_OPTIONS, vars(wanted) | {"stage_bounds": stage_bounds}, index.path)
    given["pp"] = given["pp"] or len((stage_bounds or ())[1:])
    given["dp"] = given["dp"] or index.topology.dp or given["ep"]  # expert ranks lie inside the data axis
    stage = stage if given["zero_stage"] is None else given["zero_stage"]
    tp, pp, dp, ep = (int(given[axis] or getattr(index.topology, axis) or 1) for axis in AXES)
    if tp * pp * dp > MAX_RANKS:
        cause = f"Cannot reshape {index.path} to {tp} x {pp} x {dp} = {tp * pp * dp:,} ranks"
        raise CkptlabError(f"{cause}. Choose degrees that give at most {MAX_RANKS:,}.", index.path, "dp", "tp", "pp")
    return Topology(tp, pp, dp, ep, stage)


class Plan(Costs, Described):
    """What each rank of another layout would own. Made by `Checkpoint.reshape`; only `write` touches the disk."""

    def __init__(
        self,
        index: CheckpointIndex,
        wanted: Topology,
        stage_bounds: Sequence[int] | None = None,
        format: str | None = None,
        **import_options: Any,
    ) -> None:
        self._source, self._wanted, self._stage_bounds = index, wanted, stage_bounds
        checked([FORMAT], {"format": format}, index.path)
        self._import_options, options = import_options, checked(IMPORT_OPTIONS, import_options, index.path)
        self.format = None if format is None else writer_for(index, format)[0]
        self._model = model_for(index, WRITERS[self.format], options) if self.format else Model(View.of(index))
        self._index = self._model.view.index  # of the model as it will be written
        config_file = getattr(options["config"], "path", None)
        self._protected = Protected.union([index.protected, Protected(files=(str(config_file),) * bool(config_file))])
        self.source_topology = index.topology
        self.topology = _target(index, wanted, stage_bounds, self._index.topology.zero_stage)
        self._grid = Grid.of(self.topology)
        self._plan = plan_for(self._index, self.topology, stage_bounds)

    def _training(self, **settings: Any) -> TrainingSetup:
        """Set up training. An import has the source's micro-batch and sequence, which its own files lack."""
        from ckptlab.analysis.workload import workload_of

        if self._model.is_renamed:
            saved = vars(workload_of(self._source))
            settings |= {name: saved[name] for name in ("micro_batch", "seq_len") if settings.get(name) is None}
        return super()._training(**settings)

    @cached_property
    def _writing(self) -> Writing:
        return Writing(self._model, self._plan, self.format)

    @cached_property
    def _placed(self) -> tuple[Table, Ints]:
        shares = self._writing.writer.shares if self.format and not self._writing.errors else None
        if (runs := len(self._index.table.tensors) * self._grid.tp) > MAX_RUNS:
            cause = f"at {self.topology} would have {runs:,} shards, and a preview holds {MAX_RUNS:,}"
            raise CkptlabError(f"{self._index.path} {cause}. Choose a smaller tp.", self._index.path, "tp")
        if shares:
            return place_shares(self._index.table, shares(self._model.view, self._plan))
        return place(self._index.table, self._plan)

    @cached_property
    def _taken(self) -> tuple[Table, Ints]:
        """What each new rank takes, as pieces of the source's own tensors."""
        from ckptlab.analysis import transfers

        return transfers.traced(self._model.view, self._placed[0]) if self._model.is_renamed else self._placed

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per new rank, with the columns of `Checkpoint.ranks`."""
        from ckptlab.analysis import frames

        return frames.ranks(self._placed[0], self._grid.coordinates())

    @cached_property
    def layers(self) -> pd.DataFrame:
        """A row per layer, with its new stage."""
        from ckptlab.analysis import frames

        index, table = self._index, self._placed[0]
        return frames.layers(table, layers_of(index.table), self._grid.coordinates(), parameter_counts(index, table))

    @cached_property
    def _shards(self) -> Shards:
        from ckptlab.analysis.shards import Shards

        return Shards(self._placed[0], self._grid.coordinates())

    @cached_property
    def shards(self) -> pd.DataFrame:
        """A row per piece that a new rank would own."""
        return self._shards.frame()

    @cached_property
    def transfers(self) -> pd.DataFrame:
        """A row per source rank and target rank that have bytes in common."""
        from ckptlab.analysis import transfers

        return transfers.between_ranks(self._source.table, *self._taken)

    @cached_property
    def sources(self) -> pd.DataFrame:
        """A row per new rank and old file that it reads from."""
        from ckptlab.analysis import transfers

        return transfers.from_files(self._source, *self._taken)

    @cached_property
    def problems(self) -> pd.DataFrame:
        """A row per finding, the gravest first. With a format, `write` refuses if and only if one is an error."""
        from ckptlab.analysis import frames

        return frames.findings(self._writing.findings if self.format else problems(self._index, self._plan))

    def state_dict(
        self, rank: int, state: str | None = None, *, partitioned: bool = False
    ) -> Mapping[str, torch.Tensor]:
        """The shards that a new rank computes with, read when asked for. `state` is as for `Checkpoint.tensor`.

        With `partitioned`, what the data ranks share is narrowed to this rank's flat fragment of it.
        """
        if not is_whole(rank, 0) or rank >= self._grid.world:
            raise CkptlabError(f"{self.topology} has no rank {rank!r}. Give 0 to {self._grid.world - 1}.")
        for finding in quantised_problems(self._index, self._plan):
            raise CkptlabError(f"Cannot reshape {self._index.path}: {finding.message}", self._index.path, "tp")
        model = self._model.view if self._model.is_renamed else View.of(self._index, self._grid.tp)
        whole, plan, owner = model.in_state(state), self._plan, self._index.table.owner
        tp_rank, stage, dp_rank, _ = self._grid.coordinates()[rank].tolist()
        spreads = plan.spreads(tp_rank, stage) if partitioned else {}

        def local(name: str, held: str) -> Expression:
            shard = sharded(whole.tensor(name, held), plan.shards[name := owner(name)][tp_rank])
            if name not in spreads or (held == WEIGHT and plan.partition == "groups"):
                return shard
            start, stop = spreads[name].span_of(plan.data_ranks(name).index(dp_rank))
            return shard if stop - start == shard.numel else flat(shard, start, stop)

        names = (
            name for name in whole.states if owner(name) in plan.shapes and plan.holds(stage, owner(name), dp_rank)
        )
        view = replace(whole, states={name: whole.states[name] for name in names}, expression=local)
        return LazyTensors(view, f"rank {rank} of {self.topology}")

    def write(
        self,
        out: PathLike | None = None,
        format: str | None = None,
        device: Any = "auto",
        *,
        layer_spec: str | None = None,
        config: Config = None,
        schedule: Mapping[str, Any] | None = None,
        dequantize: bool = False,
        dry_run: bool = False,
        verify: bool = False,
        overwrite: bool = False,
        sync: bool = True,
        progress: bool | Progress = True,
        cancel: threading.Event | None = None,
        executor: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> JobResult | DryRun:
        """Write this layout, with all that a resume needs, to the new folder `out`.

        `format` is by default the plan's, or else the source's. The output is opened and checked before it is moved
        into place; `verify` also compares every byte with the source. `dry_run` writes nothing, and gives the files,
        their size and the format's problems. An import's options are by default the plan's, and its
        result has the `launch_flags` that load it. The rest is as for `Checkpoint.merge`.
        """
        checked(WRITE_OPTIONS, {"format": format, "dry_run": dry_run, "verify": verify}, self._index.path)
        plan = self._for(format, layer_spec=layer_spec, config=config, schedule=schedule, dequantize=dequantize)
        writing = Writing(plan._model, plan._plan, plan.format)
        if dry_run:
            return writing.dry_run(str(out or "OUT"))
        sink = Output(out or "", overwrite, sync, storage_options, self._index.store).sink(plan._protected)
        return writing.run(sink, JobOptions(device, progress, cancel, executor), verify)

    def _for(self, format: str | None, **options: Any) -> Plan:
        """Return the plan of these degrees for a write, which may name another format or other options."""
        format = writer_for(self._source, self.format if format is None else format)[0]
        given = {name: value for name, value in options.items() if value not in (None, False)}
        if format == self.format and not given:
            return self
        return Plan(self._source, self._wanted, self._stage_bounds, format, **self._import_options | given)

    @property
    def plot(self) -> PlanPlots:
        return PlanPlots(self)

    def report(
        self, path: PathLike, *, overwrite: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> Path | str:
        """Write this preview as a report, in any format of `Checkpoint.report`."""
        from ckptlab.analysis.frames import ranks
        from ckptlab.report import LAYOUT, enough_of, write_report

        before = ranks(self._source.table, self._source.coordinates)
        frames = {"findings": self.problems, "layers": self.layers, "source_ranks": before, "ranks": self.ranks}
        output = Output(path, overwrite, True, storage_options, self._index.store)
        frames |= {"transfers": self.transfers, "shards": enough_of(self._shards)}
        contents = self._report_contents("plan", self._description()[1], frames, self._shards, {}, self.source_topology)
        return write_report(output, contents.covering(LAYOUT), self._index.protected)

    def _description(self) -> Description:
        facts = {
            "From": str(self.source_topology),
            "To": f"{self.topology}, on {self._grid.world:,} ranks" + f", as {self.format}" * bool(self.format),
            "Largest rank": format_bytes(self.ranks["bytes"].max()),
        }
        notes = [f"{row.severity}: {row.message}" for row in self.problems.itertuples()]
        return f"Reshape of {self._index.path}", facts, notes


class PlanPlots(CostPlots):
    """Each method returns a plotly Figure."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._plan = plan

    def rank_sizes(self, held: bool = False) -> Figure:
        """The bytes that each new rank would own, stacked by state; or those that it would hold in training."""
        from ckptlab import plots

        if held:
            return self.memory()
        return plots.rank_sizes(self._plan.ranks, title=f"Size per rank at {self._plan.topology}")

    def before_after(self) -> Figure:
        """The bytes of each old rank beside those of each new one, on one scale."""
        from ckptlab import plots
        from ckptlab.analysis import frames

        plan, source = self._plan, self._plan._source
        before = frames.ranks(source.table, source.coordinates)
        return plots.before_after(before, plan.ranks, f"before ({plan.source_topology})", f"after ({plan.topology})")

    def layers(self) -> Figure:
        """The layers of each new pipeline stage."""
        from ckptlab import plots

        return plots.layers(self._plan.layers)

    def transfers(self) -> Figure:
        """The bytes that each new rank takes from each old one."""
        from ckptlab import plots

        return plots.transfers(self._plan.transfers)

    def __repr__(self) -> str:
        names = "rank_sizes(), before_after(), layers(), transfers(), traffic(), traffic_matrix(), memory()"
        return f"Plots of a plan: {names}"
