"""Which pieces of two tables share elements, and whether a table's pieces cover its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckptlab.core.regions import Ints, Regions
from ckptlab.core.table import Role, Table, sum_by

BATCH_PIECES = 2**15  # keeps the working arrays in cache


class Overlap(NamedTuple):
    source: Ints  # rows of the source table
    target: Ints
    count: Ints  # type: ignore[assignment]  # elements in common


def ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return every number of every range, and the range that each came from."""
    lengths = np.maximum(stops - starts, 0)
    which = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(which)) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths), which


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


def _overlap(source: Table, rows: Ints, base: Ints, target: Table, target_rows: Ints, target_base: Ints) -> Overlap:
    """Tensors are laid end to end on one line, starting at the bases. Only pieces whose hulls meet are compared."""
    low, high = (bound + base for bound in source.hull(rows))
    target_low, target_high = (bound + target_base for bound in target.hull(target_rows))
    first, second = _starting_inside(low, high, target_low, True), _starting_inside(target_low, target_high, low, False)
    left, right = np.concatenate([first[0], second[1]]), np.concatenate([first[1], second[0]])
    count = np.minimum(high[left], target_high[right]) - np.maximum(low[left], target_low[right])
    broken = high - low != source.stop[rows] - source.start[rows]
    target_broken = target_high - target_low != target.stop[target_rows] - target.start[target_rows]
    inexact = np.flatnonzero(broken[left] | target_broken[right])
    left, right = rows[left], target_rows[right]
    if not len(inexact):
        return Overlap(left, right, count)
    axes = max(source.axes, target.axes)
    ours, theirs = _widened(source.regions(left[inexact]), axes), _widened(target.regions(right[inexact]), axes)
    count[inexact] = ours.intersect(theirs).count
    return Overlap(left[count > 0], right[count > 0], count[count > 0])


def overlaps(source: Table, target: Table, origins: Ints) -> Iterator[Overlap]:
    """Yield, in batches, where each piece of `target` meets the primaries of `source`.

    `origins[t]` is the source tensor that target tensor t is made from. Their shapes may differ by padding.
    """
    numels = np.maximum(source.shapes.prod(1)[origins], target.shapes.prod(1))
    bases = np.cumsum(numels) - numels
    work = np.cumsum(np.diff(source.bounds)[origins] + np.diff(target.bounds))
    for batch in np.split(np.arange(len(origins)), np.flatnonzero(np.diff(work // BATCH_PIECES)) + 1):
        rows, which = ranges(source.bounds[origins[batch]], source.bounds[origins[batch] + 1])
        primary = source.role[rows] == Role.PRIMARY
        target_rows, target_which = ranges(target.bounds[batch], target.bounds[batch + 1])
        yield _overlap(
            source, rows[primary], bases[batch][which[primary]], target, target_rows, bases[batch][target_which]
        )


def whole_tensors(table: Table) -> Iterator[int]:
    """Find the tensors that have no `coverage_fault`, many at a time."""
    numels = table.shapes.prod(1)
    bases, tensors = np.cumsum(numels) - numels, np.arange(len(numels))
    for batch in np.split(tensors, np.flatnonzero(np.diff(table.bounds[1:] // BATCH_PIECES)) + 1):
        rows, which = ranges(table.bounds[batch], table.bounds[batch + 1])
        primary = table.role[rows] == Role.PRIMARY
        rows, which = rows[primary], which[primary]
        held = sum_by(which, table.stop[rows] - table.start[rows], len(batch))
        pairs = _overlap(table, rows, bases[batch][which], table, rows, bases[batch][which])
        twice = table.tensor[pairs.source[pairs.source < pairs.target]]
        yield from set(batch[held == numels[batch]].tolist()).difference(twice.tolist())


def coverage_fault(table: Table, tensor: int) -> tuple[str, str] | None:
    """Return a finding's code and a cause, unless a tensor's primaries hold each element exactly once."""
    rows, numel = table.primaries(tensor), table.tensors[tensor].numel
    held = int((table.stop[rows] - table.start[rows]).sum())
    if len(rows) > 1:
        base = np.zeros_like(rows)
        pairs = _overlap(table, rows, base, table, rows, base)
        if twice := int(pairs.count[pairs.source < pairs.target].sum()):
            return "overlap", f"its pieces overlap in {twice:,} elements"
    return None if held == numel else ("gap", f"its pieces hold {held:,} of its {numel:,} elements")
