"""A reshape, previewed."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from ckptlab.analysis import frames, preview
from ckptlab.analysis.findings import findings_frame
from ckptlab.analysis.schemes import scheme_for
from ckptlab.display import as_html, as_text
from ckptlab.errors import CkptlabError
from ckptlab.formats.hints import is_whole
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.placement import place
from ckptlab.layout.regions import Ints
from ckptlab.layout.table import Table
from ckptlab.layout.topology import AXES, MAX_RANKS, Grid, Topology
from ckptlab.units import format_bytes

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure


def _target(snapshot: Snapshot, wanted: Topology) -> Topology:
    for axis in AXES:
        if (degree := getattr(wanted, axis)) is not None and not is_whole(degree, 1):
            raise CkptlabError(f"Cannot reshape {snapshot.path} to {axis}={degree!r}. Give a whole number from 1.")
    stage = snapshot.topology.zero_stage if wanted.zero_stage is None else wanted.zero_stage
    if stage is not None and not (is_whole(stage, 0) and stage <= 3):
        raise CkptlabError(f"Cannot reshape {snapshot.path} to zero_stage={stage!r}. Give 0, 1, 2 or 3.")
    tp, pp, dp, ep = (int(getattr(wanted, axis) or getattr(snapshot.topology, axis) or 1) for axis in AXES)
    if tp * pp * dp > MAX_RANKS:
        raise CkptlabError(
            f"Cannot reshape {snapshot.path} to {tp} x {pp} x {dp} = {tp * pp * dp:,} ranks. "
            f"Choose degrees that give at most {MAX_RANKS:,}."
        )
    return Topology(tp, pp, dp, ep, None if stage is None else int(stage))


class Plan:
    """What each rank of another layout would own. Made by `Checkpoint.reshape`; it reads no tensor data."""

    def __init__(self, snapshot: Snapshot, wanted: Topology) -> None:
        self._snapshot = snapshot
        self.source_topology = snapshot.topology
        self.topology = _target(snapshot, wanted)
        self._grid = Grid.of(self.topology)
        self._scheme = scheme_for(snapshot, self.topology)

    @cached_property
    def _placed(self) -> tuple[Table, Ints]:
        return place(self._snapshot.table, self._scheme)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per new rank, with the columns of `Checkpoint.ranks`."""
        return frames.ranks(self._placed[0], self._grid.coordinates())

    @cached_property
    def transfers(self) -> pd.DataFrame:
        """A row per source rank and target rank that have bytes in common."""
        return preview.transfers(self._snapshot.table, *self._placed, self._grid.world)

    @cached_property
    def problems(self) -> pd.DataFrame:
        """A row per finding, the gravest first."""
        return findings_frame(preview.problems(self._snapshot, self._scheme))

    @property
    def plot(self) -> PlanPlots:
        return PlanPlots(self)

    def _description(self) -> tuple[str, dict[str, str], list[str]]:
        facts = {
            "From": str(self.source_topology),
            "To": f"{self.topology}, on {self._grid.world:,} ranks",
            "Largest rank": format_bytes(self.ranks["bytes"].max()),
        }
        notes = [f"{row.severity}: {row.message}" for row in self.problems.itertuples()]
        return f"Reshape of {self._snapshot.path}", facts, notes

    def __repr__(self) -> str:
        return as_text(*self._description())

    def _repr_html_(self) -> str:
        return as_html(*self._description())


class PlanPlots:
    """Each method returns a plotly Figure."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def rank_sizes(self) -> Figure:
        """The bytes that each new rank would own, stacked by state."""
        from ckptlab import plots

        return plots.rank_sizes(self._plan.ranks, title=f"Size per rank at {self._plan.topology}")

    def transfers(self) -> Figure:
        """The bytes that each new rank takes from each old one."""
        from ckptlab import plots

        return plots.transfers(self._plan.transfers)

    def __repr__(self) -> str:
        return "Plots of a plan: rank_sizes(), transfers()"
