"""Megatron's fsdp_dtensor format: a plain DCP folder in which a gated MLP's first weight is stored as two halves."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptlab.errors import NO_PATH, DamagedError
from ckptlab.formats.dcp.metadata import Metadata, TensorEntry

HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias)[0-9]*)_([wv])((?:\.\w+)?)")  # the gate, then the up projection
SETTINGS = re.compile(r"(?<![^.])param_to_group_meta(?![^.])")  # the optimizer's, for each parameter


def whole_key(key: str) -> tuple[str, int | None]:
    """Return the key of the whole tensor, and which half of it `key` is."""
    match = HALF.fullmatch(key)
    return (match[1] + match[3], "wv".index(match[2])) if match else (key, None)


def joined(metadata: Metadata) -> Metadata:
    """Return the metadata with the halves joined, and the optimizer's settings under the key that torch gives them."""
    if not any(".linear_fc1." in key for key in metadata.tensors):
        return metadata

    def renamed(key: str) -> str:
        return SETTINGS.sub("param_groups", whole_key(key)[0])

    tensors = {}
    for key, entry in metadata.tensors.items():
        if (match := HALF.fullmatch(key)) and entry.shape:
            entry = _whole(key, *(metadata.tensors.get(f"{match[1]}_{half}{match[3]}") for half in "wv"))
        tensors[renamed(key)] = entry
    return replace(
        metadata,
        tensors=tensors,
        blobs={renamed(key): blob for key, blob in metadata.blobs.items()},
        paths={
            renamed(key): tuple(renamed(part) if isinstance(part, str) else part for part in path)
            for key, path in metadata.paths.items()
        },
    )


def _whole(key: str, gate: TensorEntry | None, up: TensorEntry | None) -> TensorEntry:
    if not (gate and up and (gate.dtype, gate.shape) == (up.dtype, up.shape)):
        cause = f"{key!r} is half of a tensor, as in Megatron's fsdp_dtensor format, and has no equal other half"
        raise DamagedError(f"{cause}. Restore .metadata.", NO_PATH)
    rows, *rest = gate.shape
    below = [replace(chunk, offset=(chunk.offset[0] + rows, *chunk.offset[1:])) for chunk in up.chunks]
    return TensorEntry(gate.dtype, (2 * rows, *rest), [*gate.chunks, *below])
