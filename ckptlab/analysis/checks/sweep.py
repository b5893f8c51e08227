"""The pass over every record in file order: its checksum, and a quick look at its floats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckptlab.analysis.checks import floats
from ckptlab.analysis.checks.pieces import pieces_in
from ckptlab.analysis.checks.steps import CheckStep, Runner
from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex, FileEntry
from ckptlab.core.table import UNNAMED, TensorInfo
from ckptlab.errors import DamagedError
from ckptlab.storage.containers.nested_zip import NestedZipRecord
from ckptlab.storage.containers.sniffing import TORCH_SUFFIXES
from ckptlab.storage.containers.torch_save import zip_records
from ckptlab.storage.containers.zips import shifted_crc
from ckptlab.storage.files import File
from ckptlab.storage.records import Record, ZipRecord
from ckptlab.view.reads import ReadPlan

SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")


def is_never_negative(info: TensorInfo) -> bool:
    return (info.name.rpartition(".")[2] if info.state == UNNAMED else info.state) in SECOND_MOMENTS


@dataclass(eq=False)
class StoredRun:
    """A run of bytes, and what has been seen of it."""

    record: Record
    member: str = ""  # its name in its zip
    numbers: list[int] = field(default_factory=list)  # of the index's records that lie in it
    kinds: set[tuple[str, bool]] = field(default_factory=set)  # dtype, and whether it is never negative
    crc: int = 0
    seen: int = 0
    suspect: bool = False

    @property
    def recorded_crc(self) -> int:
        return self.record.crc if isinstance(self.record, ZipRecord) else 0


def _look(summed: bool, kinds: set[tuple[str, bool]], _: Any, data: floats.Bytes) -> tuple[int, int, bool]:
    return crc32(data.data) if summed else 0, len(data), any(floats.looks_wrong(data, *kind) for kind in kinds)


class Sweep:
    def __init__(self, index: CheckpointIndex, runner: Runner) -> None:
        self._index, self._runner = index, runner
        self._entries = {entry.file: entry for entry in index.files}
        self.suspects: list[int] = []  # records with a wrong value, though it may lie in their padding
        self._unsummed: dict[File, None] = {}

    def findings(self) -> Iterator[Finding]:
        for stored, results in self._runner.results(self._steps()):
            for crc, count, suspect in results:
                stored.crc, stored.seen = shifted_crc(stored.crc, count) ^ crc, stored.seen + count
                if suspect and not stored.suspect:
                    stored.suspect = True
                    self.suspects += stored.numbers
            if stored.seen == stored.record.nbytes and stored.crc != stored.recorded_crc:
                yield self._bad_checksum(stored)
        if labels := [self._entries[file].label for file in self._unsummed]:
            message = (
                f"{self._index.path} has no checksums in {plural(len(labels), 'file')} ({some(labels)}), so a "
                "value that was changed to another plausible one may not show. Keep hashes of them."
            )
            yield Finding("info", "no-checksum", message)

    def _steps(self) -> Iterator[CheckStep]:
        kinds, numbers = self._kinds(), dict[File, list[int]]()
        for number, record in enumerate(self._index.records):
            numbers.setdefault(record.file, []).append(number)
        for entry in files_to_sweep(self._index):
            for stored in self._contents(entry.file, numbers.get(entry.file, [])):
                stored.kinds = {kind for number in stored.numbers for kind in kinds.get(number, ())}
                if stored.numbers and stored.record.nbytes and not stored.recorded_crc:
                    self._unsummed[entry.file] = None
                if stored.kinds or stored.recorded_crc:
                    look = partial(_look, bool(stored.recorded_crc), stored.kinds)
                    yield CheckStep(stored, look, (ReadPlan.of_bytes(stored.record),))

    def _kinds(self) -> dict[int, set[tuple[str, bool]]]:
        table, kinds = self._index.table, dict[int, set[tuple[str, bool]]]()
        of_tensor = [(info.dtype, is_never_negative(info)) for info in table.tensors]
        for kind in {kind for kind in of_tensor if kind[0] in floats.LAYOUTS}:
            rows = np.array([one == kind for one in of_tensor])[table.tensor]
            for number in table.records_of(rows):
                kinds.setdefault(number, set()).add(kind)
        return kinds

    def _contents(self, file: File, numbers: list[int]) -> list[StoredRun]:
        contents: dict[Record, StoredRun] = {}
        with file.open() as handle:
            try:
                for member, zipped in zip_records(handle):
                    contents[zipped] = StoredRun(zipped, member)
            except DamagedError as error:
                self._runner.damaged(file, error)
            for number in numbers:
                record = self._index.records[number]
                self._runner.poll()
                try:
                    record = record.inner(handle) if isinstance(record, NestedZipRecord) else record
                    contents.setdefault(record, StoredRun(record)).numbers.append(number)
                except DamagedError as error:
                    self._runner.damaged(file, error)
        return sorted(contents.values(), key=lambda stored: stored.record.start)

    def _bad_checksum(self, stored: StoredRun) -> Finding:
        entry, pieces = self._entries[stored.record.file], list(pieces_in(self._index, stored.numbers))
        held = list(dict.fromkeys(map(str, pieces)))
        message = (
            f"{entry.file} has changed since it was saved: its record {stored.member!r} at byte "
            f"{stored.record.start:,}{f', which holds {some(held)},' * bool(held)} fails its CRC. "
            "Copy it again from its origin, or use an earlier save."
        )
        name = pieces[0].info.name if len(held) == 1 else None
        return Finding("error", "bad-checksum", message, name, entry.rank, str(entry.file))


def files_to_sweep(index: CheckpointIndex) -> list[FileEntry]:
    """List the files that hold pieces, and the others of this step that are not known to be bad."""
    holders, known = {record.file for record in index.records}, {fault.file for fault in index.faults}
    return [
        entry
        for entry in index.files
        if entry.file in holders
        or (str(entry.file) not in known and (entry.role != "other" or _is_torch_file_of(index, entry.file)))
    ]


def _is_torch_file_of(index: CheckpointIndex, file: File) -> bool:
    return str(file).startswith(f"{index.path}/") and file.name.endswith((*TORCH_SUFFIXES, ".bin"))
