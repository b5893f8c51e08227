"""A table of runs says what it would if each piece were listed, and what dealing out single elements gives."""

import math
from collections import Counter

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlab.analysis import frames, transfers
from ckptlab.core.overlap import coverage_fault, whole_tensors
from ckptlab.core.shards import FlatPartition, ShardSpec
from ckptlab.core.table import TensorInfo, stage_of_tensors
from ckptlab.core.table_builder import Holder, TableBuilder
from ckptlab.core.topology import Grid

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
PARTS = 12
GRID = Grid(pp=6, dp=6)


@st.composite
def models(draw):
    """A few tensors, some of one shape, as experts are."""
    shapes = draw(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple), min_size=1, max_size=2))
    kinds = st.tuples(st.sampled_from(["master", "exp_avg"]), st.sampled_from(shapes), st.sampled_from([2, 4]))
    drawn = draw(st.lists(kinds, min_size=1, max_size=4))
    return [TensorInfo(f"t{at}", state, shape, f"int{8 * size}", size) for at, (state, shape, size) in enumerate(drawn)]


@st.composite
def dealings(draw, infos):
    """Each tensor rank's shard of each tensor, with its partitions. Tensors of one shape are often cut alike."""
    dealt, by_shape = [], {}
    for info in infos:
        if info.shape not in by_shape or draw(st.integers(0, 3)) == 0:
            blocks = tuple(draw(st.lists(st.integers(1, 2), min_size=1, max_size=2)))
            cut = ShardSpec(draw(st.integers(0, len(info.shape) - 1)), blocks)
            by_shape[info.shape] = (
                cut.split(info.shape, draw(st.integers(1, 3))),
                draw(st.integers(0, 20)),
                draw(st.integers(1, PARTS)),
            )
        shards, before, parts = by_shape[info.shape]
        for tp_rank, shard in enumerate(shards):
            width = max(-(-(before + shard.numel) // parts), 1)
            dealt.append((info, tp_rank, shard, FlatPartition(shard.numel, width, before, draw(st.integers(0, 9)))))
    return dealt


def holder(tp_rank, part):
    rank = tp_rank * PARTS + part
    return Holder(rank, rank + 100, 1000 * rank)


def in_runs(dealt):
    builder = TableBuilder()
    for info, tp_rank, shard, spread in dealt:
        builder.add_partitioned(info, shard, spread, builder.holders([holder(tp_rank, part) for part in range(PARTS)]))
    return builder.build()


def elements(dealt):
    """By name and flat position: the rank and the record of each element, and its place in that record."""
    found = {}
    for info, tp_rank, shard, spread in dealt:
        for block in shard.blocks:
            for index in np.ndindex(block.size):
                local = np.ravel_multi_index(np.add(index, block.local_offset), shard.shape)
                part, place = divmod(spread.before + local, spread.width)
                rank, record, offset = holder(tp_rank, part)
                position = np.ravel_multi_index(np.add(index, block.offset), info.shape)
                found[info.name, position] = rank, record, offset + spread.position + place
    return found


def elements_of(table):
    found, pieces, boxes = {}, table.pieces(), table.boxes
    for at, box in enumerate(pieces.box):
        assert pieces.start[at] < pieces.stop[at]
        for flat in range(pieces.start[at], pieces.stop[at]):
            index, tensor = np.array(np.unravel_index(flat, boxes.size[box])), pieces.tensor[at]
            key = table.tensors[tensor].name, np.ravel_multi_index(index + boxes.offset[box], table.shapes[tensor])
            assert key not in found
            found[key] = pieces.rank[at], pieces.record[at], pieces.origin[at] + index @ boxes.strides[box]
    return found


def listed(dealt, lost):
    """The same table, with a row for each piece."""
    builder = TableBuilder()
    for info, tp_rank, shard, spread in dealt:
        builder.declare(info)
        for part in spread.parts:
            if (rank := holder(tp_rank, part).rank) not in lost:
                builder.add(info, shard, rank=rank, span=spread.span_of(part))
    return builder.build()


def in_order(shards):
    return sorted(shards.astype(object).fillna(-1).values.tolist())


@seeded
@given(st.data(), models(), st.sets(st.integers(0, 3 * PARTS), max_size=5))
def test_runs_equal_their_pieces_also_when_ranks_are_lost(data, infos, lost):
    dealt, places = data.draw(dealings(infos)), GRID.coordinates()
    whole, single = in_runs(dealt), listed(dealt, lost)
    table = whole.held_by(~np.isin(whole.holders.rank, list(lost)))
    assert elements_of(table) == {key: place for key, place in elements(dealt).items() if place[0] not in lost}
    assert in_order(frames.shards(table.pieces(), places)) == in_order(frames.shards(single.pieces(), places))
    pd.testing.assert_frame_equal(frames.ranks(table, places), frames.ranks(single, places))
    assert frames._splits(table).tolist() == frames._splits(single).tolist()
    assert stage_of_tensors(table, places).tolist() == stage_of_tensors(single, places).tolist()
    faults = [coverage_fault(single, tensor) for tensor in range(len(infos))]
    assert [coverage_fault(table, tensor) for tensor in range(len(infos))] == faults
    assert set(whole_tensors(table)) == {tensor for tensor, fault in enumerate(faults) if not fault}


@seeded
@given(st.data(), models())
def test_transfers_between_runs_count_each_element(data, infos):
    old, new = data.draw(dealings(infos)), data.draw(dealings(infos))
    sizes, targets, want = {info.name: info.itemsize for info in infos}, elements(new), Counter()
    for key, (rank, _, _) in elements(old).items():
        want[rank, targets[key][0]] += sizes[key[0]]
    for source in (in_runs(old), listed(old, ())):
        moved = transfers.between_ranks(source, in_runs(new), np.arange(len(infos)))
        assert {(source, target): size for source, target, size in moved.values.tolist()} == want


def test_a_partitioned_tensor_is_one_row_on_any_number_of_ranks():
    builder, info, ranks = TableBuilder(), TensorInfo("x", "master", (7168, 2048), "float32", 4), 100_000
    spread = FlatPartition(info.numel, math.ceil(info.numel / ranks))
    builder.add_partitioned(
        info, ShardSpec().split(info.shape, 1)[0], spread, builder.holders([*map(Holder, range(ranks))])
    )
    table = builder.build()
    assert len(table) == 1
    assert table.bytes_by_holder().sum() == info.nbytes
