"""Declaring options. An option's validation, its flag and its row in the manual all come from one declaration."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ckptlab.basics.units import is_whole, parse_bytes
from ckptlab.errors import CkptlabError


class Kind(NamedTuple):
    """The values that an option takes."""

    wanted: str  # completes "Give ..."
    clean: Callable[[Any], Any]  # returns a value in its usual form, or raises ValueError or TypeError
    argument: Mapping[str, Any] = {}  # for argparse's add_argument


class Option(NamedTuple):
    name: str
    kind: Kind
    help: str  # a sentence or two, in Markdown
    default: Any = None
    flag: str | None = None  # where it is not the name with hyphens


def checked(declared: Iterable[Option], given: Mapping[str, Any], file: object) -> dict[str, Any]:
    """Return the value of every declared option, cleaned. One that is left out, or is None, has its default."""
    options = {option.name: option for option in declared}
    for name in given.keys() - options.keys():
        close = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(str(name), options, 1))
        raise CkptlabError(f"Unknown option {name!r} for {file}.{close} Use one of: {', '.join(options)}.", file)
    values = {}
    for name, option in options.items():
        try:
            values[name] = option.default if given.get(name) is None else option.kind.clean(given[name])
        except (TypeError, ValueError) as error:
            cause = f"{given[name]!r:.200}" + f" ({error})" * bool(str(error))
            raise CkptlabError(
                f"The option {name} for {file} is {cause}. Give {option.kind.wanted}.", file, name
            ) from None
    return values


def kind(wanted: str, accepts: Callable[[Any], object], **argument: Any) -> Kind:
    """Return the kind of the values for which `accepts` is true."""

    def clean(value: Any) -> Any:
        if not accepts(value):
            raise ValueError
        return value

    return Kind(wanted, clean, argument)


def one_of(*choices: str) -> Kind:
    wanted = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
    return kind(wanted, lambda value: value in choices, choices=choices)


def words(metavar: str) -> Kind:
    def clean(value: Any) -> list[str]:
        listed = [value] if isinstance(value, str) else value
        if not (isinstance(listed, list | tuple) and all(isinstance(word, str) for word in listed)):
            raise TypeError
        return list(dict.fromkeys(listed))

    return Kind("a string, or a list of them", clean, {"action": "append", "metavar": metavar})


def _size(value: Any) -> int:
    if not is_whole(size := parse_bytes(value) if isinstance(value, str) else value, 1):
        raise ValueError
    return int(size or 0)


SIZE = Kind("a number of bytes from 1, or a size such as '5GB'", _size, {"metavar": "SIZE"})
