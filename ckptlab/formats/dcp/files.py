"""Laying out a DCP folder: a data file for each rank, and the `.metadata` that says where everything is."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ckptlab.core.regions import Shape
from ckptlab.engine.segments import LazySegments, OutputFile, Segment, size_of
from ckptlab.formats.dcp.claims import METADATA
from ckptlab.formats.dcp.metadata import Path
from ckptlab.formats.output import NewTensor, torch_save
from ckptlab.storage.containers.pickling import BulkPickler, Opcodes, call, instance
from ckptlab.storage.containers.unpickling import Size, StandIn, stand_in_class
from ckptlab.view.expressions import zeros

METADATA_MODULE = "torch.distributed.checkpoint.metadata"
STORAGE_MODULE = "torch.distributed.checkpoint.filesystem"
VERSION = "1.0.0"


class NewChunk(NamedTuple):
    """A box of a whole tensor. `tensor` has the box's size, with as many axes as the whole."""

    key: str
    whole: Shape
    offset: Shape
    tensor: NewTensor
    rank: int = 0


class NewBlob(NamedTuple):
    """What is not a tensor: the segments of its torch.save, as `torch_save(value)` gives them."""

    key: str
    content: Sequence[Segment]
    rank: int = 0


class NewAlias(NamedTuple):
    """A second key for the stored chunks of an earlier one, as for a tied weight."""

    key: str
    owner: str


def dcp_files(
    items: Iterable[NewChunk | NewBlob | NewAlias],
    ranks: int = 1,
    paths: Mapping[str, Path] | None = None,
    attributes: Mapping[str, Any] | None = None,
    folder: str = "",
) -> list[OutputFile]:
    """Lay out the data files and, last, `.metadata`. Each of the first `ranks` has a file, even an empty one.

    `paths` is the planner's data, and `attributes` are added to the `Metadata` object. `folder` ends with a slash.
    """
    by_rank: dict[int, list[Segment]] = {rank: [] for rank in range(ranks)}
    ends, index = defaultdict[int, int](int), _Index()
    for item in items:
        if isinstance(item, NewAlias):
            index.repeat(item)
            continue
        content = [_stored(item.tensor)] if isinstance(item, NewChunk) else item.content
        by_rank.setdefault(item.rank, []).extend(content)
        index.add(item, ends[item.rank], length := size_of(content))
        ends[item.rank] += length
    state = {
        "state_dict_metadata": index.descriptions,
        "planner_data": None if paths is None else {key: paths[key] for key in index.descriptions if key in paths},
        "storage_data": index.storage_data(),
        "storage_meta": None,
        "version": VERSION,
    }
    metadata = index.pickler.dumps(instance(METADATA_MODULE, "Metadata", state | dict(attributes or {})))
    files = [OutputFile(folder + _data_name(rank), by_rank[rank]) for rank in sorted(by_rank)]
    return [*files, OutputFile(folder + METADATA, [metadata])]


def _data_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _stored(tensor: NewTensor) -> LazySegments:
    """Lay out a chunk's zip, whose segments are listed only when its turn comes."""
    blank, nbytes = _blank(tensor.dtype, tensor.shape, size_of([tensor.content]))
    return LazySegments(nbytes, partial(_filled, blank, tensor.content))


@lru_cache(maxsize=4096)
def _blank(dtype: str, shape: Shape, nbytes: int) -> tuple[list[Segment], int]:
    """Return the zip of a tensor of zeros, and its size. Chunks of one shape share it, as pickling is slow."""
    segments = torch_save(NewTensor(dtype, shape, zeros((nbytes,))))
    return segments, size_of(segments)


def _filled(blank: Sequence[Segment], content: Segment) -> list[Segment]:
    return [one._replace(segments=[content].copy) if isinstance(one, LazySegments) else one for one in blank]


class _Index:
    """The metadata's two tables. What they have for each chunk is pickled at once, as there may be millions."""

    def __init__(self) -> None:
        self.pickler = BulkPickler()
        self.descriptions: dict[str, StandIn] = {}
        self._places = defaultdict[str, list[tuple[Shape | None, bytes]]](list)  # with each chunk's offset

    def repeat(self, alias: NewAlias) -> None:
        self.descriptions[alias.key] = self.descriptions[alias.owner]
        self._places[alias.key] = self._places[alias.owner]

    def add(self, item: NewChunk | NewBlob, start: int, length: int) -> None:
        if isinstance(item, NewBlob):
            self.descriptions[item.key] = instance(METADATA_MODULE, "BytesStorageMetadata", None)
        else:
            if item.key not in self.descriptions:
                self.descriptions[item.key] = _tensor_description(item.tensor.dtype, item.whole)
            box = {"offsets": Size(item.offset), "sizes": Size(item.tensor.shape)}
            chunks = self.descriptions[item.key].state["chunks"]
            chunks.add(self.pickler.instance(METADATA_MODULE, "ChunkStorageMetadata", box))
        place = {"relative_path": _data_name(item.rank), "offset": start, "length": length}
        offset = item.offset if isinstance(item, NewChunk) else None
        self._places[item.key].append((offset, self.pickler.instance(STORAGE_MODULE, "_StorageInfo", place)))

    def storage_data(self) -> Opcodes:
        table = Opcodes(pickle.EMPTY_DICT)
        for key, places in self._places.items():
            for number, (offset, place) in enumerate(places):
                index: dict[str, Any] = {"fqn": key, "index": None}
                if offset is not None:
                    index |= {"index": number, "offset": Size(offset)}
                table.set(self.pickler.instance(METADATA_MODULE, "MetadataIndex", index), place)
        return table


def _tensor_description(dtype: str, shape: Shape) -> StandIn:
    layout = call("torch.serialization", "_get_layout", "torch.strided")
    contiguous = call(METADATA_MODULE, "_MEM_FORMAT_ENCODING", 0)
    properties = stand_in_class("torch", dtype), layout, False, contiguous, False
    state = {"properties": instance(METADATA_MODULE, "TensorProperties", properties), "size": Size(shape)}
    return instance(METADATA_MODULE, "TensorStorageMetadata", state | {"chunks": Opcodes(pickle.EMPTY_LIST)})
