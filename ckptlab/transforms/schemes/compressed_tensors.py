"""compressed-tensors' integers and FP8: (code - zero point) * scale, with codes of a byte each or packed in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptlab.core.regions import Shape
from ckptlab.core.shards import with_axis
from ckptlab.engine.scaling import scaled, widened
from ckptlab.errors import DamagedError
from ckptlab.models.schemes import PACKED, QuantisedWeight
from ckptlab.transforms.schemes import Parts
from ckptlab.view.expressions import Expression, Map, reshape
from ckptlab.view.tiles import Tiled, blockwise, tile_counts

WORD_BITS = 32


def decoded(weight: QuantisedWeight, parts: Parts, dtype: str) -> Expression:
    is_packed, block, counts = weight.scheme == PACKED, weight.block, tile_counts(weight.shape, weight.block)
    values = _unpacked(parts["codes"], weight.shape, weight.bits, -1) if is_packed else widened(parts["codes"])
    scales, zeros = reshape(parts["scales"], counts), parts.get("zeros")
    if zeros is not None:
        zeros = (
            _unpacked(zeros, counts, weight.bits, -2)
            if is_packed and zeros.dtype == "int32"
            else reshape(zeros, counts)
        )
    if (groups := parts.get("groups")) is not None:  # the columns were quantised in the order of their activations
        scales, zeros = _by_column(scales, groups), zeros and _by_column(zeros, groups)
        block = (*block[:-1], 1)
    if zeros is not None:
        values = blockwise(_shifted, values, zeros, block)
    return blockwise(scaled, values, scales, block, dtype)


def _shifted(values: Any, zeros: Any) -> Any:
    return values.sub_(zeros.float())


def _unpacked(words: Expression, shape: Shape, bits: int, axis: int) -> Expression:
    one, at = (1,) * len(shape), len(shape) + axis
    tiles = with_axis(one, at, WORD_BITS), with_axis(one, at, bits)  # 32 codes fill a whole number of words
    return Tiled(shape, "float32", Unpack(bits, axis), *tiles, inputs=(words,))


@dataclass(frozen=True)
class Unpack:
    """Reads signed codes from int32 words. They lie end to end from the lowest bit, each raised by half its range."""

    bits: int
    axis: int

    def __call__(self, words: Any) -> Any:
        import torch

        words = words.movedim(self.axis, -1)
        data, mask = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1), (1 << self.bits) - 1
        if 8 % self.bits == 0:
            codes = torch.stack([(data >> shift) & mask for shift in range(0, 8, self.bits)], -1).flatten(-2)
        else:  # a code may straddle two bytes
            starts = torch.arange(data.shape[-1] * 8 // self.bits, device=data.device) * self.bits
            pairs = data.int() | (data.roll(-1, -1).int() << 8)
            codes = (pairs[..., starts // 8] >> (starts % 8).int()) & mask
        return codes.float().sub_(1 << (self.bits - 1)).movedim(-1, self.axis)


def _by_column(per_group: Expression, groups: Expression) -> Expression:
    """Return, for every column, the scales or zero points of its group."""
    *outer, last = range(len(per_group.shape))
    shape, axes = (*per_group.shape[:-1], groups.numel), ((*outer, None), (last,))
    return Map(shape, "float32", OfGroups(groups.name), axes, inputs=(per_group, groups))


@dataclass(frozen=True)
class OfGroups:
    name: str

    def __call__(self, per_group: Any, groups: Any) -> Any:
        if groups.amin() < 0 or groups.amax() >= per_group.shape[-1]:
            raise DamagedError(f"{self.name!r} names a group that has no scale. Copy the model again from its origin.")
        return per_group.float()[..., groups.long()]
