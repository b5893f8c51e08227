"""MXFP4: floats of 4 bits, the earlier in a byte's low half, and a power of two for each 32 of them."""

from __future__ import annotations

from typing import Any

from ckptlab.engine.scaling import scaled
from ckptlab.models.schemes import MX_GROUP, QuantisedWeight
from ckptlab.transforms.schemes import Parts, looked_up
from ckptlab.view.expressions import Expression, permute, reshape
from ckptlab.view.tiles import Tiled, blockwise, tile_counts

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


def decoded(weight: QuantisedWeight, parts: Parts, dtype: str) -> Expression:
    codes, shape, is_transposed = parts["codes"], weight.shape, weight.settings.get("transposed")
    if is_transposed:
        shape = shape[0], shape[2], shape[1]
    is_grouped = len(codes.shape) > len(shape)  # gpt-oss gives each group's 16 bytes an axis of their own
    one = (1,) * len(shape)
    tile = (*one[1:], MX_GROUP if is_grouped else 2)
    units = Tiled(shape, "float32", _groups if is_grouped else _values, tile, one, inputs=(codes,))
    values = blockwise(scaled, units, reshape(parts["scales"], tile_counts(shape, weight.block)), weight.block, dtype)
    return permute(values, (0, 2, 1)) if is_transposed else values


def _values(codes: Any) -> Any:
    import torch

    table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)
    return looked_up(codes, table.repeat(16), table.repeat_interleave(16))


def _groups(codes: Any) -> Any:
    return _values(codes).flatten(-2)
