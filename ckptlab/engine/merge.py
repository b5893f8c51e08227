"""A merge: every weight, whole, in one safetensors file."""

from __future__ import annotations

from ckptlab.errors import CkptlabError
from ckptlab.formats.output import OutputFile, Values
from ckptlab.formats.snapshot import Snapshot
from ckptlab.storage import safetensors
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize


def merged_files(snapshot: Snapshot, dtype: str | None, format: str) -> list[OutputFile]:
    """Each name's most precise copy, a tied weight under each of its names. Only floats are cast."""
    if format != "safetensors":
        raise CkptlabError(f"Cannot merge {snapshot.path} to format {format!r}. Use 'safetensors'.")
    values = {}
    for name, tensor in snapshot.table.select().items():
        is_float = snapshot.table.tensors[tensor].dtype in TRAINING_FLOATS
        values[name] = Values.of(snapshot, tensor, dtype=dtype if is_float else None)
    if not values:
        raise CkptlabError(f"{snapshot.path} has no weights to merge. Open the file or folder that has them.")
    names = sorted(values, key=lambda name: -itemsize(values[name].dtype))  # widest first keeps every tensor aligned
    header = safetensors.header([(n, values[n].dtype, values[n].shard.shape) for n in names], {"format": "pt"})
    return [OutputFile("model.safetensors", [header, *(values[name] for name in names)])]
