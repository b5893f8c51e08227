"""What chunks and their writers show of a job's degrees. DCP records no mesh, so what they leave open is None."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ckptlab.core.regions import Ints, Shape
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.core.topology import AXES, UNKNOWN, Grid, Topology, unknown_coordinates
from ckptlab.formats.dcp.metadata import TensorEntry
from ckptlab.formats.dcp.placing import Entries, is_cut
from ckptlab.models.experts import is_of_a_mixture
from ckptlab.models.layers import BLOCK_NAME

MIN_BLOCK_TENSORS = 4  # replicas take turns to write, so with fewer a block could fall to one of them by chance


class Degrees(NamedTuple):
    topology: Topology
    coordinates: Ints
    cuts: Mapping[str, ShardSpec]  # by tensor parallelism
    shards: int | None  # how many ranks FSDP cuts a tensor over; the rest of dp are replicas


def infer_degrees(weights: Entries, world: int, trained: Collection[str] = ()) -> Degrees:
    dense = {name: entry for name, entry in weights.items() if len(entry.shape) in (1, 2) and not is_of_a_mixture(name)}
    dense = {name: entry for name, entry in dense.items() if name in trained or is_cut(entry) or not trained}
    grids = {name: _grid(entry) for name, entry in dense.items()}
    (shards, tp), stages = _shards_and_tp(dense, grids), _stages(weights, world)
    if not (shards and tp and stages) or world % (shards * tp * len(stages)):
        return Degrees(Topology(tp=tp, pp=len(stages) or None), unknown_coordinates(world), {}, shards)
    grid = Grid(tp, len(stages), world // (tp * len(stages)))
    witnesses = [entry for name, entry in dense.items() if grids[name] == (shards, tp)]
    usual = _in_usual_order(grid, shards, stages, witnesses)
    cuts = {name: cut for name in dense if tp > 1 and (cut := _cut(dense[name], grids[name], shards, tp))}
    coordinates = _coordinates_of(grid) if usual else unknown_coordinates(world)
    return Degrees(Topology(grid.tp, grid.pp, grid.dp), coordinates, cuts, shards)


def _coordinates_of(grid: Grid) -> Ints:
    """Expert groups are never told."""
    coordinates = grid.coordinates()
    coordinates[:, AXES.index("ep")] = UNKNOWN
    return coordinates


def _starts(entry: TensorEntry, axis: int) -> list[int]:
    return sorted({chunk.offset[axis] for chunk in entry.chunks})


def _grid(entry: TensorEntry) -> Shape:
    return tuple(len(_starts(entry, axis)) for axis in range(len(entry.shape)))


def _shards_and_tp(dense: Entries, grids: Mapping[str, Shape]) -> tuple[int | None, int | None]:
    """FSDP cuts every parameter on axis 0. Tensor parallelism alone cuts axis 1, and leaves the norms whole."""
    most = max(map(math.prod, grids.values()), default=0)
    crossed = [grid for grid in grids.values() if grid[1:] > (1,)]
    shards, tp = max(crossed, default=(most, 1))
    if not most or shards * tp != most or any(grid[1] != tp for grid in crossed):
        return None, None
    fits = {name: grid[0] == _count_of_starts(dense[name].shape[0], shards) for name, grid in grids.items()}
    vectors = [fits[name] for name, grid in grids.items() if len(grid) == 1]
    even = tp > 1 or all(fits[name] for name, entry in dense.items() if is_cut(entry))
    return (shards, tp) if even and (any(vectors) or not vectors) else (None, None)


def _count_of_starts(rows: int, shards: int) -> int:
    """FSDP's pieces are as torch.chunk's, and the empty ones all start at the end."""
    return min(shards, math.ceil(rows / math.ceil(rows / shards)) + 1) if rows else 1


def _cut(entry: TensorEntry, grid: Shape, shards: int, tp: int) -> ShardSpec | None:
    if grid[1:] == (tp,):
        return ShardSpec(1)
    if grid[0] == shards * tp:
        return ShardSpec(0)
    return REPLICATED if grid[0] == shards and entry.shape[0] >= shards * tp else None


def _stages(weights: Entries, world: int) -> list[set[int]]:
    """The ranks that wrote each pipeline stage, in the order of their first blocks; none if that cannot be told."""
    blocks: dict[tuple[int, str], list[TensorEntry]] = {}
    for name, entry in weights.items():
        if match := BLOCK_NAME.match(name):
            blocks.setdefault((int(match[2]), match[1]), []).append(entry)
    if world == 1 or any(len(_writers([entry])) == world for entry in weights.values()):
        return [set(range(world))]
    stages: list[set[int]] = []
    for key in sorted(blocks):
        ranks = _writers(blocks[key])
        joined = [stage for stage in stages if stage & ranks]
        at = stages.index(joined[0]) if joined else len(stages)
        stages = [*stages[:at], ranks.union(*joined), *(stage for stage in stages[at:] if not stage & ranks)]
    if not stages or _writers(weights.values()) - set().union(*stages):
        return []
    proved = len({len(stage) for stage in stages}) == 1 and sum(map(len, stages)) == world
    large = all(len(entries) >= MIN_BLOCK_TENSORS for entries in blocks.values())
    return stages if len(stages) == 1 or (proved and large) else []


def _writers(entries: Iterable[TensorEntry]) -> set[int]:
    return {chunk.rank for entry in entries for chunk in entry.chunks}


def _in_usual_order(grid: Grid, shards: int, stages: list[set[int]], witnesses: list[TensorEntry]) -> bool:
    """Whether every rank wrote the chunks that its place in `grid` would give it."""
    places = grid.coordinates().tolist()
    if any(rank < 0 or places[rank][1] != stage for stage, ranks in enumerate(stages) for rank in ranks):
        return False
    for entry in witnesses:
        rows, columns = _starts(entry, 0), _starts(entry, 1)
        for chunk in entry.chunks:
            tp_rank, _, dp_rank, _ = places[chunk.rank]
            if chunk.offset != (rows[dp_rank % shards], columns[tp_rank]):
                return False
    return bool(witnesses)
