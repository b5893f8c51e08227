"""Tasks. Each fills one contiguous range of one output file, so they run in any order, and twice if need be.

The client only names the range. Whoever runs the task finds its steps in the job's plan.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ckptlab.basics.limits import current_limits
from ckptlab.engine.arrays import fits_numpy
from ckptlab.engine.compute import Compute
from ckptlab.engine.devices import Device
from ckptlab.engine.journal import Done, digest
from ckptlab.engine.scheduler import batches
from ckptlab.engine.segments import OutputFile
from ckptlab.engine.sharing import Shared
from ckptlab.engine.steps import CRC_BYTES, Checksum, Layout, Step
from ckptlab.engine.worker import at_hand, files_read
from ckptlab.storage.containers.zips import shifted_crc
from ckptlab.storage.files import File
from ckptlab.storage.sinks.base import Range, TargetFile
from ckptlab.view.reads import ReadPlan, filled

FILES_KEPT = 16  # whose layouts a worker remembers


class Plan:
    """The files that a job fills. Where written bytes cannot be changed, a task's range `is_exact`."""

    def __init__(self, files: Sequence[OutputFile], is_exact: bool) -> None:
        self.files, self.is_exact = files, is_exact
        self.layout = functools.lru_cache(FILES_KEPT)(lambda number: Layout(files[number].segments))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.files, self.is_exact)


class TaskRange(NamedTuple):
    """A task, as the client knows it."""

    plan: Shared[Plan]
    file: int  # its position in the plan
    number: int  # among its file's, from 1
    offset: int
    nbytes: int
    target: TargetFile
    crcs: tuple[int, ...] | None = None

    def made(self) -> Task:
        plan = self.plan.value
        layout = plan.layout(self.file)
        steps, holes = layout.steps(self.offset, self.offset + self.nbytes, plan.is_exact)
        is_whole_file = self.nbytes == layout.end
        return Task(plan.files[self.file].name, self.number, steps, holes, is_whole_file, self.crcs, self.target)


class Trial(NamedTuple):
    """Work that makes a task and writes nothing. It gives the task's digest, and the files that it would read."""

    task: TaskRange
    reads: tuple[()] = ()
    has_arithmetic: bool = False

    @property
    def nbytes(self) -> int:
        return self.task.nbytes

    def run(self, device: Device) -> tuple[str, set[File]]:
        task = self.task.made()
        return task.digest, files_read(task)


@dataclass(frozen=True)
class Task:
    """Where written bytes cannot be changed, one with `holes` runs twice: for its shares, and then with the `crcs`."""

    file: str
    number: int
    steps: tuple[Step, ...]
    holes: tuple[Checksum, ...]  # those with a place in this range
    is_whole_file: bool  # so its own shares are the CRCs
    crcs: tuple[int, ...] | None
    target: TargetFile = field(compare=False)

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def digest(self) -> str:
        return digest((self.file, self.number, self.steps, self.holes, self.is_whole_file, self.crcs))

    @property
    def has_arithmetic(self) -> bool:
        return any(isinstance(step.content, Compute) and not fits_numpy(step.content) for step in self.steps)

    @property
    def reads(self) -> Iterator[ReadPlan]:
        return (read for step in self.steps for read in step.reads)

    def run(self, device: Device) -> Done:
        shares: dict[Checksum, int] = {}
        non_finite: set[str] = set()
        is_withheld = bool(self.holes) and not self.is_whole_file and self.crcs is None
        with self.target.open(self.number, self.steps[0].offset if self.steps else 0, self.nbytes) as out:
            # A cast or an average reads more than it writes, so its input is fetched in turns.
            for steps in batches(self.steps, current_limits().task_bytes, _bytes_read):
                with at_hand(read for step in steps for read in step.reads):
                    for step in steps:
                        crc = _write(step, out, device, non_finite)
                        if checksum := step.checksum:
                            following = checksum.end - step.offset - step.nbytes
                            shares[checksum] = shares.get(checksum, 0) ^ shifted_crc(crc, following)
            out.is_withheld = is_withheld
            if not is_withheld:
                self._fill_holes(out, self.crcs or [shares[hole] for hole in self.holes])
        return Done(self.digest, out.receipt, shares, self.holes if is_withheld else (), tuple(sorted(non_finite)))

    def _fill_holes(self, out: Range, crcs: Iterable[int]) -> None:
        for hole, crc in zip(self.holes, crcs, strict=True):
            for place in hole.places:
                out.patch(place, crc.to_bytes(CRC_BYTES, "little"))


def _bytes_read(step: Step) -> int:
    return sum(read.nbytes for read in step.reads)


def _write(step: Step, out: Range, device: Device, non_finite: set[str]) -> int:
    """Write a step's bytes, and return their CRC if it has a checksum."""
    crc, skip, left = 0, step.skip, step.nbytes
    for data in _chunks(step, device, non_finite):
        kept, skip = memoryview(data)[skip : skip + left], max(0, skip - len(data))
        out.write(kept)
        crc, left = crc32(kept, crc) if step.checksum else 0, left - len(kept)
    if left:
        raise ValueError(f"the step at byte {step.offset} gave {left} bytes too few")
    return crc


def _chunks(step: Step, device: Device, non_finite: set[str]) -> Iterable[bytes | memoryview]:
    """Give the bytes of a step's content, each chunk in a buffer that the next fills again."""
    if isinstance(content := step.content, ReadPlan):
        return (filled([part])[0].data for part in content.slices(current_limits().output_slice_bytes))
    return [content] if isinstance(content, bytes) else device.output(content, non_finite)
