"""What a user can tell a reader that the files do not."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptlab.basics.options import COUNT, FLAG, TEXT, Kind, checked, is_list, kind, one_of, option, options_of
from ckptlab.basics.units import is_whole
from ckptlab.errors import HintError


def _dict_of(wanted: str, accepts: Callable[[Any], bool]) -> Kind:
    return kind(wanted, lambda v: isinstance(v, Mapping) and is_list([*v]) and all(map(accepts, v.values())), "json")


AXES = _dict_of("a dict from name to axis", lambda axis: axis is None or is_whole(axis, 0))
TIES = _dict_of("a dict from alias to name", lambda name: isinstance(name, str))
GROUPS = kind("a list of lists of names", lambda value: is_list(value, is_list), "json")


@dataclass(frozen=True)
class Hints:
    heads: int | None = option(COUNT, "The number of attention heads.", example="32")
    kv_heads: int | None = option(COUNT, "The number of key/value heads.", label="KV heads", example="8")
    vocab_size: int | None = option(COUNT, "The vocabulary without padding. Reading trims nothing.", example="32000")
    dp: int | None = option(COUNT, "The data-parallel degree.", label="dp", example="8")
    qkv_layout: str | None = option(one_of("per_head", "blocks"), "The order of a fused QKV.", label="QKV layout")
    gated: bool | None = option(FLAG, "Whether a fused MLP input holds a gate and an up projection.")
    split_axis: Mapping[str, int | None] | None = option(
        AXES, "`{name or glob: axis}` for tensor parallelism. Other names are replicated.", example='{"*.fc1.*": 0}'
    )
    optimizer_groups: Sequence[Sequence[str]] | None = option(
        GROUPS, "Lists of names in the optimizer's order, for state keyed by position.", example='[["w"], ["b"]]'
    )
    ties: Mapping[str, str] | None = option(TIES, "`{alias: name}` for ties that the files lose.", example='{"a": "b"}')
    weights_key: str | None = option(TEXT, "The key that holds the weights; a nested one with dots.", example="ema")
    keep_module: bool | None = option(FLAG, "Keep a `module.` that begins every name, as the model's own.")

    def axis_of(self, name: str) -> int | None:
        """Return the axis that `split_axis` gives a name, itself or by a glob pattern. None means replicated."""
        axes = self.split_axis or {}
        if name in axes:
            return axes[name]
        return next((axis for pattern, axis in axes.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def mentions_axis(self, name: str) -> bool:
        axes = self.split_axis or {}
        return name in axes or any(fnmatch.fnmatchcase(name, pattern) for pattern in axes)


def parse_hints(given: Mapping[str, Any] | None, source: object) -> Hints:
    if not isinstance(given, Mapping | None):
        raise HintError(f"The hints for {source} must be a dict, such as {{'heads': 32}}.", source)
    return Hints(**checked(options_of(Hints), given or {}, source, "hint"))
