"""Joining the optimizer's state, which is keyed by internal names, to the weights of one model-parallel rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptlab.basics.units import plural, some
from ckptlab.core.table import MASTER, Role, TensorInfo
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.paddle.names import MASTERS, SLICED, state_name
from ckptlab.formats.paddle.run import note_number
from ckptlab.formats.paddle.weights import LocalWeight, buffers_in
from ckptlab.storage.containers.paddle_save import internal_name
from ckptlab.storage.containers.plain import nested, plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize
from ckptlab.storage.probes import probe
from ckptlab.storage.tensors import StoredTensor

PROBED_MASTERS = 8
HALF_PRECISION = 2**-7  # bfloat16's step: some of Paddle's casts cut instead of rounding


class RankState(NamedTuple):
    """One sharding rank's optimizer."""

    rank: int
    state_dict: Any  # None if its file is lost
    label: str = "optimizer"  # the start of the names of what stays unnamed


class StatePiece(NamedTuple):
    key: str
    tensor: StoredTensor
    rank: int


class PaddleOptimizer:
    """The state that the sharding ranks of one model-parallel rank saved. Its numbers go to `metadata`."""

    def __init__(
        self, builder: IndexBuilder, held: Sequence[LocalWeight], saved: Sequence[RankState], metadata: dict[str, Any]
    ) -> None:
        self._builder, self._held, self._saved, self._metadata = builder, held, saved, metadata
        names = [internal_name(weight.tensor) or weight.name for weight in held]
        counts = Counter(names)
        self._weights = {name: weight for name, weight in zip(names, held, strict=True) if counts[name] == 1}
        self._pieces: dict[tuple[LocalWeight, str], list[StatePiece]] = {}
        self._sliced: set[LocalWeight] = set()
        for one in saved:
            self._collect(one)
        odd = (piece.tensor.shape != held.shard.shape for (held, _), each in self._pieces.items() for piece in each)
        self.is_split = len(saved) > 1 and not self._sliced and any(odd)  # stage 1 with `split_param`

    @property
    def stage(self) -> int | None:
        """None for whole parameters dealt out in their own order, as stage 2 does and stage 1 can."""
        if self._sliced or self.is_split:
            return 3 if self._sliced else 1
        owners = {held: pieces[0].rank for (held, _), pieces in self._pieces.items()}
        largest_first = [0] * len(self._saved)
        for numel in sorted((held.shard.numel for held in owners), reverse=True):
            largest_first[largest_first.index(min(largest_first))] += numel
        found = [sum(held.shard.numel for held, rank in owners.items() if rank == one.rank) for one in self._saved]
        return 1 if owners and found == largest_first else None

    def stateless(self) -> list[LocalWeight]:
        trained = {held for held, _ in self._pieces}
        return [held for held in self._held if held not in trained]

    def place(self) -> None:
        for (held, state), pieces in self._pieces.items():
            if len(self._saved) == 1 and pieces[0].tensor.shape != held.shard.shape:
                self._leave_unnamed(pieces[0])
            elif (self.is_split or held in self._sliced) and all(len(piece.tensor.shape) == 1 for piece in pieces):
                self._place_flat(held, state, pieces)
            else:
                for index, (_, tensor, rank) in enumerate(pieces):
                    role = max(held.role, Role.REPLICA if index else Role.PRIMARY)
                    self._builder.place(held.name, state, tensor, held.shard, rank=rank, role=role)
        self._compare_masters()
        if len(self._saved) > 1:
            self._note_stateless()

    def _collect(self, saved: RankState) -> None:
        for key, value in fields(saved.state_dict).items():
            name, label = state_name(key), f"{saved.label}.{key}"
            if key == MASTERS:
                for parameter, master in fields(value).items():
                    self._add(str(parameter), MASTER, StatePiece(f"{label}.{parameter}", master, saved.rank))
            elif name and isinstance(value, StoredTensor):
                if name.is_counter:
                    note_number(self._metadata, name.state, value)
                else:
                    self._add(name.parameter, name.state, StatePiece(label, value, saved.rank))
            elif any(isinstance(leaf, StoredTensor) and leaf.shape for _, leaf in nested(value)):
                self._builder.place_unnamed(label, value, saved.rank)
            elif key not in self._metadata:
                self._metadata[str(key)] = plain(value)

    def _add(self, parameter: str, state: str, piece: StatePiece) -> None:
        held = self._weights.get(parameter.removeprefix(SLICED))
        if held is None or any(other.rank == piece.rank for other in self._pieces.get((held, state), ())):
            self._leave_unnamed(piece)
            return
        self._pieces.setdefault((held, state), []).append(piece)
        if parameter.startswith(SLICED):
            self._sliced.add(held)

    def _leave_unnamed(self, piece: StatePiece) -> None:
        self._builder.place_unnamed(piece.key, piece.tensor, piece.rank)
        self._builder.assume(
            f"Some of the optimizer's state in {self._builder} fits no weight by Paddle's internal name and by shape, "
            "and is listed as unnamed. It may be one rank's part, or another model's.",
            optimizer_only=True,
        )

    def _place_flat(self, held: LocalWeight, state: str, pieces: list[StatePiece]) -> None:
        """Pieces follow each other in rank order, with padding at the end. After a lost rank none has a known place."""
        lost = next((one.rank for one in self._saved if one.state_dict is None), None)
        builder, start, numel = self._builder, 0, held.shard.numel
        for _, tensor, rank in pieces:
            info = TensorInfo(held.name, state, held.shard.whole, tensor.dtype, itemsize(tensor.dtype))
            builder.table.declare(info)
            if start < numel and (lost is None or rank < lost):
                span, record = (start, min(numel, start + tensor.numel)), builder.record(tensor.record)
                builder.table.add(info, held.shard, rank=rank, role=held.role, span=span, record=record, origin=-start)
                start += tensor.numel
        if start < numel and lost is None:
            builder.fault(
                "missing-file",
                f"{builder} has {start:,} of the {numel:,} elements of the {state} of {held.name!r}. The last "
                "sharding rank's optimizer file is missing, or one is of another save. Restore it.",
                name=held.name,
            )

    def _compare_masters(self) -> None:
        """Files are paired by name alone, and a merge would prefer a stale master to its weight."""
        masters = [(held, pieces[0].tensor) for (held, state), pieces in self._pieces.items() if state == MASTER]
        if any(one.state_dict is None for one in self._saved):
            return
        for held, master in masters[:PROBED_MASTERS]:
            ours, theirs = probe(master), probe(held.tensor)
            count, placed = min(len(ours), len(theirs)), len(self._saved) > 1 or master.shape == held.shard.shape
            if placed and not np.allclose(theirs[:count], ours[:count], HALF_PRECISION, 1e-7, equal_nan=True):
                self._builder.assume(
                    f"The master of {held.name!r} in {master.record.file} does not round to its weight, so the two "
                    "files may be of different steps. Masters are used; ask for state='weight' to get the weights."
                )
                return

    def _note_stateless(self) -> None:
        buffers = buffers_in({held.name: held.tensor for held in self._held})
        floats = [held.name for held in self.stateless() if held.tensor.dtype in TRAINING_FLOATS]
        if self._pieces and (names := [name for name in floats if name not in buffers]):
            self._builder.assume(
                f"No sharding rank has optimizer state for {plural(len(names), 'weight')} ({some(names, 2)}), which "
                "are taken to be frozen. If the last ranks' files are missing, the hint 'dp' makes that an error.",
                hint="dp",
            )


def sharding_config(degree: int, optimizers: Sequence[PaddleOptimizer]) -> Mapping[str, Any]:
    return {"sharding_degree": degree, "split_param": any(optimizer.is_split for optimizer in optimizers)}
