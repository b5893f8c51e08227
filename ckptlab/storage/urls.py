"""Telling a URL from a local path, and showing it without its credentials."""

from __future__ import annotations

import re

SECRET_PARTS = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@|(?<=\S)\?[\w.-]+=[^\s'\"]*")  # user:password@ and ?query


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path.removeprefix("file://")


def without_secrets(text: str) -> str:
    """`text`, whose URLs have lost their passwords and their queries, which may be signatures."""
    return SECRET_PARTS.sub("", text) if "://" in text else text
