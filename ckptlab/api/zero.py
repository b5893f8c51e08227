"""The DeepSpeed config that users hold."""

from __future__ import annotations

import copy
import json
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptlab.analysis.zero_config import auto, explaining
from ckptlab.analysis.zero_config.loading import ConfigLike, load_config
from ckptlab.analysis.zero_config.resolving import DEFAULT, Resolution
from ckptlab.basics.display import Described, Description
from ckptlab.basics.findings import SEVERITIES
from ckptlab.storage.urls import without_secrets

if TYPE_CHECKING:
    import pandas as pd


def zero_config(
    dict_or_path: ConfigLike, model: ConfigLike | None = None, trainer: ConfigLike | None = None
) -> ZeroConfig:
    """What a DeepSpeed config's `zero_optimization` section comes to, and what is wrong with it.

    "auto" values are filled from `model`, its config.json, and from `trainer`: the Trainer's arguments, or
    ModelScope's configuration.json. Each is a dict or a path.
    """
    file = without_secrets(os.fspath(dict_or_path)) if isinstance(dict_or_path, str | os.PathLike) else None
    return ZeroConfig(
        load_config(dict_or_path), file, *(None if s is None else load_config(s) for s in (model, trainer))
    )


class ZeroConfig(Described):
    """ZeRO's settings. Made by `ckptlab.zero_config` and `Checkpoint.zero_config`."""

    def __init__(
        self,
        config: dict[str, Any],
        path: str | None,
        model: auto.Settings | None = None,
        trainer: auto.Settings | None = None,
    ) -> None:
        filling = auto.fill(config, model, trainer)
        resolution = Resolution(config)
        found = [*resolution.findings, *explaining.idle_settings(resolution), *filling.findings]
        self._config, self._path = config, path
        self._rows = list(explaining.rows(resolution, filling.origins))
        self._findings = sorted((one._replace(file=path) for one in found), key=lambda one: SEVERITIES.index(one[0]))

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per setting: setting, value, default, source, meaning."""
        from ckptlab.analysis.frames import TEXT, frame_of

        dtypes = dict.fromkeys(explaining.Row._fields, TEXT) | {"value": object, "default": object}
        return frame_of(copy.deepcopy(self._rows), dtypes)

    def check(self) -> pd.DataFrame:
        """A row per finding. With an `error`, DeepSpeed or the trainer would not start."""
        from ckptlab.analysis import frames

        return frames.findings(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """The whole config, with "auto" filled where it could be."""
        return load_config(self._config)

    def _description(self) -> Description:
        shown = [row for row in self._rows if row.source != DEFAULT or row.setting == "stage"]
        facts = {row.setting: f"{_spelt(row.value)} ({row.source})" for row in shown}
        notes = [f"{len(self._rows) - len(shown)} more have their defaults; .table explains them all."]
        notes += [f"{finding.severity}: {finding.message}" for finding in self._findings]
        return "ZeRO settings" + (f" of {self._path}" if self._path else ""), facts, notes


def _spelt(value: Any) -> str:
    return f"{value:,}" if type(value) is int else json.dumps(value, default=str, ensure_ascii=False)
