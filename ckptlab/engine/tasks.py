"""Tasks. Each fills one contiguous range of one output file, so they run in any order, and twice if need be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptlab.engine.devices import cast
from ckptlab.engine.gather import Gather, Region, gather
from ckptlab.formats.snapshot import Snapshot
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.sink import LocalSink

TASK_BYTES = 16 * 2**20  # read or written, whichever is more


class Values(NamedTuple):
    """A region's elements in row-major order, as `dtype`."""

    region: Region
    dtype: str

    @property
    def nbytes(self) -> int:
        return (self.region.stop - self.region.start) * itemsize(self.dtype)


@dataclass(frozen=True)
class OutputFile:
    """A file, laid out before any data is read."""

    name: str
    segments: Sequence[bytes | Values]

    @property
    def nbytes(self) -> int:
        return sum(len(segment) if isinstance(segment, bytes) else segment.nbytes for segment in self.segments)


class Step(NamedTuple):
    offset: int  # in the file
    content: bytes | Gather
    dtype: str = ""  # of the output


@dataclass(frozen=True)
class Task:
    file: str
    steps: tuple[Step, ...]
    nbytes: int

    def run(self, sink: LocalSink, device: str) -> int:
        for offset, content, dtype in self.steps:
            if isinstance(content, bytes):
                sink.put(self.file, offset, content)
            elif dtype != content.dtype:
                sink.put(self.file, offset, cast(content.read(), content.name, content.dtype, dtype, device).data)
            elif not _copy_runs(sink, self.file, offset, content):
                sink.put(self.file, offset, content.read().data)
        return self.nbytes


def _copy_runs(sink: LocalSink, file: str, offset: int, content: Gather) -> bool:
    """Copy without passing through memory, if the bytes are plain and contiguous."""
    size = content.itemsize
    if not all(move.is_run for move in content.moves):
        return False
    for move in content.moves:
        with move.record.file.open() as handle:
            start = move.record.locate(handle)
            if start is None:
                return False
            move.record.require(move.source * size, move.shape[0] * size)
            sink.copy(file, offset + move.target * size, handle, start + move.source * size, move.shape[0] * size)
    return True


def tasks_of(snapshot: Snapshot, file: OutputFile, limit: int) -> Iterator[Task]:
    """Made as they are needed: a large job's tasks would not fit in memory."""
    steps: list[Step] = []
    offset = first = 0
    for segment in file.segments:
        for content, nbytes in _split(snapshot, segment, limit):
            if steps and offset + nbytes - first > limit:
                yield Task(file.name, tuple(steps), offset - first)
                steps, first = [], offset
            steps.append(Step(offset, content, "" if isinstance(segment, bytes) else segment.dtype))
            offset += nbytes
    if steps:
        yield Task(file.name, tuple(steps), offset - first)


def _split(snapshot: Snapshot, segment: bytes | Values, limit: int) -> Iterator[tuple[bytes | Gather, int]]:
    if isinstance(segment, bytes):
        yield segment, len(segment)
        return
    region, size = segment.region, itemsize(segment.dtype)
    most = max(1, limit // max(size, snapshot.table.tensors[region.tensor].itemsize))
    for start in range(region.start, region.stop, most):
        stop = min(start + most, region.stop)
        yield gather(snapshot, region._replace(start=start, stop=stop)), (stop - start) * size
