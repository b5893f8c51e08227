"""Scans, which stream tensors through a function and keep only its small results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.limits import current_limits
from ckptlab.basics.progress import reporting
from ckptlab.core.regions import spans
from ckptlab.engine.arrays import fits_numpy
from ckptlab.engine.compute import Compute
from ckptlab.engine.devices import Device
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scheduler import Bundle, Scheduler, batches
from ckptlab.storage.files import File, confirm_reads
from ckptlab.view.expressions import Expression, flat
from ckptlab.view.lowering import lowered
from ckptlab.view.reads import ReadPlan, filled


class Scan(NamedTuple):
    """A picklable function, to be called on each chunk of inputs that have equally many elements.

    It gets a flat torch tensor for each input, on the job's device, and returns one small tensor. With `raw` the
    inputs must be plain copies: it gets numpy arrays of their bytes and returns anything small, and torch is not
    imported. One marked `either_library` may get and return numpy's arrays. Its arguments are always buffers that will
    be used again.
    """

    function: Callable[..., Any]
    inputs: tuple[Expression, ...]
    raw: bool = False
    whole: bool = False  # the inputs are small, and come in one chunk with their shapes
    # From the sizes of a result's figures, the size that each one's rounding error follows; by default its own.
    error_scale: Callable[[Any], Any] | None = None
    takes_start: bool = False  # the function first gets the position of the chunk's first element
    join: Callable[[list[Any]], Any] | None = None  # makes one result of a task's, so that the worker sends less

    @property
    def footprint(self) -> int:
        return sum(one.footprint for one in self.inputs)


class ChunkResult(NamedTuple):
    scan: int  # its position among the scans
    start: int  # in elements, from the first of the inputs'
    stop: int
    result: Any  # a tensor is on the CPU


class _ScanStep(NamedTuple):
    scan: int
    is_raw: bool
    compute: Compute
    nbytes: int
    join: Callable[[list[Any]], Any] | None

    @property
    def reads(self) -> list[ReadPlan]:
        return self.compute.reads

    @property
    def has_arithmetic(self) -> bool:
        return not (self.is_raw or fits_numpy(self.compute))

    def run(self, device: Device) -> list[ChunkResult]:
        if not self.is_raw:
            results = device.scan(self.compute)
        else:
            parts = self.compute.parts(current_limits().slice_bytes)
            results = ((part, part.call(filled(part.reads))) for part in parts)
        chunks = [ChunkResult(self.scan, one.start, one.start + one.operands[0].numel, got) for one, got in results]
        if self.join is None:
            return chunks
        return [ChunkResult(self.scan, chunks[0].start, chunks[-1].stop, self.join([one.result for one in chunks]))]


def run_scans(
    what: str, scans: Sequence[Scan], sources: Sequence[File], options: JobOptions
) -> Generator[ChunkResult, None, None]:
    """Yield the result of every chunk, in order. Empty inputs have no chunks, and where chunks end is not promised."""
    total, done = sum(scan.footprint for scan in scans), 0
    scheduler = Scheduler(options, sources, total)
    if total:
        scheduler.require_access()
    steps = (step for position, scan in enumerate(scans) for step in _steps(position, scan))
    rounds = scheduler.results(map(Bundle, batches(steps, current_limits().task_bytes)))
    with reporting(options.progress, what, total) as report, contextlib.closing(rounds):
        for finished in rounds:
            for bundle, results in finished:
                done += bundle.nbytes
                yield from (chunk for chunks in results for chunk in chunks)
            report(done, total)
            options.stop_if_cancelled(what)
    confirm_reads(scheduler.read)


def _steps(position: int, scan: Scan) -> Iterator[_ScanStep]:
    (count,), size = {one.numel for one in scan.inputs}, scan.footprint
    if scan.raw and not all(one.is_copy for one in scan.inputs):
        raise ValueError(f"{scan.inputs[0].name!r} is computed, so it has no stored bytes to scan")
    for start, stop in spans(0, count, count if scan.whole else count * current_limits().task_bytes // max(size, 1)):
        operands = tuple(lowered(one if scan.whole else flat(one, start, stop)) for one in scan.inputs)
        compute = Compute(operands, scan.function, start, not scan.whole, scan.error_scale, scan.takes_start)
        yield _ScanStep(position, scan.raw, compute, size * stop // count - size * start // count, scan.join)
