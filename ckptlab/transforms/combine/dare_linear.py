"""The method `dare_linear`: each element of a delta survives by chance, and the survivors are scaled up to make up."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.transforms.combine.task_arithmetic import Sparsifier, TaskArithmetic, positions_in
from ckptlab.view.positioned import Box

# SplitMix64's constants, as signed numbers, since torch has no arithmetic on uint64. Products wrap on every device.
STEP = 0x9E37_79B9_7F4A_7C15 - 2**64
ROUNDS = ((30, 0xBF58_476D_1CE4_E5B9 - 2**64), (27, 0x94D0_49BB_1331_11EB - 2**64))


class DareLinear(TaskArithmetic):
    name = "dare_linear"
    defaults: Mapping[str, Any] = {"weights": None, "density": 1.0, "seed": 0, "normalize": False, "scale": 1.0}

    def sparsifiers(self, name: str, measured: Any) -> Sequence[Sparsifier]:
        seed, density = self.settings["seed"], self.settings["density"]
        return [RandomDrop(_key(seed, model, name), density) for model in range(len(self.weights)) if density < 1]


def _key(seed: int, model: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii((seed, model, name)).encode()).digest()[:8], "little", signed=True)


@dataclass(frozen=True)
class RandomDrop:
    """Drops elements by a hash of the key and their position, so the order of the tasks changes nothing."""

    key: int
    density: float

    def __call__(self, box: Box, delta: Any) -> None:
        draws = positions_in(box, delta.device).mul_(STEP).add_(self.key)
        for shift, factor in ROUNDS:  # SplitMix64's last step is left out, as it changes only low bits
            draws ^= (draws >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # `>>` copies the sign
            draws *= factor
        delta.mul_(draws.lt_(int(self.density * 2**64) - 2**63).to(delta.dtype)).mul_(1 / self.density)
