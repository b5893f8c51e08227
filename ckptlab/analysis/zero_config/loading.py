"""A config from a dict or a file. DeepSpeed reads its files as Hjson, which allows comments and trailing commas."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import hjson

from ckptlab.basics.units import some
from ckptlab.errors import CkptlabError, PathNotFoundError
from ckptlab.storage.files import File
from ckptlab.storage.folders import PathLike, locate


@runtime_checkable
class HasDict(Protocol):
    """Such as a `ZeroConfig`, or transformers' configs and TrainingArguments."""

    def to_dict(self) -> Mapping[str, Any]: ...


ConfigLike = Mapping[str, Any] | PathLike | HasDict


def load_config(dict_or_path: ConfigLike) -> dict[str, Any]:
    """A copy of the config, as plain dicts."""
    if isinstance(dict_or_path, Mapping):
        return _copy(dict_or_path)
    if isinstance(dict_or_path, HasDict):
        return _copy(dict_or_path.to_dict())
    if not isinstance(dict_or_path, str | os.PathLike) or not os.fspath(dict_or_path):
        raise CkptlabError(f"{dict_or_path!r} is not a config. Give a dict, or the path of a JSON file.")
    try:
        folder, file = locate(dict_or_path)
    except PathNotFoundError as error:
        raise PathNotFoundError(f"{dict_or_path} does not exist. Give a dict, or the path of a JSON file.") from error
    if file is None:
        raise CkptlabError(f"{folder} is a folder. Give a config file, or use ckptlab.open(folder).zero_config().")
    return _parse(file)


def _copy(value: Any) -> Any:
    return {key: _copy(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _parse(file: File) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [repr(key) for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise CkptlabError(f"{file} repeats the key {some(repeated)}, which DeepSpeed rejects. Keep one.", file)
        return dict(pairs)

    text = file.text().replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise CkptlabError(f"{file} is empty. Give a config file.", file)
    if text.lstrip().startswith("```"):
        raise CkptlabError(f"{file} is wrapped in Markdown's ``` lines, which DeepSpeed cannot read. Remove them.")
    try:
        config = hjson.loads(text, object_pairs_hook=without_repeats)
    except hjson.HjsonDecodeError as error:
        line = text.split("\n")[error.lineno - 1 : error.lineno]
        place = f"line {error.lineno}, {''.join(line).strip()[:80]!r}"
        raise CkptlabError(f"{file} does not parse at {place}: {error.msg}. Mend that line or one above.") from error
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise CkptlabError(f"{file} is neither JSON nor Hjson ({error}). Is it cut short?", file) from error
    if not isinstance(config, dict):
        raise CkptlabError(f"{file} does not hold a JSON object. Give a config file.", file)
    return config
