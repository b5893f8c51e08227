"""Whole tensors and slices of them, as torch tensors."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckptlab.basics.units import plural
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import Shard
from ckptlab.errors import CkptlabError, UnknownNameError
from ckptlab.formats.output import Values
from ckptlab.storage.fetching import MOST_BYTES, fetched
from ckptlab.storage.files import confirm_reads
from ckptlab.view.reads import gather

if TYPE_CHECKING:
    import torch


def read_tensor(index: CheckpointIndex, tensor: int, number: Any = None) -> torch.Tensor:
    """Only the box around `number` is read."""
    info = index.table.tensors[tensor]
    try:
        offset, size, within = _bounding_box(() if number is None else number, info.shape)
    except (IndexError, TypeError, ValueError) as error:
        raise CkptlabError(
            f"{index.path}: {number!r} is no index of {info.name!r}, of shape {info.shape} ({error}). "
            "Give whole numbers and slices with positive steps."
        ) from error
    return read_values(index, Values.of(index, tensor, Shard.box(info.shape, offset, size)))[within].contiguous()


def read_values(index: CheckpointIndex, values: Values) -> torch.Tensor:
    """In the shape of their shard if they are all of it; otherwise flat."""
    import torch

    reading = gather(index, values)
    shape = values.shard.shape if reading.count == values.shard.numel else (reading.count,)
    out = torch.empty(shape, dtype=getattr(torch, reading.dtype))
    files = {move.record.file for move in reading.copies}
    slices = reading.slices(None if all(file.is_local for file in files) else MOST_BYTES // 2)
    position = 0
    for part in slices if out.numel() else ():
        with fetched(part.extents):
            part.fill(out.view(-1).view(torch.uint8).numpy()[position : position + part.nbytes])
        position += part.nbytes
    confirm_reads(files)
    return out.to(getattr(torch, values.dtype))


class LazyTensors(Mapping[str, "torch.Tensor"]):
    """Tensors by name. Each is read when asked for, and not kept."""

    def __init__(self, index: CheckpointIndex, values: Mapping[str, Values], what: str) -> None:
        self._index, self._values, self._what = index, values, what

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._values:
            raise unknown_name(f"{self._index.path} ({self._what})", name, self._values)
        return read_values(self._index, self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<{plural(len(self), 'tensor')} of {self._index.path}: {self._what}>"


def unknown_name(where: str, name: str, known: Iterable[str]) -> UnknownNameError:
    close = difflib.get_close_matches(str(name), list(known), 1)
    advice = f"Did you mean {close[0]!r}?" if close else "The names are in `tensors`."
    return UnknownNameError(f"{where} has no tensor {name!r}. {advice}")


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
