"""Declaring options. An option's validation, flag, box in a form and row in the manual come from one declaration."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from ckptlab.basics.units import is_whole, parse_bytes, parse_number
from ckptlab.errors import CkptlabError, HintError

Widget = Literal["choice", "flag", "number", "text", "words", "json"] | None  # None for what only Python can give


class Kind(NamedTuple):
    """The values that an option takes."""

    wanted: str  # completes "Give ..."
    clean: Callable[[Any], Any]  # returns a value in its usual form, or raises ValueError or TypeError
    widget: Widget = "text"
    choices: tuple[Any, ...] = ()
    argument: Mapping[str, Any] = {}  # what else argparse's add_argument needs

    def parse(self, text: str) -> Any:
        """Return the value that typed text stands for. It is not checked yet."""
        if self.widget == "words":
            return text.replace(",", " ").split()
        if self.widget == "number" and (number := parse_number(text)) is not None:
            return number
        return text if self.widget == "text" else literal(text)


class Option(NamedTuple):
    name: str
    kind: Kind
    help: str  # a sentence or two, in Markdown
    default: Any = None
    flag: str | None = None  # where it is not the name with hyphens
    label: str | None = None  # a word or two for its box, where the name will not do
    example: str = ""  # for its box while that is empty
    rare: bool = False  # a form may fold it away

    @property
    def title(self) -> str:
        return self.label or self.name.replace("_", " ").capitalize()


def option(kind: Kind, help: str, default: Any = None, **more: Any) -> Any:
    """Declare an option as a field of a dataclass, which gives it its name."""
    return dataclasses.field(default=default, metadata={"option": Option("", kind, help, default, **more)})


def options_of(cls: Any) -> list[Option]:
    return [one.metadata["option"]._replace(name=one.name) for one in dataclasses.fields(cls) if one.metadata]


def checked(declared: Iterable[Option], given: Mapping[str, Any], file: object, noun: str = "option") -> dict[str, Any]:
    """Return the value of every declared option, cleaned. One that is left out, or is None, has its default."""
    options, values = {option.name: option for option in declared}, {}
    refusal, where = HintError if noun == "hint" else CkptlabError, f" for {file}" * bool(file)
    for name in given.keys() - options.keys():
        close = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(str(name), options, 1))
        raise refusal(f"Unknown {noun} {name!r}{where}.{close} Use one of: {', '.join(options)}.", file)
    for name, option in options.items():
        try:
            values[name] = option.default if given.get(name) is None else option.kind.clean(given[name])
        except (TypeError, ValueError) as error:
            cause = f"{name}={given[name]!r:.200}{where}" + f" ({error})" * bool(str(error))
            raise refusal(f"Cannot use the {noun} {cause}. Give {option.kind.wanted}.", file, name) from None
    return values


def check_fields(holder: object, file: object = None) -> None:
    """Refuse a dataclass that has a bad value in one of its options."""
    checked(declared := options_of(holder), {one.name: getattr(holder, one.name) for one in declared}, file)


def literal(text: str) -> Any:
    """Read text as JSON or as a Python literal, or as numbers with spaces between. Other text stands for itself."""
    for read in (json.loads, ast.literal_eval, _spaced_numbers):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text.strip())
    return text


def _spaced_numbers(text: str) -> tuple[Any, ...]:
    numbers = tuple(map(parse_number, text.split()))
    if len(numbers) < 2 or None in numbers:
        raise ValueError
    return numbers


def kind(wanted: str, accepts: Callable[[Any], object], widget: Widget = "text", **argument: Any) -> Kind:
    """Return the kind of the values for which `accepts` is true."""

    def clean(value: Any) -> Any:
        if not accepts(value):
            raise ValueError
        return int(value) if is_whole(value, 0) else value  # numpy's integers overflow, and are not JSON

    return Kind(wanted, clean, widget, (), argument)


def one_of(*choices: Any) -> Kind:
    wanted = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
    is_choice = kind(wanted, lambda value: value in choices and (isinstance(value, str) or is_whole(value, 0)))
    return is_choice._replace(widget="choice", choices=choices)


def is_list(value: Any, accepts: Callable[[Any], object] = lambda item: isinstance(item, str)) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def words(metavar: str) -> Kind:
    def clean(value: Any) -> list[str]:
        if not is_list(listed := [value] if isinstance(value, str) else value):
            raise TypeError
        return list(dict.fromkeys(listed))

    return Kind("a string, or a list of them", clean, "words", (), {"action": "append", "metavar": metavar})


def _size(value: Any, bare_gigabytes: bool = False) -> Any:
    if isinstance(value, str):
        value = parse_bytes(value, bare_gigabytes=bare_gigabytes)
    return COUNT.clean(int(value) if isinstance(value, float) and 1 <= value < math.inf else value)


COUNT = kind("a whole number from 1", lambda value: is_whole(value, 1), "number", metavar="N")
FLAG = kind("True or False", lambda value: value in (True, False), "flag")
TEXT = kind("a string", lambda value: isinstance(value, str))
SIZE = Kind("a number of bytes from 1, or a size such as '5GB'", _size, argument={"metavar": "SIZE"})
FILE_SIZE = SIZE._replace(clean=lambda value: _size(value, bare_gigabytes=True))  # nobody types 5 to mean 5 bytes
