"""Which pieces of two tables share elements, and whether a table's pieces cover its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.core.regions import Ints, Regions, ranges
from ckptlab.core.table import Role, Spans, Table, sum_by

BATCH_PIECES = 2**15  # keeps the working arrays in cache


class Overlap(NamedTuple):
    source: Ints  # holders of the source table
    target: Ints
    nbytes: Ints  # of the elements in common, in the target's dtype


def _starting_inside(low: Ints, high: Ints, other_low: Ints, inclusive: bool) -> tuple[Ints, Ints]:
    """Pair each interval with the others that start inside it."""
    order = np.argsort(other_low, kind="stable")
    starts = other_low[order]
    found, which = ranges(starts.searchsorted(low, "left" if inclusive else "right"), starts.searchsorted(high))
    return which, order[found]


def _widened(regions: Regions, axes: int) -> Regions:
    extra = ((0, 0), (0, axes - regions.size.shape[1]))
    return Regions(
        np.pad(regions.offset, extra), np.pad(regions.size, extra, constant_values=1), regions.start, regions.stop
    )


def _pairs(source: Spans, base: Ints, target: Spans, target_base: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the positions of the spans that share elements, and how many they share.

    Tensors are laid end to end on one line, starting at the bases. Only spans whose hulls meet are compared.
    """
    low, high = (bound + base for bound in source.hull())
    target_low, target_high = (bound + target_base for bound in target.hull())
    first, second = _starting_inside(low, high, target_low, True), _starting_inside(target_low, target_high, low, False)
    left, right = np.concatenate([first[0], second[1]]), np.concatenate([first[1], second[0]])
    count = np.minimum(high[left], target_high[right]) - np.maximum(low[left], target_low[right])
    broken = high - low != source.stop - source.start
    target_broken = target_high - target_low != target.stop - target.start
    inexact = np.flatnonzero(broken[left] | target_broken[right])
    if not len(inexact):
        return left, right, count
    axes = max(source.table.axes, target.table.axes)
    ours, theirs = _widened(source.regions(left[inexact]), axes), _widened(target.regions(right[inexact]), axes)
    count[inexact] = ours.intersect(theirs).count
    return left[count > 0], right[count > 0], count[count > 0]


def _batches(work: Ints) -> list[Ints]:
    """Cut the positions of `work` into stretches, each of which has about `BATCH_PIECES` of it."""
    return np.split(np.arange(len(work)), np.flatnonzero(np.diff(work.cumsum() // BATCH_PIECES)) + 1)


def _cuts(table: Table, keys: NDArray[Any]) -> Iterator[bytes]:
    """Describe how each tensor is cut. The descriptions are equal if the same keys hold the same elements."""
    is_run = table.counts > 1
    dealt = np.where(is_run, table.holder, keys[table.holder]), is_run * table.width, is_run * table.lead
    where = table.boxes.offset[table.box], table.boxes.size[table.box], table.start, table.stop
    rows = np.ascontiguousarray(np.column_stack([*where, table.role, *dealt]))
    text, bounds = rows.tobytes(), (table.bounds * rows.shape[1] * rows.itemsize).tolist()
    return (text[start:stop] for start, stop in itertools.pairwise(bounds))


def overlaps(source: Table, keys: NDArray[Any], target: Table, origins: Ints) -> Iterator[Overlap]:
    """Yield, in batches, where the pieces of `target` meet the primaries of `source`.

    `origins[t]` is the source tensor that target tensor t is made from. Their shapes may differ by padding.
    Tensors that are cut alike on both sides, such as a model's experts, are compared once and their bytes are added.
    So a holder stands for any other with the same value in `keys`, or in `target` with the same rank.
    """
    old, firsts = list(_cuts(source, keys)), dict[tuple[bytes, bytes], int]()
    both = zip((old[origin] for origin in origins.tolist()), _cuts(target, target.holders.rank), strict=True)
    alike = np.array([firsts.setdefault(cuts, tensor) for tensor, cuts in enumerate(both)], np.int64)
    sizes, tensors = sum_by(alike, target.itemsizes, len(alike)), np.unique(alike)
    numels = np.maximum(source.shapes.prod(1)[origins], target.shapes.prod(1))
    bases = np.cumsum(numels) - numels
    old_pieces, new_pieces = (sum_by(one.tensor, one.counts, len(one.tensors)) for one in (source, target))
    for batch in (tensors[at] for at in _batches((old_pieces[origins] + new_pieces)[tensors])):
        rows, which = ranges(source.bounds[origins[batch]], source.bounds[origins[batch] + 1])
        primary = source.role[rows] == Role.PRIMARY
        ours, base = source.pieces(rows[primary]), bases[batch[which[primary]]].repeat(source.counts[rows[primary]])
        theirs = target.pieces(ranges(target.bounds[batch], target.bounds[batch + 1])[0])
        left, right, count = _pairs(ours, base, theirs, bases[theirs.tensor])
        yield Overlap(ours.holder[left], theirs.holder[right], count * sizes[theirs.tensor[right]])


def whole_tensors(table: Table) -> Iterator[int]:
    """Find the tensors that have no `coverage_fault`, many at a time."""
    numels = table.shapes.prod(1)
    bases = np.cumsum(numels) - numels
    for batch in _batches(np.diff(table.bounds)):
        rows, which = ranges(table.bounds[batch], table.bounds[batch + 1])
        primary = table.role[rows] == Role.PRIMARY
        runs = table.runs(rows[primary])
        held = sum_by(which[primary], runs.stop - runs.start, len(batch))
        left, right, _ = _pairs(runs, bases[runs.tensor], runs, bases[runs.tensor])
        twice = runs.tensor[left[left < right]]
        yield from set(batch[held == numels[batch]].tolist()).difference(twice.tolist())


def coverage_fault(table: Table, tensor: int) -> tuple[str, str] | None:
    """Return a finding's code and a cause, unless a tensor's primaries hold each element exactly once."""
    runs, numel = table.runs(table.primaries(tensor)), table.tensors[tensor].numel
    held = int((runs.stop - runs.start).sum())
    if len(runs) > 1:
        base = np.zeros_like(runs.row)
        left, right, count = _pairs(runs, base, runs, base)
        if twice := int(count[left < right].sum()):
            return "overlap", f"its pieces overlap in {twice:,} elements"
    return None if held == numel else ("gap", f"its pieces hold {held:,} of its {numel:,} elements")
