"""A stream takes computations through read, upload, compute and download. The same code serves the CPU and a GPU.

Each worker has one stream, with its own stream and buffers, so one stream's copies overlap another's arithmetic and
a third's reading and writing. This module imports torch, and so is itself imported late.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import torch

from ckptlab.engine.compute import Compute
from ckptlab.errors import CkptlabError
from ckptlab.storage.dtypes import DTYPES
from ckptlab.view.expressions import Cast, Expression, Map
from ckptlab.view.reads import ReadPlan

ALIGNMENT = 64  # of each operand in the buffer
LEAST_TOLERANCE = 1e-4  # a GPU sums in another order


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


class DeviceStream:
    def __init__(self, name: str) -> None:
        self._device = torch.device(name)
        self._module: Any = torch.get_device_module(self._device)
        self._stream = self._module.Stream(self._device)
        self._buffers: dict[str, torch.Tensor] = {}
        self._casts: dict[int, torch.Tensor] = {}  # on the device: under Dask, fresh memory costs more than a cast

    def run(self, compute: Compute) -> torch.Tensor:
        """Return the result, in a buffer that the next call fills again."""
        with self._selected(), self._module.stream(self._stream), torch.inference_mode():
            try:
                result = self._result(compute)
                host = self._buffer("out", result.nbytes).view(result.dtype).view(result.shape)
                self.download(result, host)
            except RuntimeError:
                self._casts.clear()  # the GPU may be full
                raise
            finally:
                self.wait()  # after a failure too: an upload may still be reading its buffer
        return host

    def _selected(self) -> contextlib.AbstractContextManager[Any]:
        """Make this GPU the thread's current one. Otherwise streams and pinned memory open a context on GPU 0."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return host.to(self._device, non_blocking=True)

    def download(self, result: torch.Tensor, host: torch.Tensor) -> None:
        host.copy_(result, non_blocking=True)

    def wait(self) -> None:
        event = self._module.Event()
        event.record(self._stream)
        event.synchronize()

    def _result(self, compute: Compute) -> torch.Tensor:
        """Evaluate the operands. Each read is on its way to the device while the next is filled."""
        sizes = [-(-read.nbytes // ALIGNMENT) * ALIGNMENT for read in compute.reads]
        rooms, casts = iter(self._buffer("in", sum(sizes)).split(sizes)), itertools.count()

        def value(node: Expression, is_last: bool = False) -> torch.Tensor:
            if isinstance(node, ReadPlan):
                node.fill((host := next(rooms)[: node.nbytes]).numpy())
                return self.upload(host.view(_computed_as(node.dtype)).view(node.shape))
            if not node.inputs:  # a part that lies wholly in padding
                return torch.zeros(node.shape, dtype=_computed_as(node.dtype), device=self._device)
            made = value(node.inputs[0]) if isinstance(node, Cast) else node.apply(*map(value, node.inputs))
            return self._cast(next(casts), node, made) if is_last or isinstance(node, Cast) else made

        values = [value(operand, is_last=True) for operand in compute.operands]
        return compute.call(values)

    def _cast(self, role: int, node: Expression, values: torch.Tensor) -> torch.Tensor:
        if (wanted := _computed_as(node.dtype)) == values.dtype:
            return values
        nbytes = values.numel() * wanted.itemsize
        if role not in self._casts or len(self._casts[role]) < nbytes:
            self._casts[role] = torch.empty(max(nbytes, ALIGNMENT), dtype=torch.uint8, device=self._device)
        result = self._casts[role][:nbytes].view(wanted).view(values.shape).copy_(values)
        _require_no_overflow(node.name, values, result)
        return result

    def _buffer(self, role: str, nbytes: int) -> torch.Tensor:
        if role not in self._buffers or len(self._buffers[role]) < nbytes:
            size = 1 << (nbytes - 1).bit_length()  # as torch rounds pinned memory
            self._buffers[role] = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda"
            )
        return self._buffers[role][:nbytes]


def _computed_as(dtype: str) -> torch.dtype:
    """Return the dtype in which a device holds such elements. torch has no arithmetic on packed floats."""
    return torch.uint8 if DTYPES[dtype].packed > 1 else getattr(torch, dtype)


def _require_no_overflow(name: str, values: torch.Tensor, result: torch.Tensor) -> None:
    if not values.numel() or not _is_narrower(result, values) or all(end.isfinite() for end in torch.aminmax(result)):
        return
    if (lost := result.isinf() & values.isfinite()).any():
        largest, dtype = values[lost].abs().max().item(), str(result.dtype).removeprefix("torch.")
        raise CkptlabError(f"{name!r} holds {largest:.4g}, which overflows {dtype}. Use a wider dtype.", None, "dtype")


def _is_narrower(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.is_floating_point() and b.is_floating_point() and torch.finfo(a.dtype).max < torch.finfo(b.dtype).max


def agrees_with_cpu(compute: Compute, result: torch.Tensor) -> bool:
    """Compare a result with the CPU's. A cast must be exact, and arithmetic may differ by its rounding."""
    expected = DeviceStream("cpu").run(compute)
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(result, expected)
    is_exact = compute.function is None and not any(isinstance(node, Map) for node in compute.nodes)
    tolerance = 0 if is_exact else max(torch.finfo(expected.dtype).eps, LEAST_TOLERANCE)
    ours, theirs = result.double(), expected.double()
    sizes = theirs.nan_to_num(0, 0, 0).abs()
    # The elements of a weight are of one kind. The figures of a scan are not: a count says nothing of a mean's error.
    scale = sizes.max() if compute.function is None else compute.error_scale(sizes) if compute.error_scale else sizes
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return bool((same | ((ours - theirs).abs() <= tolerance * scale)).all())


def is_finite(result: torch.Tensor) -> bool:
    if not result.is_floating_point() or result.itemsize == 1 or not result.numel():
        return True
    return all(end.isfinite() for end in torch.aminmax(result))


def bytes_of(result: torch.Tensor) -> memoryview:
    return result.view(-1).view(torch.uint8).numpy().data
