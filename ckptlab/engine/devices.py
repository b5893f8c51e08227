"""Arithmetic, on the CPU or a GPU. Only this needs torch, which takes seconds to import."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptlab.errors import CkptlabError
from ckptlab.storage.dtypes import SHORT_NAMES, TRAINING_FLOATS


def parse_dtype(dtype: Any) -> str | None:
    """torch's name for "bf16", "bfloat16" or `torch.bfloat16`."""
    name = str(dtype).removeprefix("torch.").lower()
    name = SHORT_NAMES.get(name, name)
    if dtype is not None and name not in TRAINING_FLOATS:
        raise CkptlabError(f"Cannot cast to {dtype!r}. Give one of {', '.join(SHORT_NAMES)}, or none to keep each.")
    return None if dtype is None else name


def choose_device(device: Any, has_arithmetic: bool) -> str:
    """Plain copies are bound by the disk, so they stay off the GPU."""
    name = str(device)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise CkptlabError(f"Unknown device {device!r}. Give 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    if name == "cpu" or (name == "auto" and not has_arithmetic):
        return "cpu"
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return "cuda" if count else "cpu"
    if int(name.partition(":")[2] or 0) >= count:
        raise CkptlabError(f"Device {name!r} was asked for, but torch sees {count} GPUs. Use 'auto' or 'cpu'.")
    return name if has_arithmetic else "cpu"


def cast(data: NDArray[np.uint8], name: str, source: str, target: str, device: str) -> NDArray[np.uint8]:
    """The bytes of `name`'s elements in another dtype. A finite value never becomes infinite."""
    import torch

    values = torch.from_numpy(data).view(getattr(torch, source)).to(device)
    result = values.to(getattr(torch, target))
    in_range = all(bound.isfinite() for bound in torch.aminmax(result))
    if not in_range and (lost := result.isinf() & values.isfinite()).any():
        raise CkptlabError(
            f"{name!r} holds {values[lost].abs().max().item():.4g}, which overflows {target}. Use a wider dtype."
        )
    return result.cpu().view(torch.uint8).numpy()
