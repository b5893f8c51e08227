"""A state dict in memory as a table of pieces, so that it is read like any checkpoint. Nothing is copied whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckptlab.core.hints import Hints
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.formats.common.index_builder import CheckpointLocation, IndexBuilder
from ckptlab.formats.common.state_dicts import place_whole, tensors_in, unwrapped
from ckptlab.storage.containers.plain import MAX_DEPTH
from ckptlab.storage.dtypes import DTYPES
from ckptlab.storage.files import File, Handle
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor, span

WHAT = "The state dict"


@dataclass(slots=True, unsafe_hash=True)
class _MemoryRecord(Record):
    """`start` is an address, so two names of one tensor have equal records."""

    view: tuple[object, ...]  # what else tells two tensors at one address apart
    flat: Any = field(compare=False)

    def locate(self, handle: Handle) -> None:
        return None

    def decode(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        import torch

        size = self.flat.itemsize
        part = self.flat[offset // size : (offset + len(buffer)) // size]
        buffer[:] = part.cpu().resolve_conj().resolve_neg().view(torch.uint8).numpy().data


class _MemoryFile(File):
    @contextlib.contextmanager
    def open(self) -> Iterator[Handle]:
        yield Handle(self, None)


class _Nowhere:
    """In place of a folder."""

    def relative(self, file: File) -> None:
        return None


def index_of_state_dict(state_dict: Mapping[Any, Any]) -> CheckpointIndex:
    file, folder = _MemoryFile(None, "state dict", 0), _Nowhere()
    tensors = unwrapped(tensors_in(_stored(state_dict, file, ()), WHAT))
    if not tensors:
        raise CkptlabError(f"{WHAT} holds no tensors. Give a mapping from names to tensors.")
    builder = IndexBuilder(CheckpointLocation(folder, folder, file, file), Hints())  # type: ignore[arg-type]
    place_whole(builder, tensors)
    return builder.finish("state dict")


def _stored(value: Any, file: File, keys: tuple[str, ...]) -> Any:
    import torch

    if isinstance(value, Mapping | list | tuple) and len(keys) < MAX_DEPTH:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {key: _stored(item, file, (*keys, str(key))) for key, item in items}
    if not isinstance(value, torch.Tensor | np.ndarray):
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    if isinstance(value, np.ndarray) and dtype in DTYPES:
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta
    if not plain or dtype not in DTYPES:
        raise UnsupportedError(f"{WHAT} holds {'.'.join(keys)!r} as a kind of tensor that is not read. Make it dense.")
    flat = value.detach().as_strided((span(value.shape, value.stride()),), (1,))
    record = _MemoryRecord(file, flat.data_ptr(), flat.nbytes, (flat.device, flat.is_neg(), flat.is_conj()), flat)
    return StoredTensor(record, dtype, value.shape, 0, value.stride())
