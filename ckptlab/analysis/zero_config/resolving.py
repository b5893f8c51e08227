"""From a config to the value that each setting has in a run, as DeepSpeed gets there."""

from __future__ import annotations

import copy
import difflib
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ckptlab.analysis.zero_config.kinds import FractionError, is_auto
from ckptlab.analysis.zero_config.settings import RELEASE, REPLACEMENTS, SECTION, SETTINGS, Setting
from ckptlab.basics.findings import Finding
from ckptlab.errors import CkptlabError, CkptlabWarning

DEFAULT, GIVEN, UNFILLED, REJECTED = "default", "config", "auto, not filled", "rejected"
OLDER_RELEASES_ALLOW = ("unknown-key", "fraction")  # so a real run may have saved them
KNOWN_KEYS = {key: key for setting in SETTINGS for key in setting.spellings}
MEMBER_KEYS = {member.name: f"{one.name}.{member.name}" for one in SETTINGS for member in one.members}


class ResolvedSetting(NamedTuple):
    setting: Setting
    value: Any
    source: str


def zero_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each setting's value, by its name without `stage3_`. A section, such as `offload_param`, is a dict or None.

    Unknown keys are passed over, and "auto" is the default.
    """
    resolution = Resolution(config)
    for finding in resolution.findings:
        if finding.severity == "error" and finding.code not in OLDER_RELEASES_ALLOW:
            raise CkptlabError(f"DeepSpeed would reject this config: {finding.message}")
        if finding.code == "misplaced":
            warnings.warn(finding.message, CkptlabWarning, stacklevel=2)
    return resolution.values


class Resolution:
    """`entries` go by dotted name. A value that is rejected is a finding, and the default stands in for it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.entries: dict[str, ResolvedSetting] = {}
        self.findings: list[Finding] = []
        self.values = self._read(self._section(config), SETTINGS, "")
        for name, message in _clashes(self.values):  # DeepSpeed checks these before it replaces old keys
            self._note("error", "clash", name, message)
        for setting in SETTINGS:
            if setting.name in REPLACEMENTS:
                self._replace(setting.name, REPLACEMENTS[setting.name])
        if self.values["overlap_comm"] is None:
            self._set("overlap_comm", self.values["stage"] == 3, "follows the stage")

    def is_given(self, name: str) -> bool:
        return self.entries[name].source not in (DEFAULT, UNFILLED, "follows the stage")

    def _note(self, severity: Literal["error", "warning", "info"], code: str, name: str, message: str) -> None:
        self.findings.append(Finding(severity, code, message, name))

    def _set(self, name: str, value: Any, source: str) -> None:
        self.values[name] = value
        self.entries[name] = self.entries[name]._replace(value=value, source=source)

    def _section(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        section = config.get(SECTION, {})
        strays = [key for key in config if key in KNOWN_KEYS]
        strays += [] if SECTION in config else difflib.get_close_matches(SECTION, list(map(str, config)), 1, 0.75)
        for key in strays:
            message = f"DeepSpeed ignores {key!r} at the top of a config. ZeRO's settings belong inside {SECTION!r}."
            self._note("warning", "misplaced", key, message)
        if isinstance(section, bool):
            message = f'{SECTION} as true or false is an old form. Write {{"stage": {int(section)}}}.'
            self._note("warning", "deprecated", SECTION, message)
            sized = section and "allgather_size" in config
            return {"stage": int(section)} | ({"allgather_bucket_size": config["allgather_size"]} if sized else {})
        if not isinstance(section, Mapping):
            message = f'{SECTION} is {reprlib.repr(section)}. It must be a section, such as {{"stage": 2}}.'
            self._note("error", "bad-value", SECTION, message)
            return {}
        return section

    def _read(self, given: Mapping[str, Any], settings: tuple[Setting, ...], prefix: str) -> dict[str, Any]:
        known = {key: prefix + key for setting in settings for key in setting.spellings}
        for key in [key for key in given if key not in known]:
            elsewhere = KNOWN_KEYS if prefix else MEMBER_KEYS
            message = f"{prefix}{key} is not a setting of {RELEASE}. {_advice(str(key), elsewhere | known)}"
            # DeepSpeed drops whatever says "auto" before it looks at the key.
            self._note("warning" if is_auto(given[key]) else "error", "unknown-key", f"{prefix}{key}", message)
        return {setting.name: self._value(given, setting, prefix) for setting in settings}

    def _value(self, given: Mapping[str, Any], setting: Setting, prefix: str) -> Any:
        name = prefix + setting.name
        keys = [key for key in setting.spellings if key in given and not is_auto(given[key])]
        value = copy.copy(setting.default)
        source = UNFILLED if any(key in given for key in setting.spellings) and not is_auto(value) else DEFAULT
        if keys:
            value, source = self._convert(setting, prefix, keys[0], given[keys[0]])
        if keys[1:]:
            self._note("error", "clash", name, f"{' and '.join(keys)} are one setting. Keep one of them.")
        if keys and setting.dropped:
            message = f"{name} is read as in DeepSpeed 0.16. {RELEASE} has dropped it, and refuses to start with it."
            self._note("warning", "dropped", name, message)
        self.entries[name] = ResolvedSetting(setting, value, source)
        return self._read(value, setting.members, f"{name}.") if setting.members and value is not None else value

    def _convert(self, setting: Setting, prefix: str, key: str, raw: Any) -> tuple[Any, str]:
        try:
            return setting.kind(raw), GIVEN if key == setting.name else f"{GIVEN}, as {key}"
        except ValueError as error:
            fraction = isinstance(error, FractionError)
            message = f"{prefix}{key} is {reprlib.repr(raw)}. It must be {error}."
            self._note("error", "fraction" if fraction else "bad-value", prefix + setting.name, message)
            return int(raw) if fraction else copy.copy(setting.default), REJECTED

    def _replace(self, old: str, new: str) -> None:
        value = self.values.pop(old)
        if not self.is_given(old):
            return
        self._note("warning", "deprecated", old, f"{old} is deprecated. Use {new}.")
        members, source = self.entries[new].setting.members, f"{GIVEN}, as {old}"
        if self.is_given(new):
            self._note("error", "clash", old, f"{old} and {new}, which replaces it, are both set. Remove {old}.")
        elif members and value:
            self._set(new, self._read({"device": "cpu"}, members, f"{new}."), source)
            self.entries[f"{new}.device"] = self.entries[f"{new}.device"]._replace(source=source)
        else:
            self._set(new, None if members else value, source)


def _advice(key: str, places: Mapping[str, str]) -> str:
    nearest = difflib.get_close_matches(key.lower(), list(places), 1)
    return f"Did you mean {places[nearest[0]]}?" if nearest else "Remove it."


def _clashes(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Values that are legal alone and not together."""
    stage, offload = values["stage"], values["offload_optimizer"] or {}
    partial = offload.get("ratio", 1) < 1
    if not values["compute_grad_norm"] and stage not in (1, 2):
        yield "compute_grad_norm", f"compute_grad_norm can be false only at stages 1 and 2, and the stage is {stage}."
    if partial and stage != 3:
        yield "offload_optimizer.ratio", f"offload_optimizer.ratio under 1 needs stage 3, and the stage is {stage}."
    needs = {
        "stage 3": stage == 3,
        "offload_optimizer.device to be cpu or nvme": offload.get("device") in ("cpu", "nvme"),
        "offload_optimizer.ratio to be 1": not partial,
        "offload_optimizer.super_offload to be false": not offload.get("super_offload"),
        "zenflow to be left out": values["zenflow"] is None,
    }
    if values["reflow"] is not None:
        yield from (("reflow", f"reflow needs {need}.") for need, met in needs.items() if not met)
