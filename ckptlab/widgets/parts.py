"""The small parts that the explorer's views are put together from."""

import threading
import uuid
from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets

from ckptlab.basics.options import literal

# Held to change what is on show, and never while computing: threads and the kernel's callbacks both draw.
DRAWING = threading.RLock()


def static(name: str) -> str:
    return (files("ckptlab.widgets") / "static" / name).read_text(encoding="utf-8")


class Listener(anywidget.AnyWidget):
    """A widget whose script calls `keepListening`, from listen.js."""

    own_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        own_id = uuid.uuid4().hex
        super().__init__(model_id=own_id, own_id=own_id, **traits)


class StyleSheet(anywidget.AnyWidget):
    _esm = static("page.js")
    _css = static("explorer.css")


def box(kind: str, *children: ipywidgets.Widget) -> ipywidgets.Box:
    """A box laid out by the style sheet's rule for `ckptlab-<kind>`."""
    return ipywidgets.Box(children).add_class(f"ckptlab-{kind}")


def card(title: str, *children: ipywidgets.Widget) -> ipywidgets.Box:
    return box("card", heading(title), *children).add_class("ckptlab-stack")


def heading(text: str) -> ipywidgets.HTML:
    return ipywidgets.HTML(escape(text)).add_class("ckptlab-heading")


def caption(text: str) -> ipywidgets.HTML:
    return ipywidgets.HTML(escape(text)).add_class("ckptlab-caption")


def field(label: str, placeholder: str = "") -> ipywidgets.Text:
    """A short text, sent on Enter or on leaving it."""
    return ipywidgets.Text(description=label, placeholder=placeholder, continuous_update=False)


def choice(label: str, options: Mapping[str, Any]) -> ipywidgets.Dropdown:
    menu = ipywidgets.Dropdown(description=label, options=list(options.items()))
    menu.index = 0  # it would start blank where the first value is None
    return menu


def tick(label: str) -> ipywidgets.Checkbox:
    return ipywidgets.Checkbox(description=label, indent=False)


def switch(*labels: str) -> ipywidgets.ToggleButtons:
    return ipywidgets.ToggleButtons(options=labels).add_class("ckptlab-switch")


def on_enter(text: ipywidgets.Text, button: ipywidgets.Button) -> None:
    """Make Enter in `text` click `button`.

    Enter alone submits. A change of value would also submit on leaving the box, and not on a second try.
    """
    text.on_msg(lambda _, content, __: button.click() if content.get("event") == "submit" else None)


def typed(text: ipywidgets.Text) -> Any:
    """What was typed, as a JSON or Python value if it is one. The API judges whether it fits."""
    return literal(words) if (words := text.value.strip()) else None


def given(**options: Any) -> dict[str, Any]:
    """Return the options without those that were left empty or unticked."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def set_visible(widget: ipywidgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def descendants(widget: ipywidgets.Widget) -> Iterator[ipywidgets.Widget]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)
