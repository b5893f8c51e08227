"""What any Paddle checkpoint says of the run that wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import is_whole
from ckptlab.core.index import Group, ModelFacts, Training
from ckptlab.core.topology import MAX_RANKS
from ckptlab.errors import HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.settings import STEP_KEYS, model_facts
from ckptlab.formats.paddle.claims import SCHEDULER_FILE
from ckptlab.formats.paddle.names import SCHEDULER
from ckptlab.models.conventions import PADDLE
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import main_dtype
from ckptlab.storage.probes import values
from ckptlab.storage.tensors import StoredTensor

USUAL_BETAS = {"beta1_pow_acc": (0.9,), "beta2_pow_acc": (0.95, 0.98, 0.99, 0.999)}


def side_files(builder: IndexBuilder) -> dict[str, Any]:
    """What PaddleNLP's trainer leaves in a step's folder. A lone file has no claim to its neighbours."""
    if builder.file:
        return {}
    metadata = builder.side_files()
    if file := builder.folder.files.get(SCHEDULER_FILE):
        metadata["scheduler"] = plain(builder.load(file, "metadata", parse=paddle_save.load))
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


def model_of(builder: IndexBuilder, metadata: Mapping[str, Any]) -> ModelFacts:
    return replace(model_facts(builder.hints, metadata.get("config")), convention=PADDLE.name)


def training_of(builder: IndexBuilder, weights: Iterable[StoredTensor], **facts: Any) -> Training:
    """Paddle saves no parameter groups, so there are only the hint's."""
    dtype = main_dtype((weight.dtype, weight.numel) for weight in weights)
    groups = [Group(tuple(names), {}) for names in builder.hints.optimizer_groups or ()]
    return Training("paddle", dtype=dtype, groups=groups, **facts)


def sharding_degree(builder: IndexBuilder, found: int) -> int:
    """Nothing records the degree, so only the hint can tell that the last ranks' files are lost."""
    hinted = builder.hints.dp or found
    if not found <= hinted <= MAX_RANKS:
        cause = f"The hint 'dp' is {hinted}, but {builder} has files of {found} sharding ranks"
        raise HintError(f"{cause}. Leave it out.", builder, "dp")
    return hinted
