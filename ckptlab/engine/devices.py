"""Where a job's arithmetic runs. torch takes seconds to import, so on the CPU numpy does what it can."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptlab.basics.limits import Limits, current_limits
from ckptlab.basics.options import Kind
from ckptlab.basics.units import plural
from ckptlab.engine.arrays import NeedsTorchError, cached_parts, fits_numpy, is_plain, output_of, result_of
from ckptlab.engine.compute import Compute
from ckptlab.errors import CkptlabError

if TYPE_CHECKING:
    import torch

    from ckptlab.engine.streams import DeviceStream

CPU = "cpu"


def _streams() -> ModuleType:
    from ckptlab.engine import streams

    return streams


def _parse_devices(wanted: Any) -> list[str]:
    """Read one name, or several GPUs: as a list, or with commas."""
    given = wanted if isinstance(wanted, list | tuple) else str(wanted).split(",")
    names = list(dict.fromkeys(str(name).strip() for name in given))
    are_gpus = names and all(re.fullmatch(r"cuda(:(0|[1-9][0-9]{0,3}))?", name) for name in names)
    if not (are_gpus or names in (["auto"], [CPU])):
        raise ValueError
    return names


DEVICE = Kind("'auto', 'cpu', 'cuda', 'cuda:N' or a list of GPUs", _parse_devices)


class Choice(NamedTuple):
    names: tuple[str, ...] = (CPU,)
    reason: str = "plain copies and bf16 casts are bound by the disk"
    is_fallback: bool = False


class Device:
    """The CPU or the GPUs that one process uses for a job of `nbytes`. Its threads take them in turn."""

    def __init__(self, wanted: Any, nbytes: int = 0, limits: Limits | None = None) -> None:
        self.wanted, self._nbytes = _parse_devices(wanted or "auto"), nbytes
        self.choice, self._limits = Choice(), limits or current_limits()
        self._started, self._gpu_slice = False, self._limits.gpu_slice_bytes
        self._local, self._turns, self._lock = threading.local(), itertools.count(), threading.RLock()
        self._proved = {CPU}

    def require_present(self) -> None:
        for name in (name for name in self.wanted if name.startswith("cuda")):
            if int(name[5:] or 0) >= (count := _streams().count_gpus()):
                cause = f"Device {name!r} was asked for, but torch sees {plural(count, 'GPU')}"
                raise CkptlabError(f"{cause}. Use 'auto' or 'cpu'.", None, "device")

    def start(self) -> None:
        """Import torch and choose, as arithmetic that needs it is due."""
        _streams()
        self._settle()

    def _settle(self) -> None:
        if not self._started:
            with self._lock:
                self.choice, self._started = self.choice if self._started else self._choose(), True

    def _choose(self) -> Choice:
        if self.wanted != ["auto"]:
            return Choice(tuple(self.wanted), "it was asked for")
        if self._nbytes < self._limits.gpu_from_bytes:
            return Choice(reason="the job is too small to gain from a GPU")
        if _streams().count_gpus():
            return Choice(("cuda",), "the job is large and has arithmetic")
        return Choice(reason="there is no GPU")

    def run(self, compute: Compute) -> Iterator[tuple[Compute, torch.Tensor]]:
        """Yield the parts of a computation in order, each with a result that lasts until the next is asked for."""
        self.start()
        cpu_limit = self._limits.slice_bytes if compute.has_many_steps else self._limits.output_slice_bytes
        name, stream_limit = self._name_here(), self._gpu_slice
        for part in compute.parts(cpu_limit if name == CPU else stream_limit):
            usable = name == CPU or (name in self.choice.names and stream_limit == self._gpu_slice)
            result = self._attempt(name, part, stream_limit) if usable else None
            yield from self.run(part) if result is None else [(part, result)]

    def _name_here(self) -> str:
        if not hasattr(self._local, "turn"):
            self._local.turn, self._local.streams = next(self._turns), {}
        names = self.choice.names
        return names[self._local.turn % len(names)]

    def _stream_on(self, name: str) -> DeviceStream:
        if name not in self._local.streams:
            self._local.streams[name] = _streams().DeviceStream(name)
        return self._local.streams[name]

    def _attempt(self, name: str, part: Compute, limit: int) -> torch.Tensor | None:
        """Run a part. Return None if it must be tried again, smaller or on the CPU."""
        try:
            result = self._stream_on(name).run(part)
        except RuntimeError as error:
            if name == CPU:
                raise
            if "out of memory" in str(error):
                self._shrink(name, limit)
            else:
                cause = str(error).partition("\n")[0]
                self._fall_back(f"{name} failed ({cause})")
            return None
        return result if name in self._proved or self._prove(name, part, result) else None

    def _shrink(self, name: str, failed: int) -> None:
        with self._lock:
            self._gpu_slice = min(self._gpu_slice, failed // 2)
            if self._gpu_slice < self._limits.least_gpu_slice_bytes:
                self._fall_back(f"{name} ran out of memory")

    def _prove(self, name: str, part: Compute, result: torch.Tensor) -> bool:
        """Compare a GPU's result with the CPU's. Nothing from a GPU is used until one has matched."""
        with self._lock:
            if name in self.choice.names and _streams().agrees_with_cpu(part, result):
                self._proved.add(name)
                return True
            self._fall_back(f"{name} and the CPU gave different values for {part.name!r}")
            return False

    def _fall_back(self, reason: str) -> None:
        with self._lock:
            if not self.choice.is_fallback:
                self.choice = Choice(reason=reason, is_fallback=True)

    def _is_for_numpy(self, compute: Compute) -> bool:
        if not fits_numpy(compute):
            return False
        if is_plain(compute):
            return self.wanted in (["auto"], [CPU])
        self._settle()
        return self.choice.names == (CPU,)

    def scan(self, compute: Compute) -> Iterator[tuple[Compute, Any]]:
        """Yield the parts of a scan's computation in order, each with a result that may be kept."""
        if not self._is_for_numpy(compute):
            yield from self._scan_by_torch(compute)
            return
        for part in cached_parts(compute, self._limits):
            try:
                yield part, result_of(part)
            except NeedsTorchError:
                yield from self._scan_by_torch(part)

    def _scan_by_torch(self, compute: Compute) -> Iterator[tuple[Compute, torch.Tensor]]:
        return ((part, result.clone()) for part, result in self.run(compute))

    def output(self, compute: Compute, non_finite: set[str]) -> Iterator[memoryview]:
        """Yield the bytes of the result. Its name is added to `non_finite` if it has a NaN or an infinity."""
        if not self._is_for_numpy(compute):
            yield from self._output_by_torch(compute, non_finite)
            return
        for part in cached_parts(compute, self._limits):
            try:
                data, is_finite = output_of(part)
            except NeedsTorchError:
                data = None
            if data is None:
                yield from self._output_by_torch(part, non_finite)
            else:
                non_finite.update(() if is_finite else [compute.name])
                yield data

    def _output_by_torch(self, compute: Compute, non_finite: set[str]) -> Iterator[memoryview]:
        for _, result in self.run(compute):
            if not _streams().is_finite(result):
                non_finite.add(compute.name)
            yield _streams().bytes_of(result)
