"""The formats that a plan can be written in."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping

from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import UnsupportedError
from ckptlab.formats.output import Writer

MODULES = {
    "deepspeed": "deepspeed.native_writer",
    "universal": "deepspeed.universal_writer",
    "dcp": "dcp.writer",
    "trainer-fsdp": "dcp.trainer_writer",
    "torchtitan": "dcp.torchtitan_writer",
    "megatron-legacy": "megatron.write_legacy",
    "megatron-dist": "megatron.write_dist",
}


class _Writers(Mapping[str, Writer]):
    """Each is imported when first used, since every command lists their names and a merge needs no more."""

    def __getitem__(self, name: str) -> Writer:
        return importlib.import_module(f"ckptlab.formats.{MODULES[name]}").WRITER

    def __iter__(self) -> Iterator[str]:
        return iter(MODULES)

    def __len__(self) -> int:
        return len(MODULES)


WRITERS: Mapping[str, Writer] = _Writers()
OWN_WRITER = {"modelscope": "deepspeed", "deepspeed-universal": "universal"}  # where the names differ
FOR_ANY_SOURCE = ("dcp", "universal")


def own_format(index: CheckpointIndex) -> str:
    """Return the name of the source's format among the writers, which may have none for it."""
    return OWN_WRITER.get(index.format, index.format)


def writer_for(index: CheckpointIndex, format: str | None) -> tuple[str, Writer]:
    """None is the source's own format. "megatron" is the source's kind of it, or else torch_dist."""
    own = own_format(index)
    name = own if format is None or (format not in WRITERS and own.startswith(f"{format}-")) else format
    name = "megatron-dist" if name == "megatron" else name
    if name in WRITERS:
        return name, WRITERS[name]
    cause = f"is {index.format}, which is not written" if format is None else f"cannot be written as {format!r}"
    advice = f"Give format={' or '.join(map(repr, FOR_ANY_SOURCE))}, which serve any source"
    raise UnsupportedError(f"{index.path} {cause}. {advice}; all are: {', '.join(WRITERS)}.", index.path, "format")
