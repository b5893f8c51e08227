"""The Paddle programs that users hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.programs.agreement import disagreements
from ckptlab.analysis.programs.collectives import PP
from ckptlab.analysis.programs.ranks import RankProgram, read_rank
from ckptlab.analysis.programs.rings import fitting_rings
from ckptlab.api.options import DEGREES, STEP_SETTINGS
from ckptlab.basics.display import Described, Description
from ckptlab.basics.findings import Finding
from ckptlab.basics.options import checked
from ckptlab.basics.progress import slow_loop
from ckptlab.basics.units import format_bytes, plural, some
from ckptlab.errors import CkptlabError
from ckptlab.formats.programs import program_files
from ckptlab.storage.folders import PathLike, locate

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

MOST_NOTES = 5


def open_programs(
    folder: PathLike | Sequence[PathLike], *, tp: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> Programs:
    """Read a Paddle static sharding job from its `main_sharding_<rank>` or `rank_<rank>.pdmodel` files.

    `folder` may be a URL, or a list of per-node folders. `tp` is the tensor-parallel degree, for a job that does not
    show it.
    """
    place, only = locate(folder, storage_options)
    checked(DEGREES, {"tp": tp}, str(place))
    files = list(program_files(place, only).items())
    return Programs(str(only or place), [read_rank(*one) for one in slow_loop(files, "Reading programs")], tp)


class Programs(Described):
    """The main programs of a job's ranks. Made by `ckptlab.open_programs`."""

    def __init__(self, path: str, ranks: Sequence[RankProgram], tp: int | None) -> None:
        self.path = path
        self._ranks, self._layouts = ranks, fitting_rings(ranks, tp)
        self._rings = self._layouts[0] if len(self._layouts) == 1 else None

    @cached_property
    def ops(self) -> pd.DataFrame:
        """A row per collective of each rank, in program order."""
        from ckptlab.analysis.programs import tables

        return tables.ops(self._ranks)

    @cached_property
    def owners(self) -> pd.DataFrame:
        """A row per parameter and rank that owns it and its gradient. Each replica has an owner."""
        from ckptlab.analysis.programs import tables

        return tables.owners(self._ranks, self._rings)

    def check(self) -> pd.DataFrame:
        """A row per finding: a rank that does not wait where it must, or ranks that disagree."""
        from ckptlab.analysis import frames

        return frames.findings(self._findings())

    def fuse(self, mb: float = 32) -> pd.DataFrame:
        """A row per group that fusion would make of each rank's reduced gradients, with a limit of `mb` MiB."""
        from ckptlab.analysis.programs import tables

        if isinstance(mb, bool) or not isinstance(mb, Real) or not mb > 0:
            raise CkptlabError(f"The programs in {self.path} were given mb={mb!r}. Give a number of MiB above 0.")
        return tables.fused(self._ranks, mb)

    def traffic(self, micro_batch: int | None = None, *, accumulation: int | None = None) -> pd.DataFrame:
        """A row per rank, axis and op, for one optimizer step. `attrs["notes"]` says what is left out.

        `micro_batch` stands for a first dimension of -1. A pipeline and gradient merge need `accumulation`.
        """
        from ckptlab.analysis.programs import tables

        checked(STEP_SETTINGS, {"micro_batch": micro_batch, "accumulation": accumulation}, self.path)
        if self._rings is None:
            raise CkptlabError(f"The traffic of {self.path} depends on its rings. {self._why_no_rings()}", self.path)
        accumulates = self._rings.degrees[PP] > 1 or any(rank.merges_gradients for rank in self._ranks)
        if accumulates and accumulation is None:
            cause = f"The programs in {self.path} run several micro-batches a step, and do not say how many"
            raise CkptlabError(f"{cause}. Give accumulation.", self.path, "accumulation")
        if not accumulates and accumulation not in (None, 1):
            raise CkptlabError(f"The programs in {self.path} update after every batch. Leave accumulation out.")
        return tables.traffic(self._ranks, self._rings, micro_batch, accumulation or 1)

    @property
    def plot(self) -> ProgramPlots:
        return ProgramPlots(self)

    def _why_no_rings(self) -> str:
        if self._layouts:
            return f"The programs fit {' and '.join(f'({rings})' for rings in self._layouts[:3])} alike. Give tp."
        return f"No layout of {plural(self._ranks[-1].rank + 1, 'rank')} fits. Give every rank's program, and check tp."

    def _findings(self) -> Iterator[Finding]:
        for rank in self._ranks:
            yield from rank.faults
        if self._rings is None:
            yield Finding("warning", "not-compared", f"The ranks were not compared. {self._why_no_rings()}")
            return
        yield from disagreements(self._ranks, self._rings)
        if absent := sorted(set(range(self._rings.world)) - {rank.rank for rank in self._ranks}):
            message = f"There is no program for rank {some(list(map(str, absent)))}, so it was not checked."
            yield Finding("warning", "missing-rank", message, rank=absent[0])

    def _description(self) -> Description:
        sizes = [one.bytes() for rank in self._ranks for one in rank.collectives]
        unknown = f" and {sizes.count(None):,} of unknown size" * (None in sizes)
        findings = list(self._findings())
        facts = {
            "Ranks": f"{len(self._ranks):,}",
            "Layout": str(self._rings or "unknown"),
            "Collectives": f"{len(sizes):,}, with {format_bytes(sum(filter(None, sizes)))} in all{unknown}",
            "Check": plural(len(findings), "finding") if findings else "no findings",
        }
        notes = [
            f"{one.severity}{'' if one.rank is None else f' on rank {one.rank}'}: {one.message}"
            for one in findings[:MOST_NOTES]
        ]
        return f"Paddle programs {self.path}", facts, notes


class ProgramPlots:
    """Each method returns a plotly Figure."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def traffic(self, *args: Any, **settings: Any) -> Figure:
        """The bytes that each rank sends in a step, stacked by op. Takes the arguments of `Programs.traffic`."""
        from ckptlab import plots

        return plots.traffic(self._programs.traffic(*args, **settings))

    def message_sizes(self) -> Figure:
        """How many collectives there are of each size, stacked by op."""
        from ckptlab import plots

        return plots.message_sizes(self._programs.ops)

    def __repr__(self) -> str:
        return "Plots of Paddle programs: traffic(), message_sizes()"
