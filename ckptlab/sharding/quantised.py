"""Cutting quantised weights for tensor parallelism, so that each rank has the scales of its own codes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.models.quantised import activation_scales, quantised_weights
from ckptlab.models.schemes import QuantisedWeight


def with_scales(
    index: CheckpointIndex, cuts: Mapping[str, ShardSpec], shapes: Mapping[str, Shape]
) -> dict[str, ShardSpec]:
    """Return the cuts of the stored tensors. `cuts` has each quantised weight under its plain name."""
    found = {**cuts, **dict.fromkeys(activation_scales(index), REPLICATED)}
    for weight in quantised_weights(index).values():
        cut = cuts.get(weight.name)
        for role, name in weight.parts.items():
            if cut is None:
                found.pop(name, None)
            elif cut.axis is None or not _can_be_cut(weight, shapes):
                found[name] = REPLICATED
            else:  # a scale that spans the whole axis serves every rank
                found[name] = cut if role == "codes" or weight.block[cut.axis] < weight.shape[cut.axis] else REPLICATED
    return {name: cut for name, cut in found.items() if name in shapes}


def parted(
    index: CheckpointIndex, cuts: Mapping[str, ShardSpec], shapes: Mapping[str, Shape], tp: int
) -> Iterator[tuple[QuantisedWeight, str]]:
    """Yield each weight that `tp` ranks cannot share with its scales, and why. `cuts` is as for `with_scales`."""
    for weight in quantised_weights(index).values():
        if (cut := cuts.get(weight.name)) is None or (axis := cut.axis) is None or tp == 1:
            continue
        if not _can_be_cut(weight, shapes):
            yield weight, f"its {weight.scheme} codes cannot be cut"
        elif (block := weight.block[axis]) < weight.shape[axis] and not cut.fits(weight.shape, tp * block):
            yield weight, f"a cut of its {weight.shape[axis]:,} along axis {axis} would part a block of {block}"


def _can_be_cut(weight: QuantisedWeight, shapes: Mapping[str, Shape]) -> bool:
    """Tell whether its codes are one to an element, and its blocks lie in order."""
    is_unpacked = shapes.get(weight.codes) == weight.shape and len(weight.block) == len(weight.shape)
    return is_unpacked and not weight.damage and "groups" not in weight.parts
