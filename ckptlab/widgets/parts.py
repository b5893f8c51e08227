"""The small parts that the explorer's views are put together from."""

from html import escape
from importlib.resources import files
from typing import Any

import ipywidgets


def static(name: str) -> str:
    return (files("ckptlab.widgets") / "static" / name).read_text(encoding="utf-8")


def box(kind: str, *children: ipywidgets.Widget) -> ipywidgets.Box:
    """A box laid out by the style sheet's rule for `ckptlab-<kind>`."""
    return ipywidgets.Box(children).add_class(f"ckptlab-{kind}")


def caption(text: str) -> ipywidgets.HTML:
    return ipywidgets.HTML(escape(text)).add_class("ckptlab-caption")


def path_field(label: str, **options: Any) -> ipywidgets.Text:
    return ipywidgets.Text(description=label, **options).add_class("ckptlab-grow")


def set_visible(widget: ipywidgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"
