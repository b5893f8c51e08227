"""Scans: streaming tensors through a function, with no output but its small results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from ckptlab.engine import tasks
from ckptlab.engine.buffers import SLICE_BYTES, filled
from ckptlab.engine.compute import Compute, Operand, bytes_read, operand, spans
from ckptlab.engine.devices import Device
from ckptlab.engine.gather import Gather
from ckptlab.engine.pool import JobOptions, run_tasks
from ckptlab.formats.output import Input, Raw
from ckptlab.formats.snapshot import Snapshot
from ckptlab.progress import reporting


class Scan(NamedTuple):
    """A picklable function, to be called on each chunk of inputs that have equally many elements.

    It gets a flat torch tensor of each input's dtype, on the job's device, and returns one small tensor. With `raw`
    it gets numpy arrays of the stored bytes and returns anything small, and torch is not imported. Either way its
    arguments are buffers that will be used again. The elements of a `Raw` are bytes.
    """

    function: Callable[..., Any]
    inputs: tuple[Input | Raw, ...]
    raw: bool = False


class Chunk(NamedTuple):
    scan: int  # its position among the scans
    start: int  # in elements, from the first of the inputs'
    stop: int
    result: Any  # a tensor is on the CPU


class _Step(NamedTuple):
    scan: int
    raw: bool
    compute: Compute
    nbytes: int

    def run(self, device: Device) -> Iterator[Chunk]:
        if not self.raw:
            for part, result in device.run(self.compute):
                yield Chunk(self.scan, part.start, part.stop, result.clone())
            return
        for part in self.compute.parts(SLICE_BYTES):
            yield Chunk(self.scan, part.start, part.stop, part.function(*filled([o.gather for o in part.operands])))


def run_scans(
    what: str, snapshot: Snapshot, scans: Sequence[Scan], options: JobOptions
) -> Generator[Chunk, None, None]:
    """The result of every chunk, in order. Empty inputs have no chunks, and where chunks end is not promised."""
    sizes = [sum(one.nbytes if isinstance(one, Raw) else bytes_read(snapshot, one) for one in s.inputs) for s in scans]
    total, done = sum(sizes), 0
    device = Device(options.device, total)

    def steps() -> Iterator[_Step]:
        for index, (scan, size) in enumerate(zip(scans, sizes, strict=True)):
            if not scan.raw:
                device.start()
            yield from _steps(snapshot, index, scan, size)

    pending = tasks.batches(steps(), tasks.TASK_BYTES)
    rounds = run_tasks(pending, lambda batch: [chunk for step in batch for chunk in step.run(device)])
    with reporting(options.progress, what, total) as report, contextlib.closing(rounds):
        for finished in rounds:
            for batch, chunks in finished:
                done += sum(step.nbytes for step in batch)
                yield from chunks
            report(done, total)
            options.stop_if_cancelled(what)


def _steps(snapshot: Snapshot, index: int, scan: Scan, size: int) -> Iterator[_Step]:
    (count,) = {one.nbytes if isinstance(one, Raw) else one.values.stop - one.values.start for one in scan.inputs}
    for start, stop in spans(0, count, count * tasks.TASK_BYTES // max(size, 1)):
        operands = tuple(_operand(snapshot, one, start, stop) for one in scan.inputs)
        compute = Compute(operands[0].gather.name, scan.function, operands, start, stop)
        yield _Step(index, scan.raw, compute, size // count * (stop - start))


def _operand(snapshot: Snapshot, source: Input | Raw, start: int, stop: int) -> Operand:
    if isinstance(source, Raw):
        return Operand(Gather.raw(Raw(source.record, source.start + start, stop - start)), "uint8", (stop - start,))
    return operand(snapshot, source, start, stop)
