"""A DCP folder's `.metadata` as plain data. No chunk is opened: lost and cut files show from their sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from ckptlab.basics.units import format_bytes, some
from ckptlab.core.regions import Shape
from ckptlab.core.table import NO_RANK
from ckptlab.errors import DamagedError, UnsupportedError, damaged
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.dcp.claims import DATA, MAX_METADATA_BYTES, METADATA, RANK_METADATA, READ_STEP
from ckptlab.storage.containers.nested_zip import nested_tensor
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.sniffing import container_of
from ckptlab.storage.containers.torch_save import load_zip
from ckptlab.storage.containers.unpickling import fields, global_name, parsing, unpickle
from ckptlab.storage.dtypes import DTYPES
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.tensors import StoredTensor

TABLES = ("state_dict_metadata", "storage_data")
Path = tuple[str | int, ...]


@dataclass(slots=True)
class Chunk:
    offset: Shape
    size: Shape
    rank: int  # that wrote it, or NO_RANK; others may have held it too
    tensor: StoredTensor | None  # of the entry's dtype and this size; None if its bytes are lost
    repeat: bool = False  # an earlier chunk has the same place, as when each rank writes its own metadata


class TensorEntry(NamedTuple):
    """A whole tensor. Its chunks are in the order of their offsets, and some may be empty."""

    dtype: str
    shape: Shape
    chunks: list[Chunk]


class Blob(NamedTuple):
    """Where an entry's bytes are."""

    file: File
    start: int
    length: int
    rank: int

    def load(self) -> Any:
        with self.file.open() as handle:
            return load_zip(handle, self.start, self.length)


@dataclass
class Metadata:
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    blobs: dict[str, Blob] = field(default_factory=dict)  # what is not a tensor; lost ones are left out
    paths: dict[str, Path] = field(default_factory=dict)  # how each key was nested, if the planner said
    keys: list[str] = field(default_factory=list)  # all that are listed, even if their bytes are lost
    attributes: Mapping[str, Any] = field(default_factory=dict)  # the pickle's, apart from its two large tables
    files: dict[File, int] = field(default_factory=dict)  # the data files, and the rank that wrote each
    ranks: int = 1  # the highest that wrote, plus one


def read_metadata(builder: IndexBuilder, folder: Folder | None = None, role: str = "weights and optimizer") -> Metadata:
    """The metadata of `folder`, by default the reading's. Its data files are noted with `role`; damage is a fault."""
    folder, metadata = folder or builder.folder, Metadata()
    for file in _metadata_files(builder, folder):
        if saved := builder.load(file, "metadata", parse=_unpickled):
            with parsing(file, "the metadata of a distributed checkpoint"):
                _add(metadata, saved.attributes, _Locator(builder, folder, file, metadata))
    for match, file in folder.matching(DATA):  # a rank that had nothing to write leaves an empty file
        if not file.size:
            metadata.ranks = max(metadata.ranks, int(match[1]) + 1)
    for file, rank in metadata.files.items():
        builder.note(file, role, None if rank == NO_RANK else rank)
    for entry in metadata.tensors.values():
        entry.chunks.sort(key=attrgetter("offset", "repeat", "rank"))
    return metadata


def _metadata_files(builder: IndexBuilder, folder: Folder) -> list[File]:
    if METADATA in folder.files:
        return [folder.files[METADATA]]
    by_rank = {int(match[1]): file for match, file in folder.matching(RANK_METADATA)}
    ranks = [*by_rank, *(int(match[1]) for match, _ in folder.matching(DATA))]
    absent = (
        [f"__{rank}{METADATA}" for rank in range(max(ranks, default=0) + 1) if rank not in by_rank]
        if by_rank
        else [METADATA]
    )
    for name in absent:
        builder.fault(
            "missing-file",
            f"{folder}/{name} is missing. It is written last, so the save may not have ended; `cp folder/*` also "
            "leaves dotfiles behind. Restore it, or use an earlier save.",
            f"{folder}/{name}",
        )
    return list(by_rank.values())


@dataclass
class _Pickled:
    """A metadata file's contents. They hold no tensors, and this wrapper saves the builder a search for any."""

    attributes: Mapping[str, Any]


def _unpickled(file: File) -> _Pickled:
    if file.size > MAX_METADATA_BYTES:
        raise UnsupportedError(
            f"{file} has {format_bytes(file.size)}, and metadata of over {format_bytes(MAX_METADATA_BYTES)} is not "
            "read. Restore it from a copy; if it is sound, load it with torch and save it from fewer ranks."
        )
    with file.open() as handle:
        attributes = fields(unpickle(handle.stream(step=READ_STEP), file))
    if not all(isinstance(attributes.get(key), Mapping) for key in TABLES):
        raise damaged(file, "is not the metadata of a distributed checkpoint")
    return _Pickled(attributes)


class _Locator:
    """Finds the bytes that one metadata file points at, and reports each bad file once."""

    def __init__(self, builder: IndexBuilder, folder: Folder, source: File, metadata: Metadata) -> None:
        self._builder, self._folder, self.source, self._metadata = builder, folder, source, metadata
        self._found: dict[str, tuple[File | None, int]] = {}
        self._cut: set[File] = set()
        self.tuples: dict[Shape, Shape] = {}  # one of each offset and size, as a million chunks have a few hundred

    def locate(self, key: str, info: Mapping[str, Any] | None) -> tuple[File | None, int, int, int]:
        """Return the fields of a `Blob`. There is no file if the bytes are lost."""
        if info is None:
            message = f"{self.source} lists {key!r} but not where all of it is stored. Restore it from a copy."
            self._builder.fault("damaged-file", message, self.source, name=key)
            return None, 0, 0, NO_RANK
        if transforms := info.get("transform_descriptors"):
            raise UnsupportedError(
                f"{self.source} says that {key!r} was transformed on saving ({some(plain(transforms))}), which is not "
                "read. Load it with torch and save it again without stream extensions."
            )
        file, rank = self._found.get(info["relative_path"]) or self._find(info["relative_path"])
        start, length = int(info["offset"]), int(info["length"])
        if file and start + length > file.size:
            self._report_cut(file, rank, start + length)
            file = None
        return file, start, length, rank

    def _find(self, relative: str) -> tuple[File | None, int]:
        file, match = self._folder.find(relative, self.source), DATA.fullmatch(relative.rpartition("/")[2])
        rank = int(match[1]) if match else NO_RANK
        self._metadata.ranks = max(self._metadata.ranks, rank + 1)
        if file is None:
            inside = str(self._folder).removeprefix(str(self._builder.folder))
            self._builder.missing(f"{inside}/{relative}".lstrip("/"), rank if match else None)
        else:
            self._metadata.files[file] = rank
        return self._found.setdefault(relative, (file, rank))

    def _report_cut(self, file: File, rank: int, end: int) -> None:
        if file not in self._cut:
            self._cut.add(file)
            message = (
                f"{file} is cut short: it has {file.size:,} bytes, and its contents reach byte {end:,} at least. "
                "Copy it again from its origin, or use an earlier save."
            )
            self._builder.fault("damaged-file", message, file, None if rank == NO_RANK else rank)


def _add(metadata: Metadata, attributes: Mapping[str, Any], locator: _Locator) -> None:
    metadata.attributes = metadata.attributes or {key: one for key, one in attributes.items() if key not in TABLES}
    metadata.keys += attributes["state_dict_metadata"]
    metadata.paths |= {key: tuple(path) for key, path in fields(attributes.get("planner_data")).items()}
    stored = defaultdict[str, dict[Shape | None, Mapping[str, Any]]](dict)  # by key and offset
    for saved, info in attributes["storage_data"].items():
        index = fields(saved)
        stored[index["fqn"]][index.get("offset")] = fields(info)
    for key, description in attributes["state_dict_metadata"].items():
        if "chunks" in fields(description):
            _add_tensor(metadata, key, fields(description), stored[key], locator)
            continue
        file, *place = locator.locate(key, stored[key].get(None))
        if file:
            metadata.blobs.setdefault(key, Blob(file, *place))


def _add_tensor(
    metadata: Metadata, key: str, description: Mapping[str, Any], stored: Mapping[Any, Any], locator: _Locator
) -> None:
    dtype, shape = _dtype(key, description["properties"], locator.source), tuple(description["size"])
    entry = metadata.tensors.setdefault(key, TensorEntry(dtype, shape, []))
    if (entry.dtype, entry.shape) != (dtype, shape):
        cause = f"{locator.source} lists {key!r} as {dtype} {shape}, and an earlier rank as {entry.dtype} {entry.shape}"
        raise DamagedError(f"{cause}. Check that the files are of one save.", locator.source)
    held = {(chunk.offset, chunk.size) for chunk in entry.chunks if chunk.tensor}
    shared = locator.tuples.setdefault
    for box in map(fields, description["chunks"]):
        offset, size = tuple(box["offsets"]), tuple(box["sizes"])
        offset, size = shared(offset, offset), shared(size, size)
        file, start, length, rank = locator.locate(key, stored.get(offset))
        tensor = nested_tensor(file, start, length, dtype, size) if file else None
        if tensor and not start and length == tensor.record.nbytes:
            _refuse_safetensors(tensor.record.file)
        entry.chunks.append(Chunk(offset, size, rank, tensor, bool(held) and (offset, size) in held))


def _dtype(key: str, properties: Any, source: File) -> str:
    named = fields(properties).get("dtype") or properties.state[0]
    dtype = (global_name(named) or "").removeprefix("torch.")
    if dtype not in DTYPES:
        raise UnsupportedError(f"{source} lists {key!r} as {dtype}, which is not read. Load it with torch.")
    return dtype


def _refuse_safetensors(file: File) -> None:
    if container_of(file) == "safetensors":
        cause = f"{file} was written with SerializationFormat.SAFETENSORS, whose offsets the metadata does not keep"
        raise UnsupportedError(f"{cause}. Save with the default format, or with HuggingFaceStorageWriter.", file)
