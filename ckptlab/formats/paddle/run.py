"""What any Paddle checkpoint says of the run that wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.units import is_whole
from ckptlab.errors import HintError
from ckptlab.formats.common.reading import Reading
from ckptlab.formats.common.settings import STEP_KEYS, first_whole, model_facts
from ckptlab.formats.paddle.names import SCHEDULER
from ckptlab.formats.snapshot import Group, Training
from ckptlab.layout.families import PADDLE
from ckptlab.layout.model import ModelFacts
from ckptlab.layout.topology import MAX_RANKS
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import main_dtype
from ckptlab.storage.probes import values
from ckptlab.storage.tensors import StoredTensor

SCHEDULER_FILE = "scheduler.pdparams"
USUAL_BETAS = {"beta1_pow_acc": (0.9,), "beta2_pow_acc": (0.95, 0.98, 0.99, 0.999)}


def side_files(reading: Reading) -> dict[str, Any]:
    """What PaddleNLP's trainer leaves in a step's folder. A lone file has no claim to its neighbours."""
    if reading.file:
        return {}
    metadata = reading.side_files()
    if file := reading.folder.files.get(SCHEDULER_FILE):
        metadata["scheduler"] = plain(reading.load(file, "metadata", parse=paddle_save.load))
    return metadata


def note_number(metadata: dict[str, Any], name: str, tensor: StoredTensor) -> None:
    if name not in metadata and tensor.numel == 1 and "complex" not in tensor.dtype:
        metadata[name] = values(tensor).item()


def step_of(metadata: Mapping[str, Any]) -> int | None:
    """A scheduler may count epochs, so its count is the step only if Adam's powers of beta agree."""
    saved = first_whole([metadata, metadata.get("trainer_state")], STEP_KEYS)
    count: Any = fields(metadata.get(SCHEDULER)).get("last_epoch")
    if saved is not None or not is_whole(count, 0):
        return saved
    powers = ((metadata.get(name), beta) for name, betas in USUAL_BETAS.items() for beta in betas)
    updates = (math.log(power, beta) - 1 for power, beta in powers if isinstance(power, float) and 0 < power < 1)
    return count if any(abs(number - count) < 0.25 for number in updates) else None


def model_of(reading: Reading, metadata: Mapping[str, Any]) -> ModelFacts:
    return replace(model_facts(reading.hints, metadata.get("config")), family=PADDLE)


def training_of(reading: Reading, weights: Iterable[StoredTensor], **facts: Any) -> Training:
    """Paddle saves no parameter groups, so there are only the hint's."""
    dtype = main_dtype((weight.dtype, weight.numel) for weight in weights)
    groups = [Group(tuple(names), {}) for names in reading.hints.optimizer_groups or ()]
    return Training("paddle", dtype=dtype, groups=groups, **facts)


def sharding_degree(reading: Reading, found: int) -> int:
    """Nothing records the degree, so only the hint can tell that the last ranks' files are lost."""
    hinted = reading.hints.dp or found
    if not found <= hinted <= MAX_RANKS:
        raise HintError(f"The hint 'dp' is {hinted}, but {reading} has files of {found} sharding ranks. Leave it out.")
    return hinted
