"""What `universal_checkpoint_info` records of how tensors are cut."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.errors import UnsupportedError
from ckptlab.formats.cuts import Recorded
from ckptlab.layout.families import family_of
from ckptlab.layout.regions import Shape
from ckptlab.layout.shards import REPLICATED, Cut

PATTERN_CUTS = {
    "tp_replicated_parameter_patterns": REPLICATED,
    "parameter_to_average_patterns": REPLICATED,
    "parameter_with_2_sub_params_cat_dim_0": Cut(0, (1, 1)),
    "parameter_with_row_parallelism_patterns": Cut(1),
    "vocabulary_parameter_patterns": Cut(0),
}


def recorded_cuts(info: Mapping[str, Any], shapes: Mapping[str, Sequence[Shape]], ties: Mapping[str, str]) -> Recorded:
    family, aliases = family_of(shapes), dict[str, list[str]]()
    for alias, owner in ties.items():
        aliases.setdefault(owner, []).append(alias)

    def listed(patterns: Any, name: str) -> bool:
        return any(re.match(pattern, one) for pattern in patterns or () for one in (name, *aliases.get(name, ())))

    def recorded(name: str) -> Cut | None:
        if any(listed(entry.get("patterns"), name) for entry in info.get("parameter_with_sub_params") or ()):
            raise UnsupportedError(f"{name!r} is cut into sub-parameters, which are not read.")
        cut = next((cut for key, cut in PATTERN_CUTS.items() if listed(info.get(key), name)), None)
        if cut is None and "tp_replicated_parameter_patterns" in info:
            # The lists leave out what is cut on axis 0; but also whatever their author forgot.
            rule = family.rule(name)
            return Cut(0) if rule and rule.style in ("column", "vocabulary") and not family.output_axis else None
        return cut

    return recorded
