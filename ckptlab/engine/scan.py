"""Scans: streaming tensors through a function, with no output but its small results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.progress import reporting
from ckptlab.core.index import CheckpointIndex
from ckptlab.engine import tasks
from ckptlab.engine.compute import Compute, Operand, bytes_read, operand
from ckptlab.engine.devices import Device
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scheduler import Bundle, Scheduler, batches
from ckptlab.formats.output import Input, Raw
from ckptlab.storage.buffers import SLICE_BYTES
from ckptlab.storage.files import confirm_reads
from ckptlab.view.reads import ReadPlan, filled, spans


class Scan(NamedTuple):
    """A picklable function, to be called on each chunk of inputs that have equally many elements.

    It gets a flat torch tensor of each input's dtype, on the job's device, and returns one small tensor. With `raw`
    it gets numpy arrays of the stored bytes and returns anything small, and torch is not imported. Either way its
    arguments are buffers that will be used again. The elements of a `Raw` are bytes.
    """

    function: Callable[..., Any]
    inputs: tuple[Input | Raw, ...]
    raw: bool = False
    # From the sizes of a result's figures, the size that each one's rounding error follows; by default its own.
    error_scale: Callable[[Any], Any] | None = None


class ChunkResult(NamedTuple):
    scan: int  # its position among the scans
    start: int  # in elements, from the first of the inputs'
    stop: int
    result: Any  # a tensor is on the CPU


class _Step(NamedTuple):
    scan: int
    raw: bool
    compute: Compute
    nbytes: int

    @property
    def reads(self) -> list[ReadPlan]:
        return [operand.gather for operand in self.compute.operands]

    @property
    def has_arithmetic(self) -> bool:
        return not self.raw

    def run(self, device: Device) -> list[ChunkResult]:
        if self.raw:
            parts = self.compute.parts(SLICE_BYTES)
            results = ((part, part.function(*filled([one.gather for one in part.operands]))) for part in parts)
        else:
            results = ((part, result.clone()) for part, result in device.run(self.compute))
        return [ChunkResult(self.scan, part.start, part.stop, result) for part, result in results]


def run_scans(
    what: str, index: CheckpointIndex, scans: Sequence[Scan], options: JobOptions
) -> Generator[ChunkResult, None, None]:
    """The result of every chunk, in order. Empty inputs have no chunks, and where chunks end is not promised."""
    sizes = [sum(one.nbytes if isinstance(one, Raw) else bytes_read(index, one) for one in s.inputs) for s in scans]
    total, done = sum(sizes), 0
    others = (one.index for scan in scans for one in scan.inputs if isinstance(one, Input) and one.index)
    indexes = {id(one): one for one in (index, *others)}.values()
    scheduler = Scheduler(options, [file for one in indexes for file in one.sources], total)
    if total:
        scheduler.require_access()
    steps = (step for number, scan in enumerate(scans) for step in _steps(index, number, scan, sizes[number]))
    rounds = scheduler.results(map(Bundle, batches(steps, tasks.TASK_BYTES)))
    with reporting(options.progress, what, total) as report, contextlib.closing(rounds):
        for finished in rounds:
            for bundle, results in finished:
                done += bundle.nbytes
                yield from (chunk for chunks in results for chunk in chunks)
            report(done, total)
            options.stop_if_cancelled(what)
    confirm_reads(scheduler.read)


def _steps(index: CheckpointIndex, number: int, scan: Scan, size: int) -> Iterator[_Step]:
    (count,) = {one.nbytes if isinstance(one, Raw) else one.values.stop - one.values.start for one in scan.inputs}
    for start, stop in spans(0, count, count * tasks.TASK_BYTES // max(size, 1)):
        operands = tuple(_operand(index, one, start, stop) for one in scan.inputs)
        compute = Compute(operands[0].gather.name, scan.function, operands, start, stop, error_scale=scan.error_scale)
        yield _Step(number, scan.raw, compute, size // count * (stop - start))


def _operand(index: CheckpointIndex, source: Input | Raw, start: int, stop: int) -> Operand:
    if isinstance(source, Raw):
        return Operand(ReadPlan.raw(Raw(source.record, source.start + start, stop - start)), "uint8", (stop - start,))
    return operand(index, source, start, stop)
