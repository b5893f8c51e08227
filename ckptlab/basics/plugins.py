"""Finding the readers, families and transforms that installed packages register. Ours are registered the same way."""

from __future__ import annotations

import functools
import tomllib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ckptlab.errors import CkptlabError

CHECKOUT = Path(__file__).parents[2] / "pyproject.toml"


@functools.cache
def _entry_points() -> list[EntryPoint]:
    """List every entry point. In a checkout, ours are those of its own pyproject.toml, whatever was installed."""
    project = tomllib.loads(CHECKOUT.read_text()).get("project", {}) if CHECKOUT.exists() else {}
    groups = project["entry-points"] if project.get("name") == "ckptlab" else {}
    ours = [EntryPoint(name, value, group) for group, table in groups.items() for name, value in table.items()]
    every = entry_points()  # unlike `distributions`, it passes over a package that another of its name shadows
    installed = (one for group in every.groups if group.startswith("ckptlab.") for one in every.select(group=group))
    return list({*ours, *(one for one in installed if not (ours and one.module.startswith("ckptlab.")))})


@functools.cache
def registered(group: str, kind: type) -> tuple[Any, ...]:
    """Load what is registered under the entry point `group`. Each entry must be a `kind`."""
    found: list[Any] = []
    entries = (one for one in _entry_points() if one.group == group)
    for entry in sorted(entries, key=lambda one: (not one.module.startswith("ckptlab."), one.name)):
        try:
            if not isinstance(loaded := entry.load(), kind):
                raise TypeError(f"it is no {kind.__name__}")
        except Exception as error:
            advice = "Mend or uninstall the package that it belongs to."
            raise CkptlabError(f"The plugin {entry.value} of {group} cannot be loaded ({error!r}). {advice}") from error
        found.append(loaded)
    return tuple(found)
