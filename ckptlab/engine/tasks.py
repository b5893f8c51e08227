"""Tasks. Each fills one contiguous range of one output file, so they run in any order, and twice if need be."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from ckptlab.engine.blends import unblended
from ckptlab.engine.buffers import SLICE_BYTES, filled
from ckptlab.engine.compute import Compute, cast, computes, spans
from ckptlab.engine.devices import Device
from ckptlab.engine.gather import Gather, gather
from ckptlab.formats.output import Computed, OutputFile, Raw, Run, Segment, Values, Zeros, size_of
from ckptlab.formats.snapshot import Snapshot
from ckptlab.storage.files import File
from ckptlab.storage.sink import LocalSink
from ckptlab.storage.zips import shifted_crc

TASK_BYTES = 16 * 2**20  # read or written, whichever is more

Content = bytes | Zeros | Gather | Compute


class Checksum(NamedTuple):
    """A CRC-32 of a range of a file. Tasks give their shares of it, and it is written last."""

    end: int  # of the range
    places: tuple[int, ...]


class Step(NamedTuple):
    offset: int  # in the file
    nbytes: int
    content: Content
    checksum: Checksum | None = None


Shares = dict[Checksum, int]


@dataclass(frozen=True)
class Task:
    file: str
    steps: tuple[Step, ...]

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def has_arithmetic(self) -> bool:
        return any(isinstance(step.content, Compute) for step in self.steps)

    @property
    def sources(self) -> set[File]:
        contents = [step.content for step in self.steps]
        gathers = [one.gather for content in contents if isinstance(content, Compute) for one in content.operands]
        gathers += [content for content in contents if isinstance(content, Gather)]
        return {move.record.file for one in gathers for move in one.moves}

    def run(self, sink: LocalSink, device: Device) -> Shares:
        shares: Shares = {}
        for step in self.steps:
            if not step.checksum and _copy_runs(sink, self.file, step):
                continue
            offset, crc = step.offset, 0
            for data in _slices(step.content, device):
                sink.put(self.file, offset, data)
                offset, crc = offset + len(data), zlib.crc32(data, crc) if step.checksum else 0
            if checksum := step.checksum:
                shares[checksum] = shares.get(checksum, 0) ^ shifted_crc(crc, checksum.end - offset)
        return shares


def _slices(content: Content, device: Device) -> Iterator[bytes | memoryview]:
    """Each holds only until the next is asked for."""
    if isinstance(content, bytes):
        yield content
    elif isinstance(content, Zeros):
        yield from (bytes(stop - start) for start, stop in spans(0, content.nbytes, SLICE_BYTES))
    elif isinstance(content, Compute):
        yield from device.output(content)
    elif content.nbytes <= SLICE_BYTES or not content.is_in_order:
        yield filled([content])[0].data
    else:
        for start, stop in spans(0, content.count, SLICE_BYTES // content.itemsize):
            yield filled([content.part(start, stop)])[0].data


def _copy_runs(sink: LocalSink, file: str, step: Step) -> bool:
    """Copy without passing through memory, if the bytes are plain and contiguous."""
    content = step.content
    if not isinstance(content, Gather) or content.is_padded or not all(move.is_run for move in content.moves):
        return False
    size = content.itemsize
    for move in content.moves:
        with move.record.file.open() as handle:
            start = move.record.locate(handle)
            if start is None:
                return False
            move.record.require(move.source * size, move.shape[0] * size)
            sink.copy(file, step.offset + move.target * size, handle, start + move.source * size, move.shape[0] * size)
    return True


def tasks_of(snapshot: Snapshot, file: OutputFile, limit: int) -> Iterator[Task]:
    """Made as they are needed: a large job's tasks would not fit in memory."""
    return (Task(file.name, steps) for steps in batches(_steps(snapshot, file.segments, 0, limit, None), limit))


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=_Sized)


def batches(steps: Iterable[S], limit: int) -> Iterator[tuple[S, ...]]:
    batch, held = list[S](), 0
    for step in steps:
        if batch and held + step.nbytes > limit:
            yield tuple(batch)
            batch, held = [], 0
        batch.append(step)
        held += step.nbytes
    if batch:
        yield tuple(batch)


def _steps(
    snapshot: Snapshot, segments: Iterable[Segment], offset: int, limit: int, checksum: Checksum | None
) -> Iterator[Step]:
    for segment in segments:
        end = offset + size_of([segment])
        if isinstance(segment, Run):
            own = Checksum(end, tuple(offset + at for at in segment.crc_at)) if segment.crc_at else checksum
            steps = _steps(snapshot, segment.segments(), offset, limit, own)
        else:
            steps = _placed(_split(snapshot, segment, limit), offset, checksum)
        for step in steps:
            offset += step.nbytes
            yield step
        if offset != end:
            raise ValueError(f"a run of segments is {offset - end} bytes off the size that it was laid out with")


def _placed(contents: Iterable[Content], offset: int, checksum: Checksum | None) -> Iterator[Step]:
    for content in contents:
        nbytes = len(content) if isinstance(content, bytes) else content.nbytes
        yield Step(offset, nbytes, content, checksum)
        offset += nbytes


def _split(snapshot: Snapshot, segment: bytes | Values | Computed | Zeros | Raw, limit: int) -> Iterator[Content]:
    if isinstance(segment, Values | Computed):
        segment = unblended(snapshot, segment)
    if isinstance(segment, Computed):
        return computes(snapshot, segment, limit)
    if isinstance(segment, Values):
        info = snapshot.table.tensors[segment.tensor]
        if segment.dtype != info.dtype:
            return computes(snapshot, cast(snapshot, segment), limit)
        parts = spans(segment.start, segment.stop, limit // info.itemsize)
        return (gather(snapshot, segment._replace(start=start, stop=stop)) for start, stop in parts)
    parts = spans(0, size_of([segment]), limit)
    if isinstance(segment, Raw):
        return (Gather.raw(Raw(segment.record, segment.start + start, stop - start)) for start, stop in parts)
    return (segment[start:stop] if isinstance(segment, bytes) else Zeros(stop - start) for start, stop in parts)
