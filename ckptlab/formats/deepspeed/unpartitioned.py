"""Optimizer state without ZeRO: inside the model-states file, and keyed by position."""

from __future__ import annotations

from typing import Any

from ckptlab.formats.common.positional import OptimizerState, is_optimizer
from ckptlab.storage.containers.unpickling import fields

SHAPED_MASTERS, FUSED_MASTERS = "fp32_groups", "fp32_groups_flat"


def plain_optimizer(state_dict: Any) -> OptimizerState | None:
    """Parse a stage-0 optimizer: torch's own, or a 16-bit wrapper whose masters are shaped, or flat as FusedAdam's."""
    saved = fields(state_dict)
    if is_optimizer(saved):
        return OptimizerState.parse(saved)
    if not is_optimizer(inner := saved.get("optimizer_state_dict")):
        return None
    if FUSED_MASTERS in saved:
        return OptimizerState.parse(inner, [[flat] for flat in saved[FUSED_MASTERS]], flat=True)
    return OptimizerState.parse(inner, saved.get(SHAPED_MASTERS, ()))
