"""Fetching ahead, many requests at once, what will be read of remote files. For local files it does nothing."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from ckptlab.errors import DamagedError, unless_unreadable
from ckptlab.storage.buffers import reused
from ckptlab.storage.files import AT_HAND, File
from ckptlab.storage.folders import Folder
from ckptlab.storage.records import Record
from ckptlab.storage.remote.ranges import Ranges, Span, around, joined
from ckptlab.storage.remote.store import at_once

MOST_BYTES = 32 * 2**20  # for one task; what a strided read spans beyond that is fetched as it is read
FILES_AHEAD = 64
Extent = tuple[Record, int, int]  # from one of its bytes to another


@contextlib.contextmanager
def fetched(extents: Iterable[Extent]) -> Iterator[None]:
    """Meanwhile this thread's reads of these extents need no request. Its one buffer serves the outermost call."""
    remote = [extent for extent in extents if not extent[0].file.is_local]
    token = AT_HAND.set(AT_HAND.get() or (_fetch(remote) if remote else None))
    try:
        yield
    finally:
        AT_HAND.reset(token)


def _fetch(extents: list[Extent]) -> Ranges:
    records = list(dict.fromkeys(record for record, _, _ in extents))
    places = dict(zip(records, at_once(_place, records), strict=True))
    spans: dict[File, list[Span]] = {}
    for record, start, stop in extents:
        if (place := places[record]) is not None and place + stop <= record.file.size:
            spans.setdefault(record.file, []).append((place + start, place + stop))
    wanted, used = [], 0
    for file, (start, stop) in ((one, span) for one in spans for span in joined(spans[one])):
        if 0 < stop - start <= MOST_BYTES - used and len(file.cached(start) or b"") < stop - start:
            wanted.append((file, start, slice(used, used := used + stop - start)))
    room, ranges = reused("fetched", used).data, Ranges(math.inf)
    at_once(lambda one: ranges.add(one[0], one[1], one[0].fetch(one[1], room[one[2]])), wanted)
    return ranges


def _place(record: Record) -> int | None:
    with contextlib.suppress(DamagedError), record.file.open() as handle:  # the read itself will tell of damage
        return record.locate(handle)
    return None


class HeaderFetcher:
    """A reader that loads one of a numbered series of files will want the next ones too."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._fetched = folder, set[File]()

    @cached_property
    def _series(self) -> dict[File, list[File]]:
        series: dict[str, list[File]] = {}
        for file in self._folder.walk(listed_only=True):
            series.setdefault(re.sub("[0-9]+", "", file.path), []).append(file)
        return {file: files for files in series.values() for file in files}

    def before(self, file: File) -> None:
        if file.is_local or file in self._fetched or file not in self._series:
            return
        series = self._series[file]
        files = [one for one in series[series.index(file) :][:FILES_AHEAD] if one not in self._fetched]
        self._fetched.update(files)
        ends = ((one, around(at, at + 1, one.size)) for one in files if one.size for at in (0, one.size - 1))
        at_once(lambda end: _keep(end[0], *end[1]), dict.fromkeys(ends))


def _keep(file: File, start: int, stop: int) -> None:
    with unless_unreadable():
        if len(file.cached(start) or b"") < stop - start:
            file.keep(start, stop)
