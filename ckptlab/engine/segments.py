"""Output files as lists of segments. A writer lays them out before any data is read, and the engine fills them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptlab.view.expressions import Expression


class LazySegments(NamedTuple):
    """Segments that are listed only when their turn comes, since a thousand ranks' would not fit in memory."""

    nbytes: int
    segments: Callable[[], Iterable[Segment]]  # picklable, as a worker may be the one to call it
    crc_at: tuple[int, ...] = ()  # where the CRC-32 of its bytes goes, counted from its first byte


Segment = bytes | Expression | LazySegments


def sizes_of(segments: Iterable[Segment]) -> Iterator[int]:
    return (len(segment) if isinstance(segment, bytes) else segment.nbytes for segment in segments)


def size_of(segments: Iterable[Segment]) -> int:
    return sum(sizes_of(segments))


@dataclass(frozen=True)
class OutputFile:
    name: str  # its path in the output folder
    segments: Sequence[Segment]
    same_as: str | None = None  # an earlier file with the same bytes, to which this may be a hard link

    @cached_property
    def nbytes(self) -> int:
        return size_of(self.segments)
