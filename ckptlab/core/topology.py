"""The degrees of parallelism of a job, and where each of its ranks stands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ckptlab.core.regions import Ints

AXES = ("tp", "pp", "dp", "ep")
UNKNOWN = -1
MAX_RANKS = 2**17


@dataclass(frozen=True)
class Topology:
    """Tensor, pipeline, data and expert parallel degrees, and the ZeRO stage. None where the files don't say."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None  # expert groups lie inside the data axis, so they add no ranks
    zero_stage: int | None = None

    def __str__(self) -> str:
        parts = [f"{axis}={degree}" for axis in AXES if (degree := getattr(self, axis)) and (axis, degree) != ("ep", 1)]
        return " ".join(parts + [f"ZeRO-{self.zero_stage}"] * (self.zero_stage is not None)) or "not recorded"


@dataclass(frozen=True)
class Grid:
    """Ranks in Megatron's and DeepSpeed's order: tensor ranks fastest, then data ranks, then stages."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, topology: Topology) -> Grid:
        return cls(*(getattr(topology, axis) or 1 for axis in AXES))

    @property
    def world(self) -> int:
        return self.tp * self.pp * self.dp

    def rank(self, tp_rank: int = 0, pp_rank: int = 0, dp_rank: int = 0) -> int:
        return (pp_rank * self.dp + dp_rank) * self.tp + tp_rank

    def data_ranks(self, tp_rank: int = 0, pp_rank: int = 0) -> range:
        return range(self.rank(tp_rank, pp_rank), self.rank(tp_rank, pp_rank, self.dp), self.tp)

    def coordinates(self) -> Ints:
        """Return each rank's coordinates, with a column for each of `AXES`."""
        pp_rank, dp_rank, tp_rank = np.unravel_index(np.arange(self.world), (self.pp, self.dp, self.tp))
        return np.stack([tp_rank, pp_rank, dp_rank, dp_rank % self.ep], axis=1)


def unknown_coordinates(world: int) -> Ints:
    return np.full((world, len(AXES)), UNKNOWN, np.int64)
