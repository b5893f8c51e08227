"""How a checkpoint or a plan prints: a title, some facts and some notes, as text or as HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

Description = tuple[str, Mapping[str, str], Sequence[str]]


def printable(text: str) -> str:
    """Text from a checkpoint must not steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_text(title: str, facts: Mapping[str, str], notes: Sequence[str]) -> str:
    width = max(map(len, facts), default=0)
    lines = [title, *(f"  {key:<{width}}  {value}" for key, value in facts.items()), *(f"  {note}" for note in notes)]
    return "\n".join(map(printable, lines))


def as_html(title: str, facts: Mapping[str, str], notes: Sequence[str]) -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = "".join(f"<tr>{cell('th', escape(key))}{cell('td', escape(value))}</tr>" for key, value in facts.items())
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    classes = "tex2jax_ignore mathjax_ignore"  # or Jupyter typesets whatever stands between dollar signs
    return f'<div class="{classes}"><b>{escape(title)}</b><table>{rows}</table><ul>{items}</ul></div>'


class Described:
    def _description(self) -> Description:
        raise TypeError(f"{type(self).__name__} has no description")

    def __repr__(self) -> str:
        return as_text(*self._description())

    def _repr_html_(self) -> str:
        return as_html(*self._description())
