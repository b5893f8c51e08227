"""Parameters that ZeRO-3 keeps in fp32 beside 16-bit ones. They leave their place in a group, and go to its end."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.formats.deepspeed.job import zero_section
from ckptlab.sharding.zero import by_precision
from ckptlab.storage.containers.unpickling import fields

SETTING = "keep_in_fp32_modules"  # in the config's `data_types`


def restored_order(index: CheckpointIndex, group: Sequence[str], fp32: Collection[str]) -> list[str] | None:
    """Return a saved group's names in the order that the optimizer was given, or None if nothing shows it.

    Stage 3 does not save where the fp32 parameters stood. The hint says it; and the Trainer follows the model.
    """
    runs = by_precision(group, fp32)
    if len(runs) < 2 or runs[0] + runs[1] != list(group):
        return list(group)  # it was never split
    given = [name for hinted in index.hints.optimizer_groups or () for name in hinted]
    if not given and "log_history" in fields(index.metadata.get("trainer_state")):
        given = list(index.table.by_name)
    members = set(group)
    order = [name for name in dict.fromkeys(map(index.table.owner, given)) if name in members]
    return order if by_precision(order, fp32) == runs else None


def ruled_out(config: Mapping[str, Any]) -> bool:
    """Say whether this config of a lower stage would keep no parameter in fp32 at stage 3, whatever the model asks.

    A list of patterns replaces the model's own, and below stage 3 DeepSpeed refuses one that names a parameter.
    """
    offloads = fields(zero_section(config).get("offload_param")).get("device") in ("cpu", "nvme")
    return offloads or isinstance(fields(config.get("data_types")).get(SETTING), list)
