"""Any tensor, cut by any mix of boxes and flat ranges, reads back equal; and overlaps count true."""

import itertools
import math

import numpy as np
import pytest
import torch
from cases import identical
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptlab
from ckptlab import Checkpoint, CkptlabError
from ckptlab.core.hints import Hints
from ckptlab.core.overlap import overlaps
from ckptlab.core.regions import boxes_of_range
from ckptlab.core.shards import Shard, ShardSpec
from ckptlab.core.table import TensorInfo
from ckptlab.core.table_builder import TableBuilder
from ckptlab.formats.common.index_builder import CheckpointLocation, IndexBuilder
from ckptlab.formats.megatron.buckets import place_range
from ckptlab.storage.containers import sniffing
from ckptlab.storage.folders import locate

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def bounds(draw, length):
    return [0, *sorted(draw(st.lists(st.integers(0, length), max_size=3))), length]


def boxes(draw, whole, offset, size, depth):
    if not size or not depth or draw(st.booleans()):
        return [Shard.box(whole, offset, size)]
    axis, parts = draw(st.integers(0, len(size) - 1)), []
    for low, high in itertools.pairwise(bounds(draw, size[axis])):
        corner = (*offset[:axis], offset[axis] + low, *offset[axis + 1 :])
        parts += boxes(draw, whole, corner, (*size[:axis], high - low, *size[axis + 1 :]), depth - 1)
    return parts


@st.composite
def cuttings(draw, shape):
    """Shards that tile `shape`, each with the bounds of its flat ranges, or None if it is saved whole."""
    if shape and draw(st.booleans()):
        blocks = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
        shards = ShardSpec(draw(st.integers(0, len(shape) - 1)), blocks).split(shape, draw(st.integers(1, 3)))
    else:
        shards = boxes(draw, shape, (0,) * len(shape), shape, 3)
    return [(shard, bounds(draw, shard.numel) if draw(st.booleans()) else None) for shard in shards]


def window(offset, size):
    return tuple(slice(at, at + length) for at, length in zip(offset, size, strict=True))


def local(whole, shard):
    part = whole.new_empty(shard.shape)
    for block in shard.blocks:
        part[window(block.local_offset, block.size)] = whole[window(block.offset, block.size)]
    return part


def checkpoint_of(folder, whole, cutting, transposed=False):
    """Torch saves the parts; we only say where each belongs."""
    saved = []
    for shard, cuts in cutting:
        part = local(whole, shard)
        if cuts is None:
            axes = tuple(reversed(range(part.ndim)))
            saved.append(part.permute(axes).contiguous().permute(axes) if transposed else part)
        else:  # behind two elements of something else, as in a flat buffer
            flat = part.reshape(-1)
            saved.append([torch.cat([flat.new_ones(2), flat[a:b]]) for a, b in itertools.pairwise(cuts)])
    torch.save(saved, folder / "parts.pt")
    home, file = locate(folder / "parts.pt")
    reading = IndexBuilder(CheckpointLocation(home, home, file), Hints())
    for (shard, cuts), part in zip(cutting, sniffing.load(file), strict=True):
        if cuts is None:
            reading.place("x", "weight", part, shard)
        else:
            for (start, stop), flat in zip(itertools.pairwise(cuts), part, strict=True):
                place_range(reading, "x", "weight", flat.part(2, (stop - start,)), shard, start, rank=0, role=0)
    return Checkpoint(reading.finish("test"))


@seeded
@given(st.data(), shapes, st.sampled_from([torch.float32, torch.int16, torch.int64]), st.booleans())
def test_any_cutting_reads_back_whole_by_slice_and_merged(tmp_path_factory, data, shape, dtype, transposed):
    folder, whole = tmp_path_factory.mktemp("cut"), torch.arange(math.prod(shape)).reshape(shape).to(dtype)
    ck = checkpoint_of(folder, whole, data.draw(cuttings(shape)), transposed)
    steps = st.none() | st.integers(1, 3)
    ends = st.none() | st.integers(-7, 7)
    index = tuple(data.draw(st.integers(-n, n - 1) | st.builds(slice, ends, ends, steps)) for n in shape)
    # So small that tasks and reads end inside rows.
    with ckptlab.limits(task_bytes=data.draw(st.integers(40, 400)), scratch_bytes=data.draw(st.integers(8, 200))):
        assert identical(ck.tensor("x"), whole)
        assert identical(ck.tensor("x", index=index), whole[index])
        ck.merge(folder / "out", progress=False, sync=False)
    assert identical(load_file(folder / "out" / "model.safetensors")["x"], whole)


def table_of(shape, cutting):
    """The table, with each flat range on a rank of its own, and the rank of each element."""
    builder, info = TableBuilder(), TensorInfo("x", "weight", shape, "uint8", 1)
    numbers, owner = torch.arange(math.prod(shape)).reshape(shape), np.zeros(math.prod(shape), int)
    spans = [(shard, span) for shard, cuts in cutting for span in itertools.pairwise(cuts or [0, shard.numel])]
    for rank, (shard, (start, stop)) in enumerate(spans):
        builder.add(info, shard, rank=rank, span=(start, stop))
        owner[local(numbers, shard).reshape(-1)[start:stop].numpy()] = rank
    return builder.build(), owner


@seeded
@given(st.data(), shapes)
def test_overlap_counts_the_elements_that_two_ranks_share(data, shape):
    (source, old), (target, new) = (table_of(shape, data.draw(cuttings(shape))) for _ in range(2))
    want, got = np.zeros((2, old.max() + 1, new.max() + 1), int)
    np.add.at(want, (old, new), 1)
    for overlap in overlaps(source, source.holders.rank, target, np.array([0])):
        np.add.at(got, (source.holders.rank[overlap.source], target.holders.rank[overlap.target]), overlap.nbytes)
    assert np.array_equal(got, want)


@seeded
@given(st.data(), shapes)
def test_a_flat_range_falls_into_boxes_in_order(data, shape):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.size)) for _ in range(2))
    parts = [numbers[window(*box)].reshape(-1).tolist() for box in boxes_of_range(shape, start, stop)]
    assert [number for part in parts for number in part] == list(range(start, stop))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [([(0, 2)], "hold 8 of its 16"), ([(0, 3), (2, 2)], "overlap"), ([(0, 2), (1, 2)], "overlap")],
    ids=["gap", "overlap", "both, with the right total"],
)
def test_a_gap_or_an_overlap_is_an_error_and_never_zeros(tmp_path, columns, cause):
    cutting = [(Shard.box((4, 4), (0, first), (4, count)), None) for first, count in columns]
    ck = checkpoint_of(tmp_path, torch.ones(4, 4), cutting)
    with pytest.raises(CkptlabError, match=cause):
        ck.tensor("x")
    with pytest.raises(CkptlabError, match=cause):
        ck.merge(tmp_path / "out", progress=False)
    assert not (tmp_path / "out").exists()
