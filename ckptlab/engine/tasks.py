"""Tasks. Each fills one contiguous range of one output file, so they run in any order, and twice if need be."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ckptlab.engine.devices import Device
from ckptlab.engine.gather import Gather, gather
from ckptlab.formats.output import OutputFile, Raw, Run, Segment, Values, Zeros, size_of
from ckptlab.formats.snapshot import Snapshot
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.sink import LocalSink
from ckptlab.storage.zips import shifted_crc

TASK_BYTES = 16 * 2**20  # read or written, whichever is more


class Checksum(NamedTuple):
    """A CRC-32 of a range of a file. Tasks give their shares of it, and it is written last."""

    end: int  # of the range
    places: tuple[int, ...]


class Step(NamedTuple):
    offset: int  # in the file
    nbytes: int
    content: bytes | Zeros | Gather
    cast_to: str | None = None
    checksum: Checksum | None = None


class Done(NamedTuple):
    file: str
    nbytes: int
    shares: dict[Checksum, int]


@dataclass(frozen=True)
class Task:
    file: str
    steps: tuple[Step, ...]

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    def run(self, sink: LocalSink, device: Device) -> Done:
        shares: dict[Checksum, int] = {}
        for step in self.steps:
            if step.checksum or step.cast_to or not _copy_runs(sink, self.file, step):
                data = _contents(step, device)
                sink.put(self.file, step.offset, data)
                if checksum := step.checksum:
                    share = shifted_crc(zlib.crc32(data), checksum.end - step.offset - step.nbytes)
                    shares[checksum] = shares.get(checksum, 0) ^ share
        return Done(self.file, self.nbytes, shares)


def _contents(step: Step, device: Device) -> bytes | memoryview:
    content = step.content
    if not isinstance(content, Gather):
        return content if isinstance(content, bytes) else bytes(content.nbytes)
    data = content.read()
    return (device.cast(data, content.name, content.dtype, step.cast_to) if step.cast_to else data).data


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
    steps: list[Step] = []
    for step in _steps(snapshot, file.segments, 0, limit, None):
        if steps and step.offset + step.nbytes - steps[0].offset > limit:
            yield Task(file.name, tuple(steps))
            steps = []
        steps.append(step)
    if steps:
        yield Task(file.name, tuple(steps))


def _steps(
    snapshot: Snapshot, segments: Iterable[Segment], offset: int, limit: int, checksum: Checksum | None
) -> Iterator[Step]:
    for segment in segments:
        end = offset + size_of([segment])
        if isinstance(segment, Run):
            own = Checksum(end, tuple(offset + at for at in segment.crc_at)) if segment.crc_at else checksum
            steps = _steps(snapshot, segment.segments(), offset, limit, own)
        else:
            steps = _split(snapshot, segment, offset, limit, checksum)
        for step in steps:
            offset += step.nbytes
            yield step
        if offset != end:
            raise ValueError(f"a run of segments is {offset - end} bytes off the size that it was laid out with")


def _split(
    snapshot: Snapshot, segment: bytes | Values | Zeros | Raw, offset: int, limit: int, checksum: Checksum | None
) -> Iterator[Step]:
    if isinstance(segment, Values):
        info, size = snapshot.table.tensors[segment.tensor], itemsize(segment.dtype)
        most, cast_to = (
            max(1, limit // max(size, info.itemsize)),
            None if segment.dtype == info.dtype else segment.dtype,
        )
        for start in range(segment.start, segment.stop, most):
            part = segment._replace(start=start, stop=min(start + most, segment.stop))
            yield Step(offset + (start - segment.start) * size, part.nbytes, gather(snapshot, part), cast_to, checksum)
        return
    total = size_of([segment])
    for start in range(0, total, limit):
        count = min(limit, total - start)
        if isinstance(segment, Raw):
            content: bytes | Zeros | Gather = Gather.raw(Raw(segment.record, segment.start + start, count))
        else:
            content = segment[start : start + count] if isinstance(segment, bytes) else Zeros(count)
        yield Step(offset + start, count, content, None, checksum)
