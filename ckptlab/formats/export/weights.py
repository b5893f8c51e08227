"""Whole tensors laid out as weight files: one file, or numbered shards and their index."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ckptlab.basics.units import is_whole
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import NewTensor, OutputFile, Segment, size_of, torch_save
from ckptlab.storage.containers import safetensors
from ckptlab.storage.dtypes import itemsize

FILE_NAMES = {"safetensors": "model.safetensors", "torch": "pytorch_model.bin"}
SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b", re.IGNORECASE)


def weight_files(
    tensors: Mapping[str, NewTensor],
    format: str = "safetensors",
    max_shard_size: int | str | None = None,
    *,
    file_name: str | None = None,
) -> list[OutputFile]:
    """Named as `from_pretrained` expects. A tensor of several segments has them in a `Run`."""
    if format not in FILE_NAMES:
        raise CkptlabError(f"Cannot write weights in format {format!r}. Use 'safetensors' or 'torch'.")
    name, lay_out = file_name or FILE_NAMES[format], _safetensors if format == "safetensors" else torch_save
    shards = _shards(tensors, _parse_size(max_shard_size))
    if len(shards) == 1:
        return [OutputFile(name, lay_out(shards[0]))]
    stem, extension = name.rsplit(".", 1)
    named = {f"{stem}-{number:05d}-of-{len(shards):05d}.{extension}": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": size_of(tensor.content for tensor in tensors.values())},
        "weight_map": {tensor: file for file, shard in named.items() for tensor in shard},
    }
    files = [OutputFile(file, lay_out(shard)) for file, shard in named.items()]
    return [*files, json_file(f"{name}.index.json", index)]


def json_file(name: str, content: Mapping[str, Any]) -> OutputFile:
    return OutputFile(name, [json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"])


def _parse_size(size: object) -> float:
    if size is None:
        return math.inf
    if isinstance(size, str) and (match := SIZE.fullmatch(f"{size}b" if size.isdigit() else size.strip())):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if not is_whole(size, 1):
        raise CkptlabError(f"max_shard_size is {size!r:.80}. Give a number of bytes from 1, or a size such as '5GB'.")
    return float(size)  # type: ignore[arg-type]


def _shards(tensors: Mapping[str, NewTensor], limit: float) -> list[dict[str, NewTensor]]:
    """Filled in model order. A tensor that is larger than the limit has a shard to itself."""
    shards: list[dict[str, NewTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        nbytes = size_of([tensor.content])
        if shards[-1] and filled + nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += nbytes
    return shards


def _safetensors(tensors: Mapping[str, NewTensor]) -> list[Segment]:
    names = sorted(tensors, key=lambda name: -itemsize(tensors[name].dtype))  # widest first keeps every tensor aligned
    header = safetensors.header([(name, tensors[name].dtype, tensors[name].shape) for name in names], {"format": "pt"})
    return [header, *(tensors[name].content for name in names)]
