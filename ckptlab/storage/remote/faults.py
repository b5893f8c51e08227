"""Calling a driver: passing faults are tried again, and the rest become errors that hold no credentials."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ckptlab.errors import ChangedError, CkptlabError, PathNotFoundError, StoreError
from ckptlab.storage.urls import without_secrets

T = TypeVar("T")
PAUSES = (0.1, 0.3, 1.0, 3.0, 8.0)  # seconds before each further try
HARMLESS_OPTIONS = re.compile(r"endpoint.*|region.*|host|project|profile|addressing_style|mode")
SECRET_VARIABLES = re.compile(r"(AWS|HF|AZURE|GOOGLE|FSSPEC)_.*(KEY|SECRET|TOKEN|PASS).*")
PASSING = re.compile("timeout|SlowDown|SHA256Mismatch|BadDigest", re.IGNORECASE)  # whatever their status
SHORTEST_SECRET = 4


class ShortReadError(ConnectionError):
    """A reply held other bytes than were asked for."""


def changed(name: object) -> StoreError:
    advice = "Wait for the save to end, then open it again."
    return ChangedError(f"{name} has changed since the checkpoint was opened. {advice}", name)


def scrubbed(text: str, options: Mapping[str, Any]) -> str:
    """Remove the secrets from a driver's words, which may repeat a key or a signed URL."""
    variables = [value for name, value in os.environ.items() if SECRET_VARIABLES.fullmatch(name)]
    for secret in sorted({*_secrets(options), *variables}, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return without_secrets(text)


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if not HARMLESS_OPTIONS.fullmatch(str(key))]
    if isinstance(value, list | tuple):
        yield from (secret for item in value for secret in _secrets(item))
    elif isinstance(value, str):
        yield value


def attempt(call: Callable[[], T], name: str, verb: str, options: Mapping[str, Any]) -> T:
    """Run `call`, and again after a passing fault. `name` and `verb` word the error: "s3://a cannot be read"."""
    pauses = iter(PAUSES)
    while True:
        try:
            return call()
        except CkptlabError:
            raise
        except Exception as error:
            ours, may_pass = _explained(error, name, verb, options)
        # Outside the handler, so that no traceback shows the driver's own error.
        if not may_pass or (pause := next(pauses, None)) is None:
            raise ours
        time.sleep(pause * random.uniform(0.5, 1))


def _explained(error: Exception, name: str, verb: str, options: Mapping[str, Any]) -> tuple[CkptlabError, bool]:
    """Our error for a driver's, and whether it may pass."""
    status, kind = _status(error), type(error).__name__
    cause = f"{name} cannot be {verb} ({kind}: {scrubbed(str(error), options)[:200]})."
    if status in (412, 416):
        return changed(name), False
    if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in kind:
        return CkptlabError(f"{cause} Access is denied: check the credentials and what they permit.", name), False
    # fsspec's HTTP driver reports any failure as a missing file, and keeps the real one as the cause.
    if status == 404 or (status is None and isinstance(error, FileNotFoundError) and not _lost_contact(error)):
        return PathNotFoundError(f"{name} does not exist. Check its spelling, or restore it.", name), False
    if status is None and isinstance(error, ValueError | TypeError | NotImplementedError):
        return StoreError(f"{cause} Check the URL and storage_options.", name), False
    may_pass = (
        status is None or status >= 500 or status in (408, 429) or bool(PASSING.search(f"{error} {error.__cause__}"))
    )
    return StoreError(f"{cause} Check the network and the store, and try again.", name), may_pass


def _lost_contact(error: Exception) -> bool:
    return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status, wherever botocore, aiohttp, httpx or gcsfs keeps it."""
    while error is not None and "Payload" not in type(error).__name__:  # aiohttp calls a reply that is cut a 400
        response = getattr(error, "response", None)
        reply = response.get("ResponseMetadata", {}) if isinstance(response, Mapping) else {}
        found = [reply.get("HTTPStatusCode"), getattr(response, "status_code", None)]
        for status in (*found, getattr(error, "status", None) or getattr(error, "code", None)):
            if isinstance(status, int) and 400 <= status < 600:
                return status
        error = error.__cause__
    return None
