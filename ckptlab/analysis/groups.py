"""The optimizer's parameter groups, as a dataframe."""

from __future__ import annotations

import math

import pandas as pd

from ckptlab.analysis.frames import nullable
from ckptlab.core.index import CheckpointIndex

RATES = ("lr", "weight_decay")


def optimizer_groups(index: CheckpointIndex) -> pd.DataFrame:
    """Return a row per parameter group. Each further setting has a column of its own."""
    table, groups = index.table, index.training.groups
    numels = {info.name: info.numel for info in table.tensors}
    owners = [{table.ties.get(name, name) for name in group.names} for group in groups]
    counts = [
        sum(numels.get(name, 0) for name in names) if names else group.parameters
        for names, group in zip(owners, groups, strict=True)
    ]
    rates = {key: [group.settings.get(key) for group in groups] for key in RATES}
    columns = {
        "group": range(len(groups)),
        **{key: [float(v) if isinstance(v, int | float) else math.nan for v in rates[key]] for key in RATES},
        "parameters": nullable(counts),
        "names": [list(group.names) for group in groups],
    }
    for key in dict.fromkeys(key for group in groups for key in group.settings if key not in RATES):
        columns[f"setting_{key}" if key in columns else key] = [group.settings.get(key) for group in groups]
    return pd.DataFrame(columns)
