"""A resolved config for people: the table's rows, and settings that do nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptlab.analysis.zero_config.resolving import GIVEN, Resolution
from ckptlab.analysis.zero_config.settings import RELEASE, REPLACEMENTS, SECTION
from ckptlab.basics.findings import Finding


class Row(NamedTuple):
    setting: str
    value: Any
    default: Any
    source: str
    meaning: str


def rows(resolution: Resolution, origins: Mapping[str, str]) -> Iterator[Row]:
    """Yield a row per setting. A section in use gives way to its members, and a replaced key to its replacement."""
    order = {name: position for position, name in enumerate(resolution.values)}
    names = [name for name in resolution.entries if name not in REPLACEMENTS]
    for name in sorted(names, key=lambda name: order[name.partition(".")[0]]):
        setting, value, source = resolution.entries[name]
        if setting.members and value is not None:
            continue
        if source.startswith(GIVEN) and "." not in name:
            source = next((origins[key] for one in setting.spellings if (key := f"{SECTION}.{one}") in origins), source)
        default = resolution.values["stage"] == 3 if name == "overlap_comm" else setting.default
        yield Row(name, value, default, source, setting.meaning + f" Dropped from {RELEASE}." * setting.dropped)


def idle_settings(resolution: Resolution) -> Iterator[Finding]:
    stage = resolution.values["stage"]
    if stage and resolution.values["legacy_stage1"]:
        message = f"{RELEASE} reads legacy_stage1, and then stops when it builds the optimizer. Remove it."
        yield Finding("warning", "dropped", message, "legacy_stage1")
    if any(finding.name == "stage" for finding in resolution.findings):
        return  # the stage that was meant is not known
    for name, (setting, value, _) in resolution.entries.items():
        if stage in setting.stages or not resolution.is_given(name):
            continue
        stages = " or ".join(map(str, setting.stages))
        where = f"at stage {stage}: it needs stage {stages}" if stages else f"in {RELEASE}"
        harmless = value == setting.default or (isinstance(value, Mapping) and value.get("device") == "none")
        yield Finding("info" if harmless else "warning", "no-effect", f"{name} does nothing {where}.", name)
