"""paddle.distributed.save_state_dict: a file of pieces per rank, and metadata that says where each piece lies."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlab.basics.progress import slow_loop
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import REPLICATED, Shard, ShardSpec
from ckptlab.core.table import NO_RANK, WEIGHT, Role, TensorInfo
from ckptlab.core.topology import MAX_RANKS, unknown_coordinates
from ckptlab.errors import damaged
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.paddle import run
from ckptlab.formats.paddle.claims import METADATA
from ckptlab.formats.paddle.distcp_names import Meaning, meanings_of
from ckptlab.formats.paddle.names import COUNTERS
from ckptlab.storage.containers import paddle_save, sniffing
from ckptlab.storage.containers.paddle_sniffing import is_pickle
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import DTYPES, itemsize
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.tensors import StoredTensor

DATA = re.compile(r"([0-9]{1,6})_([0-9]{1,9})\.(distcp|safetensors)")


class DistcpPiece(NamedTuple):
    shard: Shard
    span: tuple[int, int] | None  # of the shard's row-major elements, if it is flattened
    dtype: str | None  # 2.6 does not say


Pieces = dict[tuple[Any, ...], DistcpPiece]  # of one key, by `_spot`


def read(builder: IndexBuilder) -> CheckpointIndex:
    source = builder.file or _newest(builder)
    saved = fields(source and builder.load(source, "metadata", parse=paddle_save.load))
    if source is None or builder.faults:
        return builder.finish("paddle-distcp")
    pieces = {key: _pieces(listed) for key, listed in saved["state_dict_metadata"].items()}
    meanings = meanings_of(builder, list(pieces), fields(saved.get("flat_mapping")))
    builder.table.order(meaning.name for meaning in meanings.values() if meaning.state == WEIGHT)
    homes = _homes(source, saved["storage_metadata"])
    placer = _Placer(builder, source, pieces, meanings)
    names = sorted(homes.keys() | _unlisted(builder.folder, source))
    for name in slow_loop(names, "Reading headers"):
        placer.place_file(name, homes.get(name, {}))
    placer.declare_the_rest()
    _record_cuts(builder, {meanings[key].name: pieces[key] for key in pieces if meanings[key].state == WEIGHT})
    return builder.finish(
        "paddle-distcp",
        coordinates=unknown_coordinates(max([0, *map(_rank, names)]) + 1),
        step=run.step_of(placer.metadata),
        metadata=placer.metadata,
        model=run.model_of(builder, placer.metadata),
        training=run.training_of(builder, placer.weights, config=placer.config),
    )


def _newest(builder: IndexBuilder) -> File | None:
    files = [file for _, file in builder.folder.matching(METADATA)]
    if not files:
        builder.missing(f"{max(int(match[2]) for match, _ in builder.folder.matching(DATA))}.metadata")
        return None
    if len(files) > 1:
        builder.assume(
            f"{builder} holds {len(files)} saves, and {files[-1].name} was opened. Open another by its path."
        )
    return files[-1]


def _homes(source: File, stored: Mapping[Any, str]) -> dict[str, dict[str, Mapping[str, Any]]]:
    """Each file's pieces, by key."""
    homes: dict[str, dict[str, Mapping[str, Any]]] = {}
    for index, name in zip(map(fields, stored), stored.values(), strict=True):
        if homes.setdefault(name, {}).setdefault(index["tensor_key"], index) is not index:
            raise damaged(source, f"puts two pieces of one tensor in {name!r}")
    return homes


def _unlisted(folder: Folder, source: File) -> set[str]:
    """The files of this save by their names: a rank whose tensors are all kept elsewhere writes one too."""
    return {file.name for match, file in folder.matching(DATA) if f"{match[2]}.metadata" == source.name}


def _rank(name: str) -> int:
    match = DATA.fullmatch(name)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else NO_RANK


def _spot(described: Mapping[str, Any]) -> tuple[Any, ...]:
    span = described.get("flattened_range") if described.get("is_flattened") else None
    return tuple(map(int, described["global_offset"])), span and tuple(map(int, span))


def _pieces(listed: list[Any]) -> Pieces:
    described = {_spot(one): one for one in map(fields, listed)}
    sizes = {spot: tuple(map(int, one["local_shape"])) for spot, one in described.items()}
    ends = [[low + n for low, n in zip(spot[0], size, strict=True)] for spot, size in sizes.items()]
    reach = [max(axis) for axis in zip(*ends, strict=True)]  # 2.6 records no whole shape
    return {
        spot: DistcpPiece(
            Shard.box([*map(int, one.get("global_shape") or reach)], spot[0], sizes[spot]), spot[1], one.get("dtype")
        )
        for spot, one in described.items()
    }


class _Placer:
    def __init__(
        self, builder: IndexBuilder, source: File, pieces: Mapping[str, Pieces], meanings: Mapping[str, Meaning]
    ) -> None:
        self._builder, self._source, self._pieces, self._meanings = builder, source, pieces, meanings
        self._dtypes: dict[str, str] = {}
        self.metadata = run.side_files(builder)
        self.weights: list[StoredTensor] = []
        self.config = {"split_param": any(piece.span for each in pieces.values() for piece in each.values())}

    def place_file(self, name: str, indices: Mapping[str, Mapping[str, Any]]) -> None:
        """`indices` are the pieces that the metadata expects in this file, by key."""
        builder, rank = self._builder, _rank(name)
        writer = None if rank == NO_RANK else rank
        file = builder.folder.find(name, self._source)
        if file is None:
            builder.missing(name, writer)
            return
        saved = builder.load(file, "weights", writer, paddle_save.load if is_pickle(file) else sniffing.load)
        if saved is None:
            return
        for key in dict.fromkeys([*indices, *saved]):
            if not self._place(key, saved.get(key), indices.get(key), rank):
                message = (
                    f"{file} does not hold {key!r} as {self._source.name} describes it. A second save to one folder "
                    "can keep the first one's metadata. Save again, to an empty folder."
                )
                builder.fault("foreign-file", message, file, writer, key)
        kinds = {self._meanings[key].state == WEIGHT for key in indices}
        builder.note(
            file, "weights and optimizer" if len(kinds) > 1 else "optimizer" if False in kinds else "weights", writer
        )

    def _place(self, key: str, tensor: Any, index: Mapping[str, Any] | None, rank: int) -> bool:
        """Whether the tensor is as the metadata says."""
        pieces = self._pieces.get(key)
        if not (pieces and isinstance(tensor, StoredTensor)):
            return False
        if index is not None:
            piece = pieces.get(_spot(index))
            return piece is not None and self._add(key, tensor, piece, rank, bool(index.get("replica_id")))
        piece, *others = pieces.values()  # 2.6 leaves every rank's copy, and does not say which piece it is
        return piece.dtype is None and (bool(others) or self._add(key, tensor, piece, rank, True))

    def _add(self, key: str, tensor: StoredTensor, piece: DistcpPiece, rank: int, is_replica: bool) -> bool:
        (name, state), (shard, span, dtype) = self._meanings[key], piece
        if state in COUNTERS:
            run.note_number(self.metadata, state, tensor)
            return True
        dtype = dtype or tensor.dtype
        typed = dtype == tensor.dtype or (dtype in DTYPES and dtype.startswith("float8") and "int8" in tensor.dtype)
        start, stop = span or (0, shard.numel)
        shaped = tensor.is_dense and tensor.numel == stop - start if span else tensor.shape == shard.shape
        if not (typed and shaped and 0 <= start <= stop <= shard.numel):
            return False
        self._dtypes[key] = dtype
        if state == WEIGHT:
            self.weights.append(tensor)
        self._builder.table.add(
            TensorInfo(name, state, shard.whole, dtype, itemsize(dtype)),
            shard,
            rank=rank,
            role=Role.REPLICA if is_replica else Role.PRIMARY,
            span=span,
            record=self._builder.record(tensor.record),
            origin=tensor.offset - start,
            strides=None if span else tensor.strides,
        )
        return True

    def declare_the_rest(self) -> None:
        """A tensor with no piece at all is a gap too, and must not just vanish."""
        for key, pieces in self._pieces.items():
            name, state = self._meanings[key]
            if key in self._dtypes or state in COUNTERS or not pieces:
                continue
            shard, _, dtype = next(iter(pieces.values()))
            if dtype in DTYPES:
                self._builder.table.declare(TensorInfo(name, state, shard.whole, dtype, itemsize(dtype)))
            elif not self._builder.faults:
                message = f"{self._source} lists {key!r}, and no file for it. Restore it from a copy."
                self._builder.fault("damaged-file", message, self._source, name=name)


def _record_cuts(builder: IndexBuilder, weights: Mapping[str, Pieces]) -> None:
    """Sharding cuts every weight on one axis. Only tensor parallelism cuts some by rows and others by columns."""
    axes = {
        name: {
            axis
            for piece in pieces.values()
            for axis, n in enumerate(piece.shard.shape)
            if n != piece.shard.whole[axis]
        }
        for name, pieces in weights.items()
    }
    if len(set[int]().union(*axes.values())) > 1:
        builder.cuts |= {name: ShardSpec(min(cut)) if cut else REPLICATED for name, cut in axes.items() if len(cut) < 2}
