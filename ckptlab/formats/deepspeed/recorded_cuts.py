"""What `universal_checkpoint_info` records of how tensors are cut: lists of patterns, and AutoTP's affine map."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptlab.core.regions import Shape, dense_strides
from ckptlab.core.shards import REPLICATED, Block, Shard, ShardSpec
from ckptlab.errors import NO_PATH, UnsupportedError
from ckptlab.formats.common.cuts import Recorded
from ckptlab.models.splits import convention_of
from ckptlab.storage.containers.unpickling import fields

AFFINE_MAP_VERSION = 1
MAX_REPEATS = 4
PATTERN_CUTS = {
    "tp_replicated_parameter_patterns": REPLICATED,
    "parameter_to_average_patterns": REPLICATED,
    "parameter_with_2_sub_params_cat_dim_0": ShardSpec(0, (1, 1)),
    "parameter_with_row_parallelism_patterns": ShardSpec(1),
    "vocabulary_parameter_patterns": ShardSpec(0),
}


def _compiled(patterns: Iterable[str] | None) -> list[re.Pattern[str]]:
    patterns = list(patterns or ())
    for pattern in patterns:  # repeats of groups, or many repeats, can make matching take for ever
        unescaped = re.sub(r"\\.", "x", pattern)
        if (
            re.search(r"\)[*+{]", unescaped)
            or sum(map(unescaped.count, "*+{?")) > MAX_REPEATS
            or unescaped.count("(") > MAX_REPEATS
        ):
            cause = f"its saved pattern {pattern[:60]!r} is too intricate to try"
            raise UnsupportedError(f"{cause}. Convert it with DeepSpeed.", NO_PATH)
    try:
        return [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise ValueError(f"a saved pattern is malformed: {error}") from error


def recorded_cuts(info: Mapping[str, Any], shapes: Mapping[str, Sequence[Shape]], ties: Mapping[str, str]) -> Recorded:
    find_convention, aliases = functools.cache(lambda: convention_of(shapes)), dict[str, list[str]]()
    for alias, owner in ties.items():
        aliases.setdefault(owner, []).append(alias)
    affine = fields(info.get("affine_map"))
    if affine.get("version", AFFINE_MAP_VERSION) != AFFINE_MAP_VERSION:
        raise UnsupportedError(f"its affine map is of version {affine['version']}. Convert it with DeepSpeed.", NO_PATH)
    maps = list(zip(_compiled(affine.get("params")), fields(affine.get("params")).values(), strict=True))
    lists = [(_compiled(info.get(key)), cut) for key, cut in PATTERN_CUTS.items()]
    unread = _compiled(info.get("autotp_unsupported_parameter_patterns"))
    unread += _compiled(p for entry in info.get("parameter_with_sub_params") or () for p in entry["patterns"])

    def listed(patterns: Iterable[re.Pattern[str]], name: str) -> bool:
        return any(pattern.match(one) for pattern in patterns for one in (name, *aliases.get(name, ())))

    def recorded(name: str) -> ShardSpec | list[Shard] | None:
        if entry := next((entry for pattern, entry in maps if pattern.match(name)), None):
            return _affine_shards(name, entry)
        if listed(unread, name):
            raise UnsupportedError(f"{name!r} is cut as no affine map can say. Convert it with DeepSpeed.", NO_PATH)
        cut = next((cut for patterns, cut in lists if listed(patterns, name)), None)
        if cut is None and "tp_replicated_parameter_patterns" in info:
            # The lists leave out what is cut on axis 0; but also whatever their author forgot.
            rule = (convention := find_convention()).rule(name)
            return (
                ShardSpec(0) if rule and rule.style in ("column", "vocabulary") and not convention.output_axis else None
            )
        return cut

    return recorded


def _affine_shards(name: str, entry: Mapping[str, Any]) -> list[Shard]:
    whole, shards = tuple(entry["logical_shape"]), []
    for rank, saved in sorted((int(rank), saved) for rank, saved in entry["ranks"].items()):
        shape = tuple(saved["shard_shape"])
        blocks = [
            Block(
                _corner(name, piece, "source", whole),
                tuple(piece["shape"]),
                _corner(name, piece, "dest", shape),
                repeated=rank != min(piece["locations"]),
            )
            for piece in saved["pieces"]
            if all(piece["shape"])
        ]
        shards.append(Shard(whole, shape, tuple(blocks)))
    return shards


def _corner(name: str, piece: Mapping[str, Any], side: str, shape: Shape) -> Shape:
    offset, strides = piece[side]
    if tuple(strides) != dense_strides(shape) or piece.get("scale", 1) != 1:
        cause = f"AutoTP saved {name!r} scaled or rearranged, which is not read"
        raise UnsupportedError(f"{cause}. Convert it with ds_to_universal first.", NO_PATH)
    return tuple(offset // stride % size for stride, size in zip(strides, shape, strict=True))
