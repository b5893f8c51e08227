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


class Device:
    """Where a job's arithmetic runs. It is chosen at the first cast: plain copies are bound by the disk."""

    def __init__(self, wanted: Any) -> None:
        self._wanted, self.name = str(wanted), "cpu"
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", self._wanted):
            raise CkptlabError(f"Unknown device {wanted!r}. Give 'auto', 'cpu', 'cuda' or 'cuda:N'.")
        if self._wanted.startswith("cuda") and int(self._wanted[5:] or 0) >= (count := _gpus()):
            raise CkptlabError(
                f"Device {self._wanted!r} was asked for, but torch sees {count} GPUs. Use 'auto' or 'cpu'."
            )

    def cast(self, data: NDArray[np.uint8], name: str, source: str, target: str) -> NDArray[np.uint8]:
        """The bytes of `name`'s elements in another dtype. A finite value never becomes infinite."""
        import torch

        self.name = self._wanted if self._wanted != "auto" else "cuda" if _gpus() else "cpu"
        values = torch.from_numpy(data).view(getattr(torch, source)).to(self.name)
        result = values.to(getattr(torch, target))
        in_range = all(bound.isfinite() for bound in torch.aminmax(result))
        if not in_range and (lost := result.isinf() & values.isfinite()).any():
            raise CkptlabError(
                f"{name!r} holds {values[lost].abs().max().item():.4g}, which overflows {target}. Use a wider dtype."
            )
        return result.cpu().view(torch.uint8).numpy()


def _gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
