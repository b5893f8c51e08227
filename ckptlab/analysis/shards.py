"""The `shards` frame, of which only the rows that are wanted get built. A large mixture has tens of millions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ckptlab.analysis import frames
from ckptlab.core.regions import Ints
from ckptlab.core.table import Pieces, Table

OF_A_RUN = ["name", "state", "role", "shape", "offset"]
OF_A_PIECE = ["start", "stop", "bytes"]  # the other columns are a holder's


@dataclass(frozen=True)
class Shards:
    """The pieces of a table. It has a dataframe's `len` and `take`."""

    table: Table
    coordinates: Ints
    files: Sequence[str] | None = None  # of each record; a plan has none

    @cached_property
    def _starts(self) -> Ints:
        """The position of each run's first piece, and then the end."""
        return np.append(0, self.table.counts.cumsum())

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _rows(self, pieces: Pieces) -> pd.DataFrame:
        return frames.shards(pieces, self.coordinates, self.files)

    def frame(self) -> pd.DataFrame:
        return self._rows(self.table.pieces())

    def take(self, positions: Ints | Sequence[int]) -> pd.DataFrame:
        rows = self._starts.searchsorted(positions, "right") - 1
        return self._rows(self.table.pieces_at(rows, np.asarray(positions, np.int64) - self._starts[rows]))

    def pages(self, rows: int) -> Iterator[pd.DataFrame]:
        """Build the frame so many rows at a time. An empty one has one page."""
        for start in range(0, max(len(self), 1), rows):
            yield self.take(np.arange(start, min(start + rows, len(self))))

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row per run, with the columns in which its pieces agree."""
        return self.take(self._starts[:-1])[OF_A_RUN]

    @cached_property
    def holders(self) -> pd.DataFrame:
        """A row per holder, with the columns in which its pieces agree."""
        holder = np.arange(len(self.table.holders.rank))
        zeros = np.zeros_like(holder)
        return self._rows(Pieces(self.table, zeros, zeros, zeros, holder, zeros)).drop(columns=OF_A_RUN + OF_A_PIECE)

    def where(self, runs: NDArray[np.bool_], holders: NDArray[np.bool_]) -> Shards:
        """Return the pieces of some runs that lie with some holders."""
        return replace(self, table=self.table.with_rows(runs).held_by(holders))

    def of(self, name: str | None = None, state: str | None = None, rank: int | None = None) -> Shards:
        """Return the pieces that have these values. None matches all."""
        table, name = self.table, name and self.table.owner(name)
        chosen = np.array([name in (None, info.name) and state in (None, info.state) for info in table.tensors], bool)
        return self.where(chosen[table.tensor], (table.holders.rank == rank) | (rank is None))
