"""FP8 codes with a scale for each block, as DeepSeek and Qwen publish them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptlab.core.regions import Shape
from ckptlab.engine.scaling import scaled, widened
from ckptlab.models.schemes import FP8_BLOCK, QuantisedWeight
from ckptlab.transforms.schemes import Parts
from ckptlab.view.expressions import Expression, reshape
from ckptlab.view.tiles import Tiled, blockwise, tile_counts

E4M3, LARGEST = "float8_e4m3fn", 448.0
FP32_MANTISSA = 23
LEAST_SCALE = 2.0**-126  # a GPU's kernels may read a smaller fp32 as 0


def decoded(weight: QuantisedWeight, parts: Parts, dtype: str) -> Expression:
    scales = reshape(parts["scales"], tile_counts(weight.shape, weight.block))
    return blockwise(scaled, widened(parts["codes"]), scales, weight.block, dtype)


@dataclass(frozen=True)
class Encoder:
    """Rounds a matrix, or a stack of matrices, to e4m3. Each block's largest magnitude becomes e4m3's largest."""

    block: Shape = FP8_BLOCK
    scale_dtype: str = "float32"
    scale_mantissa: int = FP32_MANTISSA  # the bits that a scale keeps; with none it is a power of two

    def encoded(self, weight: Expression) -> tuple[Expression, Expression]:
        """Return the codes and the scales."""
        block, one = (*[1] * (len(weight.shape) - 2), *self.block), (1,) * len(weight.shape)
        return (
            Tiled(weight.shape, E4M3, self._codes, block, block, inputs=(weight,)),
            Tiled(tile_counts(weight.shape, block), self.scale_dtype, self._scales, one, block, inputs=(weight,)),
        )

    def _blocks(self, weight: Any) -> Any:
        """Return the weight as [..., block row, row, block column, column]. Zeros fill the partial blocks."""
        import torch

        rows, columns = self.block
        padding = 0, -weight.shape[-1] % columns, 0, -weight.shape[-2] % rows
        padded = torch.nn.functional.pad(weight, padding) if any(padding) else weight
        return padded.unflatten(-2, (-1, rows)).unflatten(-1, (-1, columns))

    def _scales(self, weight: Any) -> Any:
        """Return the scales in fp32, rounded up to the bits that they keep. A block of zeros gets 1."""
        import torch

        blocks = self._blocks(weight.float())
        largest = blocks.amax(-3).maximum(-blocks.amin(-3)).amax(-1)
        # A GPU divides by a constant as a product with its inverse, so only a product gives the same bits everywhere.
        scales = (largest * (1 / LARGEST)).clamp_(min=LEAST_SCALE).masked_fill_(largest == 0, 1)
        dropped = (1 << (FP32_MANTISSA - self.scale_mantissa)) - 1
        return ((scales.view(torch.int32) + dropped) & ~dropped).view(torch.float32).where(scales.isfinite(), scales)

    def _codes(self, weight: Any) -> Any:
        import torch

        scales = self._scales(weight := weight.float())[..., None, :, None]
        codes = self._blocks(weight).div_(scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
        return codes.flatten(-2).flatten(-3, -2)
