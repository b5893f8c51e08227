"""Telling a URL from a local path, comparing URLs, and showing them without their credentials."""

from __future__ import annotations

import os
import re

SECRET_PARTS = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@|(?<=\S)\?[\w.-]+=[^\s'\"]*")  # user:password@ and ?query
LOCAL = re.compile(r"\A(file|local)://")
ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "local": "file"}


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and not LOCAL.match(path)


def local_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(LOCAL.sub("", path)))


def without_secrets(text: str) -> str:
    """Strip the URLs in `text` of their passwords and their queries, which may be signatures."""
    return SECRET_PARTS.sub("", text) if "://" in text else text


def protocol_of(url: str) -> str:
    """Return a URL's protocol: that of the last link, if it is a chain such as `simplecache::s3://bucket`."""
    protocol = url.rpartition("::")[2].rpartition("://")[0]
    return ALIASES.get(protocol, protocol)


def address(url: str) -> str:
    """Return one spelling for the place where a URL's bytes lie. A chain may end on the local disk."""
    path = without_secrets(url.rpartition("::")[2]).rpartition("://")[2]
    protocol = protocol_of(url)
    return os.path.abspath(path) if protocol in ("", "file") else f"{protocol}://{path.strip('/')}"
