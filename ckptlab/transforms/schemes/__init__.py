"""The arithmetic of each quantisation scheme. `decoded` makes a weight's values, in fp32, from its parts by role."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.view.expressions import Expression

Parts = Mapping[str, Expression]


def scaled(values: Any, scales: Any) -> Any:
    """Multiply in fp32. A scale in uint8 is the exponent of a power of two."""
    import torch

    if scales.dtype == torch.uint8:  # it has fp32's bias, but 0 stands for 2**-127
        scales = (scales.int() << 23).view(torch.float32).clamp_(min=2.0**-127)
    return values.float().mul_(scales.float())


def looked_up(codes: Any, first: Any, second: Any) -> Any:
    """Return two fp32 values for each byte of the last axis, from two tables with an entry for every byte."""
    import torch

    pairs = torch.stack([first, second], 1).view(torch.int64).view(-1)  # so that one look-up fetches both
    return pairs.index_select(0, codes.reshape(-1).int()).view(torch.float32).view(*codes.shape[:-1], -1)
