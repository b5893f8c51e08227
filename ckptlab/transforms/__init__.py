"""Transforms, each of which makes a view from a view. A merge applies every registered one, in order."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ckptlab.basics.options import Option, kind
from ckptlab.errors import UnknownNameError
from ckptlab.view.view import View

Options = Mapping[str, Any]
# The API opens what the user names, so a transform gets a view.
MODEL = kind("a path, a Hub id or an open checkpoint", lambda value: isinstance(value, View), metavar="PATH")


class Transform(NamedTuple):
    """`apply` gets the value of every option of the merge. It returns the view as it is if none asks for it."""

    apply: Callable[[View, Options], View]
    order: int  # dequantize is 5, select 10, LoRA 20, trim 30, convert 40, like 41, cast 50 and quantize 60
    options: tuple[Option, ...] = ()


def matching(path: str, names: Collection[str], option: str, patterns: Iterable[str] | None) -> set[str]:
    """Return the names that match any of the glob patterns. A pattern that matches nothing is refused."""
    found: set[str] = set()
    for pattern in patterns or ():
        if not (matched := {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}):
            advice = "A pattern covers a whole name, as '*.mlp.*' does."
            raise UnknownNameError(f"No name in {path} matches {option}={pattern!r}. {advice}", path, option)
        found |= matched
    return found
