"""Settings in YAML, read as plain data. No tag in a file builds an object."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from ckptlab.errors import DamagedError, damaged
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.files import File

MAX_YAML_BYTES = 2**20  # a run's settings have some tens of kB, and the parser is slow
MAX_MERGED_KEYS = 10_000
EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")  # YAML 1.1 takes 1e-5 for text


def load(file: File) -> dict[str, Any]:
    import yaml

    if file.size > MAX_YAML_BYTES:
        raise DamagedError(f"{file} is too large for a file of settings. Restore it from a copy.", file)
    with contextlib.suppress(DamagedError):
        return file.json()  # JSON may be indented with tabs, which YAML forbids
    with parsing(file, "valid YAML"):
        value = plain(yaml.load(file.text(), _loader()))  # `plain` bounds what aliases expand to
    if not isinstance(value, dict):
        raise damaged(file, "holds no settings")
    return value


def edited(text: str, changes: Mapping[str, Mapping[str, Any]]) -> bytes:
    """Return a document with new values for the keys that it has. `changes` go by a section's dotted path."""
    import yaml

    root = yaml.compose(text, yaml.SafeLoader)
    for section, values in changes.items():
        nodes = [root]
        for name in filter(None, section.split(".")):
            inner = (value for node in nodes for key, value in node.value if key.value == name)
            nodes = [node for node in inner if isinstance(node, yaml.MappingNode)]
        new = {key: yaml.compose(json.dumps(value), yaml.SafeLoader) for key, value in values.items()}
        for node in nodes:
            node.value = [(key, new.get(key.value, value)) for key, value in node.value]
    return yaml.serialize(root).encode()


@functools.cache
def _loader() -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: Any) -> None:
            super().flatten_mapping(node)
            if len(node.value) > MAX_MERGED_KEYS:  # merges of merges double at each level
                raise ValueError("a mapping has too many keys")

    Loader.add_multi_constructor("", lambda loader, tag, node: f"<{tag}>")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789"))
    return Loader
