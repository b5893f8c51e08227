"""A form made from declared options, so that a new option gets its box without a change to the explorer."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import ipywidgets

from ckptlab.basics.options import Option, literal
from ckptlab.errors import CkptlabError
from ckptlab.widgets.notice import Notice, Pointer
from ckptlab.widgets.parts import box, choice, descendants, field, on_enter, set_visible, tick
from ckptlab.widgets.paths import PathField

# An option as a message names it: `max_shard_size`, `format='hf'`, or `pass overwrite=True (--overwrite)`.
MENTION = re.compile(
    r"(?P<verb>\b(?:[Pp]ass|[Gg]ive) )?(?<![\w/.(-])(?P<quote>['`]?)(?P<name>[a-z][a-z0-9_]*)(?P=quote)"
    r"(?:=(?P<value>'[^']*'|\"[^\"]*\"|\{(?:[^{}]|\{[^{}]*\})*\}|\[[^\]]*\]|\([^)]*\)|[\w.+-]*\w))?"
    r"(?: \(--[\w-]+\))?(?![\w/'=]|\.\w)"
)


class Form(ipywidgets.VBox):
    """`fields` holds a box for each option, by name. The rare ones are folded away.

    `labels` gives an option a list to choose from, as {words: value}. `own` gives it a widget that the caller places.
    `unset` is the entry of a list that leaves the option out.
    """

    def __init__(
        self,
        options: Iterable[Option],
        *,
        without: Collection[str] = (),
        labels: Mapping[str, Mapping[str, Any]] = {},
        own: Mapping[str, ipywidgets.Widget] = {},
        unset: str = "as saved",
    ) -> None:
        self.options = {one.name: one for one in options if one.kind.widget and one.name not in without}
        made = {name: _box(one, labels.get(name), unset) for name, one in self.options.items() if name not in own}
        self.fields: dict[str, Any] = {**made, **own}
        rare = [widget for name, widget in made.items() if self.options[name].rare]
        self._folded = box("fields", *rare)
        self.more = ipywidgets.ToggleButton(description="More options").add_class("ckptlab-more")
        self.more.observe(lambda change: set_visible(self._folded, change.new), "value")
        set_visible(self._folded, False)
        usual = box("fields", *(widget for widget in made.values() if widget not in rare), *[self.more] * bool(rare))
        super().__init__([usual, self._folded])
        self.add_class("ckptlab-stack").add_class("ckptlab-form")
        set_visible(self, bool(made))
        self.on_change(self.unmark)

    @property
    def values(self) -> dict[str, Any]:
        """The options that are filled in and differ from their defaults. The API judges whether they fit."""
        values = {name: _value(option, self.fields[name]) for name, option in self.options.items()}
        return {name: value for name, value in values.items() if value not in (None, self.options[name].default)}

    def show(self, values: Mapping[str, Any] = {}) -> None:
        """Fill the boxes with `values`, and put the others back to their defaults."""
        for name, option in self.options.items():
            widget, value = self.fields[name], values.get(name)
            if isinstance(widget, ipywidgets.Text):
                if _value(option, widget) != value:  # else it stays as it was typed
                    widget.value = "" if value is None else _text(option, value)
            elif isinstance(widget, ipywidgets.Dropdown):
                held = [one for _, one in widget.options]
                widget.index = held.index(value) if value in held else 0
            elif isinstance(widget, ipywidgets.Checkbox):
                widget.value = bool(option.default if value is None else value)
        self.unmark()
        self._unfold(values)

    def say_saved(self, values: Mapping[str, Any]) -> None:
        """Show in each of these boxes, while it is left alone, the value that the checkpoint saved."""
        for name, value in values.items():
            widget, shown = self.fields[name], ("off", "on")[value] if isinstance(value, bool) else value
            words = "not saved" if value is None else f"as saved: {shown}"
            if isinstance(widget, ipywidgets.Dropdown):
                widget.options = [(words, None), *widget.options[1:]]
                widget.index = 0
            else:
                widget.placeholder = words

    def on_change(self, action: Callable[[], object]) -> None:
        """Call `action` when a box changes. A text changes on Enter, or on leaving its box."""
        for widget in self.fields.values():
            widget.observe(lambda _: action(), "value")

    def submit_with(self, button: ipywidgets.Button) -> None:
        """Make Enter in any text box click `button`."""
        for widget in self.fields.values():
            if isinstance(widget, ipywidgets.Text):
                on_enter(widget, button)

    def point_out(self, error: Exception, message: str) -> str:
        """Open and mark the boxes that `error` is about, and return `message` in the words of the boxes."""
        if not isinstance(error, CkptlabError):
            return message
        named = [name for name in error.options if name in self.options]

        def reworded(found: re.Match[str]) -> str:
            name, value = found["name"], found["value"]
            if name not in self.options or not (value or "_" in name or (found["quote"] and name in named)):
                return found[0]  # a bare `format` or `base` is a word of the sentence
            if value == "True" and found["verb"] and isinstance(self.fields[name], ipywidgets.Checkbox):
                return f"{'Tick' if found['verb'].istitle() else 'tick'} “{self._title(name)}”"
            shown = {"True": "on", "False": "off"}.get(value) or _label(self.fields[name], value)
            return f"{found['verb'] or ''}“{self._title(name)}{f': {shown}' if value else ''}”"

        parts = message.split(error.file) if error.file else [message]  # a path may hold `tp=2`
        message = (error.file or "").join(MENTION.sub(reworded, part) for part in parts)
        self.unmark()
        self._unfold(named)
        for name in named:
            self.fields[name].add_class("ckptlab-marked")
        unsaid = [f"“{self._title(name)}”" for name in named if f"“{self._title(name)}" not in message]
        return f"{message} See {' and '.join(unsaid)}." if unsaid else message

    def unmark(self) -> None:
        for widget in self.fields.values():
            widget.remove_class("ckptlab-marked")

    def _title(self, name: str) -> str:
        return str(self.fields[name].description or self.options[name].title)

    def _unfold(self, names: Iterable[str]) -> None:
        if any(self.fields.get(name) in self._folded.children for name in names):
            self.more.value = True


def connect(page: ipywidgets.Widget, *more: Pointer) -> None:
    """Let every error that is shown in `page` point to its box, in the forms of `page` or through `more`."""
    parts = list(descendants(page))
    for notice in parts:
        if isinstance(notice, Notice):
            notice.pointers = [*(form.point_out for form in parts if isinstance(form, Form)), *more]


def _box(option: Option, labels: Mapping[str, Any] | None, unset: str) -> ipywidgets.Widget:
    kind, default = option.kind, option.default
    if labels is None and kind.widget == "flag" and default is None:
        labels = {unset: None, "on": True, "off": False}
    elif labels is None and kind.widget == "choice":
        labels = {unset if default is None else str(default): default} | {str(one): one for one in kind.choices}
    if labels is not None:
        widget = choice(option.title, labels)
    elif kind.widget == "flag":
        widget = tick(option.title)
        widget.value = bool(default)
    elif kind.argument.get("metavar") == "PATH":
        wanted = f"e.g. {option.example}" if option.example else "A path, a URL or a Hub id"
        widget = PathField(option.title, placeholder=wanted, continuous_update=False)
        widget.add_class("ckptlab-wide")
    else:
        widget = field(option.title, f"e.g. {option.example}" if option.example else str(default or ""))
        if option.example.startswith(("{", "[")):
            widget.add_class("ckptlab-wide")
    widget.tooltip = option.help.replace("`", "")
    return widget


def _value(option: Option, widget: Any) -> Any:
    if not isinstance(widget, ipywidgets.Text):
        return widget.value
    text = widget.path if isinstance(widget, PathField) else widget.value.strip()
    return option.kind.parse(text) if text else None


def _text(option: Option, value: Any) -> str:
    """Return the text that reads back as `value`. What could not be read stays as it was typed."""
    if option.kind.widget == "words" and not isinstance(value, str):
        return ", ".join(value)
    return value if isinstance(value, str) else repr(value)


def _label(widget: Any, value: str | None) -> str:
    """Return a value of a message as the box would show it."""
    meant = literal(value or "")
    listed = (words for words, one in getattr(widget, "options", ()) if one == meant)
    return next(listed, meant if isinstance(meant, str) else str(value))
