"""Whole tensors and slices of them, as torch tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckptlab.basics.units import plural
from ckptlab.core.regions import Shape
from ckptlab.engine.compute import Compute
from ckptlab.errors import CkptlabError
from ckptlab.storage.fetching import MOST_BYTES, fetched
from ckptlab.storage.files import confirm_reads
from ckptlab.view.expressions import Expression
from ckptlab.view.lowering import lowered
from ckptlab.view.reads import ReadPlan
from ckptlab.view.view import View, unknown_name

if TYPE_CHECKING:
    import torch


def read_part(path: str, tensor: Expression, index: Any) -> torch.Tensor:
    """Read `tensor[index]`, and no more than the box around it."""
    try:
        offset, size, within = _bounding_box(() if index is None else index, tensor.shape)
    except (IndexError, TypeError, ValueError) as error:
        cause = f"{path}: {index!r} is no index of {tensor.name!r}, of shape {tensor.shape} ({error})"
        raise CkptlabError(f"{cause}. Give whole numbers and slices with positive steps.", path) from error
    return read_tensor(tensor.part(offset, size))[within].contiguous()


def read_tensor(tensor: Expression) -> torch.Tensor:
    """Read or compute all of an expression, on the CPU."""
    import torch

    from ckptlab.engine.streams import DeviceStream

    out = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype))
    if not tensor.numel:
        return out
    compute = Compute((plan := lowered(tensor),))
    files = {copy.record.file for read in compute.reads for copy in read.copies}
    if isinstance(plan, ReadPlan):
        room = out.view(-1).view(torch.uint8).numpy()
        for part in plan.slices(None if all(file.is_local for file in files) else MOST_BYTES // 2):
            with fetched(part.extents):
                part.fill(room[: part.nbytes])
            room = room[part.nbytes :]
    else:
        out.copy_(DeviceStream("cpu").run(compute))
    confirm_reads(files)
    return out


class LazyTensors(Mapping[str, "torch.Tensor"]):
    """Tensors by name. Each is read when asked for, and not kept."""

    def __init__(self, view: View, what: str) -> None:
        self._view, self._what = view, what  # each name of the view has one state

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise unknown_name(f"{self._view.path} ({self._what})", name, self)
        return read_tensor(self._view.tensor(name, *self._view.states[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._view.states

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.states)

    def __len__(self) -> int:
        return len(self._view.states)

    def __repr__(self) -> str:
        return f"<{plural(len(self), 'tensor')} of {self._view.path}: {self._what}>"


def _bounding_box(index: Any, shape: Shape) -> tuple[Shape, Shape, tuple[Any, ...]]:
    """Return the box that holds `index`, and the index within that box."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + (at < len(parts)))
    if len(parts) != len(shape):
        raise IndexError("too many axes")
    offset, size, within = [], [], list[Any]()
    for part, length in zip(parts, shape, strict=True):
        if isinstance(part, bool):
            raise TypeError("a mask")
        picked = range(length)[part if isinstance(part, slice) else operator.index(part)]
        if isinstance(picked, range) and picked.step < 0:
            raise ValueError("a negative step")
        span = picked if isinstance(picked, range) else range(picked, picked + 1)
        offset.append(span.start if span else 0)
        size.append(span[-1] - span.start + 1 if span else 0)
        within.append(slice(None, None, span.step) if isinstance(picked, range) else 0)
    return tuple(offset), tuple(size), tuple(within)
