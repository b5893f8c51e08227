"""Laying whole tensors out as the files that `from_pretrained` loads."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.engine.segments import OutputFile, Segment
from ckptlab.formats import provenance
from ckptlab.formats.output import NewTensor, json_file, torch_save
from ckptlab.storage.containers import safetensors
from ckptlab.storage.dtypes import itemsize, main_dtype
from ckptlab.view.expressions import Expression
from ckptlab.view.view import Step

Tensors = Mapping[str, Expression]
FILE_NAMES = {"safetensors": "model.safetensors", "torch": "pytorch_model.bin", "adapter": "adapter_model.safetensors"}
DTYPE_KEYS = ("dtype", "torch_dtype")


def weight_files(tensors: Tensors, kind: str, most_bytes: int | None, steps: Sequence[Step] = ()) -> list[OutputFile]:
    """Lay out one file, or numbered shards and their index, with the record of the `steps` that made them."""
    name, record = FILE_NAMES[kind], provenance.encoded(steps)
    lay_out = _torch if kind == "torch" else functools.partial(_safetensors, metadata=record)
    beside = [OutputFile(provenance.FILE_NAME, [text.encode()]) for text in record.values() if kind == "torch"]
    if len(shards := _shards(tensors, most_bytes)) == 1:
        return [OutputFile(name, lay_out(shards[0])), *beside]
    stem, extension = name.rsplit(".", 1)
    named = {f"{stem}-{number:05d}-of-{len(shards):05d}.{extension}": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {tensor: file for file, shard in named.items() for tensor in shard},
    }
    return [
        *(OutputFile(file, lay_out(shard)) for file, shard in named.items()),
        json_file(f"{name}.index.json", index),
        *beside,
    ]


def with_dtype(config: Mapping[str, Any], tensors: Tensors, pattern: Tensors | None = None) -> Mapping[str, Any]:
    """Return a config that names the weights' dtype, or loading would round fp32 masters.

    If it is the config of the `pattern`, and the weights are mostly in that model's dtype, it stays as it is.
    """
    if (main := _main_dtype(tensors)) is None or (pattern and main == _main_dtype(pattern)):
        return config
    inner = {
        key: {**one, **dict.fromkeys(one.keys() & DTYPE_KEYS, main)}
        for key, one in config.items()
        if isinstance(one, Mapping) and "model_type" in one
    }
    return {**config, **inner, **dict.fromkeys(DTYPE_KEYS, main)}


def _main_dtype(tensors: Tensors) -> str | None:
    return main_dtype((tensor.dtype, tensor.nbytes) for tensor in tensors.values())


def _shards(tensors: Tensors, most_bytes: int | None) -> list[dict[str, Expression]]:
    """Fill shards in model order. A tensor that is larger than the limit has a shard to itself."""
    shards: list[dict[str, Expression]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if most_bytes and shards[-1] and filled + tensor.nbytes > most_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    return shards


def _safetensors(tensors: Tensors, metadata: Mapping[str, str]) -> list[Segment]:
    names = sorted(tensors, key=lambda name: -itemsize(tensors[name].dtype))  # widest first keeps every tensor aligned
    entries = [(name, tensors[name].dtype, tensors[name].shape) for name in names]
    return [safetensors.header(entries, {"format": "pt", **metadata}), *(tensors[name] for name in names)]


def _torch(tensors: Tensors) -> list[Segment]:
    shared = functools.cache(NewTensor.of)  # tied names share a storage
    return torch_save({name: shared(tensor) for name, tensor in tensors.items()})
