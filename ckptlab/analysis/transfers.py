"""What a reshape would move: the overlap of two tables, summed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ckptlab.analysis.frames import nullable, record_files, texts
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.overlap import overlaps
from ckptlab.core.regions import Ints, boxes_of_range
from ckptlab.core.shards import Shard
from ckptlab.core.table import Table, sum_by
from ckptlab.core.table_builder import TableBuilder
from ckptlab.core.topology import MAX_RANKS
from ckptlab.view.described import stored_boxes
from ckptlab.view.expressions import sharded
from ckptlab.view.view import View


def between_ranks(source: Table, target: Table, origins: Ints) -> pd.DataFrame:
    """The bytes of each target rank, by the rank that saved their primary."""
    rank, target_rank, size = _flows(source, source.holders.rank, target, origins)
    frame = pd.DataFrame({"source_rank": nullable(rank), "target_rank": target_rank, "bytes": size})
    return frame.sort_values(["source_rank", "target_rank"], ignore_index=True)


def from_files(index: CheckpointIndex, target: Table, origins: Ints) -> pd.DataFrame:
    """The bytes of each target rank, by the file that they are read from."""
    codes, files = pd.factorize(np.array(record_files(index), object))
    file, target_rank, size = _flows(index.table, codes[index.table.holders.record], target, origins)
    order = np.lexsort((file, target_rank))
    return pd.DataFrame({"target_rank": target_rank[order], "file": texts(files)[file[order]], "bytes": size[order]})


def traced(view: View, target: Table) -> tuple[Table, Ints]:
    """Restate what the ranks of `target` take of a renamed view, as pieces of the source's own tensors."""
    builder, origins = TableBuilder(), dict[tuple[str, str], int]()
    boxes = target.boxes
    for number, info in enumerate(target.tensors):
        whole = view.tensor(info.name, info.state)
        pieces = target.pieces(np.arange(*target.bounds[number : number + 2]))
        columns = pieces.box, pieces.start, pieces.stop, pieces.rank
        for at, start, stop, rank in zip(*(column.tolist() for column in columns), strict=True):
            offset, size = (tuple(one[at, : len(info.shape)].tolist()) for one in (boxes.offset, boxes.size))
            piece = sharded(whole, Shard.box(info.shape, offset, size))
            for part in boxes_of_range(size, start, stop):
                for stored, box in stored_boxes(piece.part(*part)):
                    read = replace(info, name=str(stored.tensor), shape=stored.shape)
                    origins[read.name, read.state] = stored.tensor
                    builder.add(read, box, rank=rank)
    table = builder.build()
    return table, np.array([origins[info.name, info.state] for info in table.tensors], np.int64)


def _flows(source: Table, keys: NDArray[Any], target: Table, origins: Ints) -> tuple[Ints, Ints, Ints]:
    """Each pair of a source holder's key and a target rank, with their bytes in the target's dtype."""
    pairs, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for overlap in overlaps(source, keys, target, origins):
        pair = keys[overlap.source].astype(np.int64) * MAX_RANKS + target.holders.rank[overlap.target]
        pair, size = _totals(pair, overlap.nbytes)
        pairs.append(pair)
        sizes.append(size)
    pair, size = _totals(np.concatenate(pairs), np.concatenate(sizes))
    return pair // MAX_RANKS, pair % MAX_RANKS, size


def _totals(keys: Ints, values: Ints) -> tuple[Ints, Ints]:
    codes, distinct = pd.factorize(keys)
    return distinct, sum_by(codes, values, len(distinct))
