"""Whole tensors and slices of them, as torch tensors."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ckptlab.engine.gather import Region, gather, require_whole
from ckptlab.errors import CkptlabError
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.regions import Shape

if TYPE_CHECKING:
    import torch


def read_tensor(snapshot: Snapshot, tensor: int, index: Any = None) -> torch.Tensor:
    """Only the box around `index` is read."""
    import torch

    info = snapshot.table.tensors[tensor]
    try:
        offset, size, within = _bounding_box(() if index is None else index, info.shape)
    except (IndexError, TypeError, ValueError) as error:
        raise CkptlabError(
            f"{snapshot.path}: {index!r} is no index of {info.name!r}, of shape {info.shape} ({error}). "
            "Give whole numbers and slices with positive steps."
        ) from error
    require_whole(snapshot, tensor)
    out = torch.empty(size, dtype=getattr(torch, info.dtype))
    if out.numel():
        gather(snapshot, Region.box(tensor, offset, size)).fill(out.view(-1).view(torch.uint8).numpy())
    return out[within].contiguous()


def _bounding_box(index: Any, shape: Shape) -> tuple[Shape, Shape, tuple[Any, ...]]:
    """The box that holds `index`, and the index within that box."""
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
