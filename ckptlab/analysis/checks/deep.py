"""The deep check. After the sweep it reads again only what looked wrong, and what has a twin to be compared with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckptlab.analysis.checks import floats
from ckptlab.analysis.checks.pieces import Piece, masters_of_weights, pieces_in, pieces_of
from ckptlab.analysis.checks.steps import WHAT, CheckStep, Runner
from ckptlab.analysis.checks.sweep import Sweep, files_to_sweep, is_never_negative
from ckptlab.basics.findings import Finding
from ckptlab.basics.limits import current_limits
from ckptlab.basics.progress import reporting
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints
from ckptlab.core.table import WEIGHT, Role
from ckptlab.engine.options import JobOptions
from ckptlab.models.conventions import idle_value
from ckptlab.models.quantised import quantised_weights
from ckptlab.models.schemes import FP4, NF4
from ckptlab.storage.probes import is_fp8_rounding, numbers
from ckptlab.view.reads import ReadPlan

EARLIER = "Use an earlier save."


def deep_findings(index: CheckpointIndex, options: JobOptions) -> Iterator[Finding]:
    table, twins = index.table, _twins(index)
    total = sum(entry.file.size for entry in files_to_sweep(index))
    runs = table.runs(twins.rows)
    total += int((runs.nbytes + (runs.stop - runs.start) * table.itemsizes[twins.tensors]).sum())
    with reporting(options.progress, WHAT, total) as report:
        runner = Runner(index, options, report, total)
        sweep = Sweep(index, runner)
        yield from sweep.findings()
        yield from _wrong_values(index, runner, sweep.suspects)
        yield from _differences(index, runner, twins)
        yield from runner.damage.values()
        report(total, total)


def _wrong_values(index: CheckpointIndex, runner: Runner, records: Sequence[int]) -> Iterator[Finding]:
    pieces = pieces_in(index, records)
    packed = {name for name, weight in quantised_weights(index).items() if weight.scheme in (NF4, FP4)}  # in any dtype
    of_floats = (piece for piece in pieces if piece.info.dtype in floats.LAYOUTS and piece.info.name not in packed)
    steps = (CheckStep(piece, _census, (piece.own(),)) for piece in of_floats)
    totals: dict[object, tuple[Piece, Any]] = {}
    for piece, counts in runner.results(steps):
        if (found := np.sum(counts, axis=0) * [1, 1, is_never_negative(piece.info)]).any():
            first, before = totals.get((piece.tensor, piece.file), (piece, 0))
            totals[piece.tensor, piece.file] = first, before + found
    for piece, (nan, infinite, negative) in totals.values():
        if nan or (infinite and not _is_idle_observer(piece)):
            is_mask = not nan and piece.info.state == WEIGHT and piece.info.name in index.training.buffers
            held = " and ".join(f"{n:,} {word}" for n, word in ((nan, "NaN"), (infinite, "infinite")) if n)
            advice = "That is right for a mask." if is_mask else f"The run diverged, or the file is damaged. {EARLIER}"
            message = f"{piece.file} has {held} among the elements of {piece}. {advice}"
            yield piece.finding("warning" if is_mask else "error", "not-finite", message)
        if negative:
            message = f"{piece.file} has {plural(negative, 'negative value')} in {piece}, which is a mean of squares."
            yield piece.finding("error", "negative-moment", f"{message} The next step would give NaN. {EARLIER}")


def _is_idle_observer(piece: Piece) -> bool:
    """Tell an empty range from one that has diverged, whose infinities have the other sign."""
    if (idle := idle_value(piece.info.name)) is None or piece.info.nbytes > current_limits().slice_bytes:
        return False
    values = numbers(piece.own().read(), piece.info.dtype)
    return bool((values[~np.isfinite(values)] == idle).all())


def _census(reads: Sequence[ReadPlan], data: floats.Bytes) -> Any:
    return floats.census(data, reads[0].dtype)


class Twins(NamedTuple):
    """The runs that should equal part of a whole tensor, and that tensor: a replica's own, or a weight's master."""

    rows: Ints
    tensors: Ints


def _twins(index: CheckpointIndex) -> Twins:
    table = index.table
    replicas = ((int(row), int(table.tensor[row])) for row in np.flatnonzero(table.role == Role.REPLICA))
    pairs = [
        *((row, tensor) for row, tensor in replicas if not index.coverage_fault(tensor)),
        *(
            (int(row), master)
            for weight, master in masters_of_weights(index).items()
            for row in table.primaries(weight)
        ),
    ]
    return Twins(*np.array(pairs, np.int64).reshape(-1, 2).T)


@dataclass
class Difference:
    count: int = 0
    largest: float = 0.0
    beyond_rounding: bool = False
    files: dict[str, None] = field(default_factory=dict)  # of the twin, where it differs

    def add(self, other: Difference) -> None:
        self.count, self.largest = self.count + other.count, max(self.largest, other.largest)
        self.beyond_rounding |= other.beyond_rounding
        self.files |= other.files


def _difference(reads: Sequence[ReadPlan], ours: floats.Bytes, theirs: floats.Bytes) -> Difference | None:
    dtype, twin = reads[0].dtype, reads[1]
    exact, theirs = theirs, floats.narrowed(theirs, twin.dtype, dtype)
    if np.array_equal(ours, theirs):
        return None
    a, b = numbers(ours, dtype), numbers(theirs, dtype)
    if twin.dtype != dtype and is_fp8_rounding(numbers(exact, twin.dtype), a):
        return None
    with np.errstate(all="ignore"):
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        sizes = np.abs(a[differs].astype(np.result_type(a, np.float64)) - b[differs])
    if not len(sizes):
        return None
    far = dtype not in floats.LAYOUTS or bool(floats.far_apart(ours, theirs, dtype).any())
    copies = (m for m in twin.copies if np.ndarray(m.shape, bool, differs, m.target, m.target_strides).any())
    largest = float(np.where(np.isnan(sizes), np.inf, sizes).max())
    return Difference(len(sizes), largest, far, dict.fromkeys(str(copy.record.file) for copy in copies))


def _differences(index: CheckpointIndex, runner: Runner, twins: Twins) -> Iterator[Finding]:
    pieces = zip(
        pieces_of(index, twins.rows), map(int, twins.tensors.repeat(index.table.counts[twins.rows])), strict=True
    )
    steps = (CheckStep((piece, twin), _difference, (piece.own(), piece.region_of(twin))) for piece, twin in pieces)
    totals: dict[object, tuple[Piece, bool, Difference]] = {}
    for (piece, twin), found in runner.results(steps):
        for one in filter(None, found):
            totals.setdefault((piece.tensor, twin, piece.file), (piece, twin == piece.tensor, Difference()))[2].add(one)
    for piece, is_replica, total in totals.values():
        size = f"in {some(list(total.files))} in {plural(total.count, 'element')}, by up to {total.largest:.3g}"
        if is_replica:
            message = f"{piece.file} has a replica of {piece} that differs from the one {size}. Reads use the latter."
            yield piece.finding("warning", "replicas-differ", f"{message} See that the ranks keep it in step.")
            continue
        advice = "One of them is damaged or of another save. Restore it, or use an earlier save."
        severity, advice = ("error", advice) if total.beyond_rounding else ("warning", "It may be rounded another way.")
        message = f"{piece.file} has a weight {piece.info.name!r} that differs from its rounded master {size}. {advice}"
        yield piece.finding(severity, "weight-not-master", message)
