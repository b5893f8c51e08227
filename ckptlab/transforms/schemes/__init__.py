"""The arithmetic of each quantisation scheme. `decoded` makes a weight's values, in fp32, from its parts by role."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.view.expressions import Expression

Parts = Mapping[str, Expression]


def looked_up(codes: Any, first: Any, second: Any) -> Any:
    """Return two fp32 values for each byte of the last axis, from two tables with an entry for every byte."""
    import torch

    pairs = torch.stack([first, second], 1).view(torch.int64).view(-1)  # so that one look-up fetches both
    return pairs.index_select(0, codes.reshape(-1).int()).view(torch.float32).view(*codes.shape[:-1], -1)
