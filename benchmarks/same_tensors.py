"""Exit 1 unless two folders of safetensors files hold the same tensors, bit for bit."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def tensors(folder: str) -> dict[str, torch.Tensor]:
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b)))


if __name__ == "__main__":
    ours, theirs = map(tensors, sys.argv[1:])
    if not ours or ours.keys() != theirs.keys():
        sys.exit(f"The names differ: {sorted(ours.keys() ^ theirs.keys())[:5]}")
    if wrong := [name for name in ours if not same(ours[name], theirs[name])]:
        sys.exit(f"The values differ: {wrong[:5]}")
