"""Opening a model that an option names, as a path, a URL or a Hub id."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptlab.core.index import Assumption, CheckpointIndex, FaultsError
from ckptlab.errors import CkptlabError, StoreError, unless_unreadable
from ckptlab.formats import detect
from ckptlab.storage.folders import PathLike
from ckptlab.storage.remote.hub import HubModel

PREPROCESSORS = {"tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json"}


def read_model(given: PathLike, option: str, storage_options: Mapping[str, Any] | None = None) -> CheckpointIndex:
    """Read the headers of a model. Nothing is downloaded to the disk, and an error blames `option`.

    A Hub id is `org/name` or `org/name@revision`. It is read from the local cache if the model is whole there.
    """
    try:
        model = HubModel.named(given)
        return _from_hub(model, storage_options or {}) if model else _whole(given, storage_options)
    except CkptlabError as error:
        error.options, error.option = (option,), option
        raise


def _whole(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> CheckpointIndex:
    index = detect.read(path, None, None, storage_options)
    if index.faults:
        raise FaultsError(index.faults)
    return index


def _from_hub(model: HubModel, storage_options: Mapping[str, Any]) -> CheckpointIndex:
    cached = None
    if folder := model.cached():
        with unless_unreadable():  # it may hold only the config, or some of the shards
            cached = _whole(folder)
    if cached and any(entry.label in PREPROCESSORS for entry in cached.files):
        return cached
    try:
        url = model.url(storage_options)
    except StoreError:
        if cached is None:
            raise
        text = f"The Hub cannot be reached, so {model} is read from the cache, which has no tokenizer or processor."
        return replace(cached, assumptions=[*cached.assumptions, Assumption(text)])
    return _whole(url, storage_options)
