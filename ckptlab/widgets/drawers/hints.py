"""A form for what the files do not say."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import ipywidgets

from ckptlab.basics.options import options_of
from ckptlab.core.hints import Hints
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import box, caption, on_enter, set_visible, typed


class HintForm(ipywidgets.VBox):
    def __init__(self, on_submit: Callable[[dict[str, Any]], None]) -> None:
        self._on_submit = on_submit
        self.fields = {
            h.name: ipywidgets.Text(description=h.name, placeholder=h.example or h.kind.wanted, tooltip=h.help)
            for h in options_of(Hints)
        }
        self.button, self.notice = ipywidgets.Button(description="Use these hints", button_style="primary"), Notice()
        self.button.on_click(lambda _: self._submit())
        for text in self.fields.values():
            on_enter(text, self.button)
        about = caption("A hint says what the files do not. What they do record outranks it.")
        fields = box("fields", *self.fields.values()).add_class("ckptlab-hints")
        super().__init__([fields, box("row", self.button, about), self.notice])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def show(self, hints: Mapping[str, Any], asked: Collection[str] = ()) -> None:
        """Fill the boxes. If some hints are `asked` for, show only those and the ones already given."""
        named = self.fields.keys() & asked
        for name, text in self.fields.items():
            text.value = repr(hints[name]) if name in hints else ""
            set_visible(text, not named or name in named or name in hints)

    def _submit(self) -> None:
        with self.notice.catching():
            self._on_submit({name: typed(text) for name, text in self.fields.items() if text.value.strip()})
