"""Tasks. Each fills one contiguous range of one output file, so they run in any order, and twice if need be."""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptlab.basics.limits import current_limits
from ckptlab.core.regions import bands, spans
from ckptlab.engine.casts import plain_source
from ckptlab.engine.compute import Compute
from ckptlab.engine.devices import Device
from ckptlab.engine.scheduler import batches
from ckptlab.engine.segments import LazySegments, OutputFile, Segment, size_of
from ckptlab.storage.containers.zips import shifted_crc
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.sinks.base import Range, TargetFile
from ckptlab.view.expressions import Expression, flat
from ckptlab.view.lowering import lowered, read_plan
from ckptlab.view.reads import ReadPlan

CRC_BYTES = 4

Content = bytes | ReadPlan | Compute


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


class Done(NamedTuple):
    shares: Shares
    receipt: str  # the sink's
    non_finite: tuple[str, ...] = ()  # the tensors that were computed, and have a NaN or an infinity


@dataclass(frozen=True)
class Task:
    """Where written bytes cannot be changed, one with `holes` runs twice: for its shares, and then with the `crcs`."""

    file: str
    number: int  # among its file's, from 1
    steps: tuple[Step, ...]
    holes: tuple[Checksum, ...] = ()  # those with a place in this range
    is_whole_file: bool = False  # so its own shares are the CRCs
    crcs: tuple[int, ...] | None = None
    target: TargetFile | None = field(default=None, compare=False)

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def has_arithmetic(self) -> bool:
        return any(isinstance(step.content, Compute) and not plain_source(step.content) for step in self.steps)

    @property
    def reads(self) -> Iterator[ReadPlan]:
        for step in self.steps:
            if isinstance(step.content, Compute):
                yield from step.content.reads
            elif isinstance(step.content, ReadPlan):
                yield step.content

    @property
    def is_withheld(self) -> bool:
        return bool(self.holes) and not self.is_whole_file and self.crcs is None

    def run(self, device: Device) -> Done:
        assert self.target is not None
        shares: Shares = {}
        non_finite: set[str] = set()
        with self.target.open(self.number, self.steps[0].offset, self.nbytes) as out:
            for step in self.steps:
                crc = _write(step.content, out, device, non_finite, bool(step.checksum))
                if checksum := step.checksum:
                    following = checksum.end - step.offset - step.nbytes
                    shares[checksum] = shares.get(checksum, 0) ^ shifted_crc(crc, following)
            out.is_withheld = self.is_withheld
            if not out.is_withheld:
                self._fill_holes(out, self.crcs or [shares[hole] for hole in self.holes])
        return Done(shares, out.receipt, tuple(sorted(non_finite)))

    def _fill_holes(self, out: Range, crcs: Iterable[int]) -> None:
        for hole, crc in zip(self.holes, crcs, strict=True):
            for place in hole.places:
                out.patch(place, crc.to_bytes(CRC_BYTES, "little"))


def _write(content: Content, out: Range, device: Device, non_finite: set[str], summed: bool) -> int:
    """Write the content, and return the CRC of its bytes if they are `summed`."""
    crc = 0
    if isinstance(content, ReadPlan):
        for part in content.slices(current_limits().output_slice_bytes):
            with out.room(part.nbytes) as room:
                part.fill(room)
                crc = zlib.crc32(room.data, crc) if summed else 0
        return crc
    for data in [content] if isinstance(content, bytes) else device.output(content, non_finite):
        out.write(data)
        crc = zlib.crc32(data, crc) if summed else 0
    return crc


def tasks_of(file: OutputFile, least: int = 0, with_holes: bool = False) -> Iterator[Task]:
    """Yield a file's tasks as they are needed, since they may not fit in memory. All but one have `least` bytes."""
    limit = current_limits().task_bytes
    holes, size, steps = _Holes(), file.nbytes, _steps(file.segments, 0, limit, None)
    for number, batch in enumerate(batches(map(holes.noted, steps) if with_holes else steps, limit, least), 1):
        end = batch[-1].offset + batch[-1].nbytes
        yield Task(file.name, number, batch, holes.before(end), number == 1 and end == size)


class _Holes:
    """The places of a file's CRCs. None lies more than a step before its range, so each is known in time."""

    def __init__(self) -> None:
        self._places: list[tuple[int, Checksum]] = []
        self._last: Checksum | None = None
        self._passed = 0

    def noted(self, step: Step) -> Step:
        if step.checksum and step.checksum != self._last:
            self._last = step.checksum
            for place in step.checksum.places:
                if place < self._passed:
                    raise ValueError(f"the CRC at byte {place} lies too far before its range")
                heapq.heappush(self._places, (place, step.checksum))
        return step

    def before(self, end: int) -> tuple[Checksum, ...]:
        found, self._passed = [], end
        while self._places and self._places[0][0] < end:
            found.append(heapq.heappop(self._places))
        for straddling in (one for one in found if one[0] + CRC_BYTES > end):
            heapq.heappush(self._places, straddling)
        return tuple(dict.fromkeys(checksum for _, checksum in found))


def _steps(segments: Iterable[Segment], offset: int, limit: int, checksum: Checksum | None) -> Iterator[Step]:
    for segment in segments:
        end = offset + size_of([segment])
        if isinstance(segment, LazySegments):
            own = Checksum(end, tuple(offset + at for at in segment.crc_at)) if segment.crc_at else checksum
            steps = _steps(segment.segments(), offset, limit, own)
        else:
            steps = _placed(_split(segment, limit), offset, checksum)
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


def _split(segment: bytes | Expression, limit: int) -> Iterator[Content]:
    """Cut a segment into parts that each read and write about `limit` bytes at most."""
    if isinstance(segment, bytes):
        yield from (segment[start:stop] for start, stop in spans(0, len(segment), limit))
    elif segment.is_copy:
        yield from (
            read_plan(flat(segment, *span)) for span in spans(0, segment.numel, limit // itemsize(segment.dtype))
        )
    elif segment.numel:
        for box in bands(segment.shape, segment.numel * limit // segment.footprint):
            yield Compute((lowered(segment.part(*box)),))
