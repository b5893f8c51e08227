"""From a URL to its store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.errors import CkptlabError
from ckptlab.storage.remote.faults import attempt
from ckptlab.storage.remote.store import Store
from ckptlab.storage.urls import protocol_of, without_secrets

PACKAGES = {"s3": "'ckptlab[s3]'", "hf": "'ckptlab[hub]'", "gs": "gcsfs", "abfs": "adlfs", "sftp": "paramiko"}
PACKAGES |= {"http": "aiohttp requests", "https": "aiohttp requests"}


def store_at(url: str, options: Mapping[str, Any] | None) -> Store:
    import fsspec

    if not isinstance(options, Mapping | None):
        raise CkptlabError(f"The storage_options of {without_secrets(url)} are no dict. Give its driver's arguments.")
    kind, given = Store, dict(options or {})
    drivers = [_driver(url, protocol) for protocol in re.findall(r"(?:^|::)(\w[\w+.-]*)://", url)]
    # Credentials that come from fsspec's own settings must be known too, to be kept out of messages.
    settings = fsspec.config.apply_config(drivers[0], given) if drivers and "::" not in url else given
    if protocol_of(url) == "s3" and "::" not in url:
        from ckptlab.storage.remote import s3

        kind, settings = s3.S3Store, s3.tuned(settings)
    fs, path = attempt(lambda: fsspec.core.url_to_fs(url, **settings), without_secrets(url), "opened", settings)
    return kind(fs, url, path.rstrip("/"), settings)


def _driver(url: str, protocol: str) -> type:
    import fsspec

    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        package = PACKAGES.get(protocol_of(f"{protocol}://"))
        advice = f"Run `pip install {package}`." if package else f"{error}."
        raise CkptlabError(f"{without_secrets(url)} needs a driver that is not installed. {advice}") from None
    except ValueError:
        raise CkptlabError(
            f"{without_secrets(url)} has the unknown protocol {protocol!r}. Check its spelling."
        ) from None
