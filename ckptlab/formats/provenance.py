"""The record of how an output was computed, as it is saved with the weights and read back.

It is JSON: {"version": 1, "steps": [{"method": ..., "sources": [...], "settings": {...}}, ...]}. It stands in the
header of each safetensors file. A torch.save file has no place for it, so there it is a file of its own.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.storage.containers.safetensors import OUR_KEY
from ckptlab.storage.urls import without_secrets
from ckptlab.view.view import Step

VERSION = 1
KEY = OUR_KEY  # in a checkpoint's `metadata` too
FILE_NAME = f"{KEY}.json"


def encoded(steps: Sequence[Step]) -> dict[str, str]:
    """Return the record as an entry of a safetensors header. With no steps there is no entry."""
    record = {"version": VERSION, "steps": [step._asdict() for step in steps]}
    return {KEY: json.dumps(_public(record))} if steps else {}


def _public(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def decoded(header: Mapping[str, str]) -> dict[str, Any]:
    """Return the record in a safetensors header as an entry of `metadata`, or nothing if the header has none."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        return {KEY: json.loads(header[KEY])}
    return {}


def described(metadata: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each step that a checkpoint's `metadata` records in a version that is known."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if metadata[KEY]["version"] == VERSION:
            return [_sentence(Step(**step)) for step in metadata[KEY]["steps"]]
    return []


def _sentence(step: Step) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in step.settings.items())
    return f"Made by {step.method}{f' ({settings})' if settings else ''} from {', '.join(step.sources)}"
