"""The formats that a plan can be written in."""

from __future__ import annotations

from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import UnsupportedError
from ckptlab.formats.dcp import torchtitan_writer, trainer_writer
from ckptlab.formats.dcp import writer as dcp
from ckptlab.formats.deepspeed import native_writer, universal_writer
from ckptlab.formats.megatron import write_dist, write_legacy
from ckptlab.formats.output import Writer

WRITERS: dict[str, Writer] = {
    "deepspeed": native_writer.WRITER,
    "universal": universal_writer.WRITER,
    "dcp": dcp.WRITER,
    "trainer-fsdp": trainer_writer.WRITER,
    "torchtitan": torchtitan_writer.WRITER,
    "megatron-legacy": write_legacy.WRITER,
    "megatron-dist": write_dist.WRITER,
}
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
