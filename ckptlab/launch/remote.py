"""What the notebook's kernel needs to reach a URL. It goes by the environment, as a notebook is a file to share."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ckptlab.errors import CkptlabError
from ckptlab.storage.urls import is_url, without_secrets

URL_VARIABLE = "CKPTLAB_URL"  # holds a URL that has a password or a signature in it


def environment_for(source: str | None, storage_options: Mapping[str, Any] | None) -> dict[str, str]:
    """Return this process's environment, with the options as fsspec's defaults for the protocol of `source`."""
    environment = dict(os.environ)
    if source and without_secrets(source) != source:
        environment[URL_VARIABLE] = source
    if not storage_options:
        return environment
    if source is None or not is_url(source) or "::" in source:
        raise CkptlabError("Storage options are for one protocol. Give a URL with them, such as s3://bucket/run.")
    import fsspec

    system = fsspec.get_filesystem_class(source.partition("://")[0])
    try:
        options = json.dumps(fsspec.config.apply_config(system, dict(storage_options)))
    except TypeError as error:
        raise CkptlabError(f"The storage options cannot go to the notebook: {error}. Give plain values.") from error
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    names = [f"FSSPEC_{protocol.upper()}" for protocol in protocols]
    # FSSPEC_S3_KEY would outrank what was given. `options` has its value, if that is still wanted.
    outranking = tuple(f"{name}_" for name in names)
    kept = {name: value for name, value in environment.items() if not name.startswith(outranking)}
    return kept | dict.fromkeys(names, options)
