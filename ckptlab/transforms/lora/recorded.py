"""Finding the base that an adapter's config names."""

from __future__ import annotations

import os
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.formats.named_model import read_model
from ckptlab.models.adapters import Adapter
from ckptlab.storage.remote.hub import HubModel
from ckptlab.storage.urls import is_url
from ckptlab.view.view import View


def recorded_base(adapter: Adapter) -> View:
    """Open the folder or the Hub model in `base_model_name_or_path`. A file must not make us follow a URL."""
    name, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    lacks, advice = f"{adapter.path} holds adapters without their base model", "Give its path as base, or its Hub id."
    if not isinstance(name, str) or not name:
        raise CkptlabError(f"{lacks}. {advice}", adapter.path, "base")
    if (found := _folder(name, adapter.path)) is None:
        found = f"{name}@{revision}" if revision else name
        if not HubModel.named(found):
            cause = f"{lacks}, and names it as {name!r:.200}, which is no folder on this machine"
            raise CkptlabError(f"{cause}. {advice}", adapter.path, "base")
    try:
        base = View.of(read_model(found, "base"))
    except CkptlabError as error:
        raise CkptlabError(f"{lacks}, and names it as {name!r}. {error} {advice}", adapter.path, "base") from error
    return base.assuming(
        [f"The base is {found}, as the adapter's config names it, and is as it was in training. Otherwise give base."]
    )


def _folder(name: str, adapter: str) -> str | None:
    """Return the model folder of this name. A relative one is sought here, and then above the adapter."""
    above = [] if is_url(adapter) else Path(adapter).absolute().parents
    places = (os.path.normpath(os.path.join(folder, name)) for folder in (Path.cwd(), *above))
    return next((place for place in places if os.path.isfile(os.path.join(place, "config.json"))), None)
