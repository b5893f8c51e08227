"""Codes times their scales, which is how every quantised weight is decoded in the end."""

from __future__ import annotations

from typing import Any

from ckptlab.view.expressions import Expression, Map


def scaled(values: Any, scales: Any) -> Any:
    """Multiply in fp32. A scale in uint8 is the exponent of a power of two."""
    import torch

    if scales.dtype == torch.uint8:  # it has fp32's bias, but 0 stands for 2**-127
        scales = (scales.int() << 23).view(torch.float32).clamp_(min=2.0**-127)
    return values.float().mul_(scales.float())


def widened(codes: Expression) -> Expression:
    """Return codes of one byte as fp32."""
    return Map(codes.shape, "float32", as_fp32, inputs=(codes,))


def as_fp32(codes: Any) -> Any:
    """torch converts e4m3 one element at a time on a CPU. Shifted into an fp16, its bits are its value over 256."""
    import torch

    if codes.dtype != torch.float8_e4m3fn or codes.device.type != "cpu":
        return codes.float()
    signed = codes.view(torch.int8)
    if signed.amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF:  # a NaN, which the shift would make 480
        return codes.float()
    bits = signed.short().mul_(1 << 7).bitwise_and_(~0x4000)  # widening copied the sign into the exponent's top bit
    return bits.view(torch.float16).float().mul_(256)
