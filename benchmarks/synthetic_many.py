"""Write a checkpoint of very many chunks or tensors, for the benchmark of opening. Its tensor bytes are holes.

python synthetic_many.py dcp OUT      # a 70B Llama and Adam's moments, cut by rows for 128 ranks
python synthetic_many.py experts OUT  # 135,000 tensors of an FP8 mixture of experts, in safetensors shards
"""

from __future__ import annotations

import gc
import json
import math
import os
import pickle
import struct
import sys
from pathlib import Path

import torch
from synthetic_zero import deepseek_shapes, llama_shapes
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

RANKS, ZIP_BYTES = 128, 1500  # each chunk is a zip of its own
EXPERTS, SHARDS = 384, 163
BLOCK = 128  # the side of the square that shares a scale


def hollow(path: Path, size: int, head: bytes = b"") -> None:
    path.write_bytes(head)
    os.truncate(path, len(head) + size)


def write_dcp(out: Path) -> None:
    metadata, ends = dcp.Metadata({}, {}, {}), {f"__{rank}_0.distcp": 0 for rank in range(RANKS)}
    for name, shape in llama_shapes("70b").items():
        for path in [("model", name), *(("optimizer", "state", name, one) for one in ("exp_avg", "exp_avg_sq"))]:
            key, rows, chunks = ".".join(path), shape[0] // RANKS, []
            for rank, file in enumerate(ends):
                offset, size = torch.Size([rank * rows, 0][: len(shape)]), torch.Size([rows, *shape[1:]])
                chunks.append(dcp.ChunkStorageMetadata(offset, size))
                length = 4 * size.numel() + ZIP_BYTES
                metadata.storage_data[dcp.MetadataIndex(key, offset, rank)] = _StorageInfo(file, ends[file], length)
                ends[file] += length
            metadata.planner_data[key] = path
            properties = dcp.TensorProperties(torch.float32)
            metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, shape, chunks)
    for file, size in ends.items():
        hollow(out / file, size)
    (out / ".metadata").write_bytes(pickle.dumps(metadata))


def write_experts(out: Path) -> None:
    tensors = []
    for name, shape in deepseek_shapes(EXPERTS).items():
        grid = [math.ceil(side / BLOCK) for side in shape]
        in_fp8 = [(name, "F8_E4M3", shape, 1), (f"{name}_scale_inv", "F32", grid, 4)]
        tensors += in_fp8 if "_proj" in name else [(name, "BF16", shape, 2)]
    homes, step = {}, math.ceil(len(tensors) / SHARDS)
    for shard in range(SHARDS):
        file, header, end = f"model-{shard + 1:05d}-of-{SHARDS:05d}.safetensors", {}, 0
        for name, dtype, shape, itemsize in tensors[shard * step : (shard + 1) * step]:
            start, end = end, end + math.prod(shape) * itemsize
            header[name], homes[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file
        text = json.dumps(header, separators=(",", ":")).encode()
        hollow(out / file, end, struct.pack("<Q", len(text)) + text)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    quantisation = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (out / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "quantization_config": quantisation}))


if __name__ == "__main__":
    gc.disable()
    kind, folder = sys.argv[1:]
    Path(folder).mkdir()
    {"dcp": write_dcp, "experts": write_experts}[kind](Path(folder))
