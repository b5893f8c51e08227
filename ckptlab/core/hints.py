"""What a user can tell a reader that the files do not."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.basics.units import is_whole
from ckptlab.errors import HintError


@dataclass(frozen=True)
class Hints:
    heads: int | None = None
    kv_heads: int | None = None
    vocab_size: int | None = None
    dp: int | None = None
    qkv_layout: str | None = None
    gated: bool | None = None
    split_axis: Mapping[str, int | None] | None = None
    optimizer_groups: Sequence[Sequence[str]] | None = None
    ties: Mapping[str, str] | None = None
    weights_key: str | None = None

    def axis_of(self, name: str) -> int | None:
        """By `split_axis`, whose keys are names or glob patterns. None: replicated."""
        axes = self.split_axis or {}
        if name in axes:
            return axes[name]
        return next((axis for pattern, axis in axes.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def mentions_axis(self, name: str) -> bool:
        axes = self.split_axis or {}
        return name in axes or any(fnmatch.fnmatchcase(name, pattern) for pattern in axes)


def _is_mapping(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) and accepts(item) for key, item in value.items())


def _is_list(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("heads", "kv_heads", "vocab_size", "dp"), ("a positive whole number", lambda v: is_whole(v, 1))),
    "qkv_layout": ('"per_head" or "blocks"', lambda v: v in ("per_head", "blocks")),
    "gated": ("True or False", lambda v: isinstance(v, bool)),
    "split_axis": ("a dict from name to axis", lambda v: _is_mapping(v, lambda a: a is None or is_whole(a, 0))),
    "optimizer_groups": ("a list of lists of names", lambda v: _is_list(v, lambda names: _is_list(names, _is_text))),
    "ties": ("a dict from alias to name", lambda v: _is_mapping(v, _is_text)),
    "weights_key": ("the key that holds the weights", _is_text),
}


def parse_hints(given: Mapping[str, Any] | None, source: object) -> Hints:
    if not isinstance(given, Mapping | None):
        raise HintError(f"The hints for {source} must be a dict, such as {{'heads': 32}}.")
    for key, value in (given or {}).items():
        if key not in EXPECTED:
            close = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(key), EXPECTED, 1))
            raise HintError(f"Unknown hint {key!r} for {source}.{close} Use one of: {', '.join(EXPECTED)}.")
        wanted, accepts = EXPECTED[key]
        if value is not None and not accepts(value):
            raise HintError(f"The hint {key!r} for {source} is {value!r:.80}. Give {wanted}.")
    return Hints(**{key: int(v) if is_whole(v, 1) else v for key, v in (given or {}).items()})  # type: ignore[arg-type]
