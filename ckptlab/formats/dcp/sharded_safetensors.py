"""What HuggingFaceStorageWriter saves when each rank writes: safetensors files whose tensors are chunks."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptlab.basics.units import plural
from ckptlab.core.index import Assumption, CheckpointIndex
from ckptlab.errors import NO_PATH, DamagedError
from ckptlab.formats.common.agreement import require_one_series
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.dcp.claims import SHARD
from ckptlab.formats.dcp.metadata import Chunk, Metadata, TensorEntry
from ckptlab.formats.dcp.reader import read_chunks
from ckptlab.models.layers import WIDE_NORM_NAME
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.storage.containers import safetensors
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.files import File

OFFSETS = "DCP_SHARDING_INFO"

Parts = Mapping[tuple[int, int], Mapping[str, Chunk]]  # by rank and file number


def read(builder: IndexBuilder) -> CheckpointIndex:
    found = builder.folder.matching(SHARD)
    require_one_series(builder, "saves whose shard counts are", {file: int(match[3]) for match, file in found})
    files = {(int(match[1]) - 1, int(match[2])): file for match, file in found}
    loaded = builder.load_all([(file, rank) for (rank, _), file in files.items()], "weights", _chunks)
    parts = {
        (rank, number): {name: replace(chunk, rank=rank) for name, chunk in (chunks or {}).items()}
        for (rank, number), chunks in zip(files, loaded, strict=True)
    }
    metadata = Metadata(tensors=_entries(parts), ranks=max(rank for rank, _ in files) + 1)
    _report_missing(builder, parts, metadata, int(found[0][0][3]))
    if not (builder.faults or builder.hints.dp):
        _report_narrow_norms(builder, metadata.tensors)
    builder.no_rescue = "the files do not record whole shapes"
    return _with_last_rank_checked(builder, read_chunks(builder, "dcp-safetensors", metadata)[0])


def _chunks(file: File) -> dict[str, Chunk]:
    tensors = safetensors.load(file)
    with parsing(file, f"a shard whose header has the offsets of its tensors, {OFFSETS}"):
        places = json.loads(tensors.metadata[OFFSETS])
        return {name: Chunk(tuple(places[name]["saved_offsets"]), t.shape, 0, t) for name, t in tensors.items()}


def _entries(parts: Parts) -> dict[str, TensorEntry]:
    by_name: dict[str, list[Chunk]] = {}
    for chunks in parts.values():
        for name, chunk in chunks.items():
            by_name.setdefault(name, []).append(chunk)
    return {name: _entry(name, chunks) for name, chunks in by_name.items()}


def _entry(name: str, chunks: Sequence[Chunk]) -> TensorEntry:
    """No whole shape is recorded: it is as far as the chunks reach."""
    ends = [[start + size for start, size in zip(chunk.offset, chunk.size, strict=True)] for chunk in chunks]
    dtype, *others = sorted({chunk.tensor.dtype for chunk in chunks if chunk.tensor})
    if others:
        cause = f"{name!r} is {dtype} in one shard and {others[0]} in another"
        raise DamagedError(f"{cause}. The files may belong to different saves.", NO_PATH)
    return TensorEntry(dtype, tuple(map(max, zip(*ends, strict=True))), sorted(chunks, key=lambda chunk: chunk.offset))


def _report_missing(builder: IndexBuilder, parts: Parts, metadata: Metadata, count: int) -> None:
    """A rank writes only the files in which it has a tensor, so an absent one is lost only if something shows it."""
    ranks, numbers = ({key[axis] for key in parts} for axis in (0, 1))
    lost = [(rank, min(numbers)) for rank in range(metadata.ranks) if rank not in ranks]
    lost += [(0, number) for number in range(1, count + 1) if number not in numbers]
    pieces = {name: len(entry.chunks) for name, entry in metadata.tensors.items() if len(entry.shape) > 1}
    for number in sorted(numbers):
        own = [pieces[name] for key, chunks in parts.items() if key[1] == number for name in chunks if name in pieces]
        if own and max(own) < max(pieces.values()):
            lost += [(rank, number) for rank in sorted(ranks) if (rank, number) not in parts]
    if not (lost or builder.faults) and any(map(_has_gap, metadata.tensors.values())):
        lost.append((metadata.ranks, min(numbers)))  # other tensors are then too short, with no gap to show it
    for rank, number in lost:
        builder.missing(f"shard-{rank + 1:05d}-model-{number:05d}-of-{count:05d}.safetensors", rank)


def _has_gap(entry: TensorEntry) -> bool:
    return sum(math.prod(chunk.size) for chunk in entry.chunks) < math.prod(entry.shape)


def _report_narrow_norms(builder: IndexBuilder, tensors: Mapping[str, TensorEntry]) -> None:
    """FSDP cuts a norm, and leaves whole the embedding's width, which the norm should have."""
    convention = convention_of(tensors)
    widths = [
        min(entry.shape) for name, entry in tensors.items() if entry.shape[1:] and is_vocabulary(name, convention)
    ]
    norms = [
        entry.shape[0] for name, entry in tensors.items() if len(entry.shape) == 1 and WIDE_NORM_NAME.fullmatch(name)
    ]
    if widths and norms and max(norms) < min(widths):
        builder.fault(
            "missing-file",
            f"{builder} has norms of {max(norms):,} elements, and an embedding that is {min(widths):,} wide. Restore "
            "the last ranks' files; or, if none is lost, give the hint 'dp'.",
        )


def _with_last_rank_checked(builder: IndexBuilder, index: CheckpointIndex) -> CheckpointIndex:
    """Without the last ranks' files every tensor would just look shorter."""
    hinted, dp = builder.hints.dp, index.topology.dp
    if hinted and dp and hinted != dp:
        message = f"{builder} has the shards of dp={dp}, but the hint says {hinted}. Restore the last ranks' files."
        builder.fault("missing-file", message)
    if hinted and dp:
        return replace(index, faults=builder.faults)
    text = (
        "The files record neither whole shapes nor how many ranks saved, so the "
        f"{plural(len(index.coordinates), 'rank')} found are taken to be all. The hint 'dp' checks that."
    )
    return replace(index, assumptions=[*index.assumptions, Assumption(text, hint="dp")])
