"""bitsandbytes' NF4 and FP4: codes of 4 bits into a saved table, the earlier in a byte's high half.

Blocks run on from row to row. Their scales may be nested, which means that they are quantised in their turn.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ckptlab.engine.scaling import scaled
from ckptlab.models.schemes import QuantisedWeight
from ckptlab.storage.dtypes import itemsize
from ckptlab.transforms.schemes import Parts, looked_up
from ckptlab.view.expressions import Expression, Map, permute, reshape
from ckptlab.view.tiles import Tiled, blockwise


def decoded(weight: QuantisedWeight, parts: Parts, dtype: str) -> Expression:
    codes, scales = reshape(parts["codes"], (parts["codes"].numel,)), parts["absmax"]
    shape, tile = (math.prod(weight.shape),), (2 * itemsize(codes.dtype),)
    values: Expression = Tiled(shape, "float32", _values, tile, (1,), inputs=(codes, parts["quant_map"]))
    if nested := weight.settings["nested"]:
        scales = Map(scales.shape, "float32", _entries, ((0,), (None,)), inputs=(scales, parts["nested_quant_map"]))
        scales = blockwise(ScaledAndRaised(nested["offset"]), scales, parts["nested_absmax"], (nested["block"],))
    values = blockwise(scaled, values, scales, weight.block, dtype)
    if weight.settings["transposed"]:
        return permute(reshape(values, weight.shape[::-1]), (1, 0))
    return reshape(values, weight.shape)


def _values(codes: Any, table: Any) -> Any:
    import torch

    return looked_up(codes.view(torch.uint8), table.float().repeat_interleave(16), table.float().repeat(16))


def _entries(codes: Any, table: Any) -> Any:
    return table.float()[codes.long()]


@dataclass(frozen=True)
class ScaledAndRaised:
    offset: float

    def __call__(self, values: Any, scales: Any) -> Any:
        return scaled(values, scales).add_(self.offset)
