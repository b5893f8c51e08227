"""A form for what the files do not say."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from ckptlab.core.hints import EXPECTED
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import box, caption, on_enter, set_visible, typed

EXAMPLES = {
    "heads": "32",
    "kv_heads": "8",
    "vocab_size": "32000",
    "dp": "8",
    "qkv_layout": "per_head or blocks",
    "gated": "True or False",
    "split_axis": '{"*.fc1.weight": 0}',
    "optimizer_groups": '[["a.weight"], ["a.bias"]]',
    "ties": '{"alias": "name"}',
    "weights_key": "ema",
}


class HintForm(ipywidgets.VBox):
    def __init__(self, on_submit: Callable[[dict[str, Any]], None]) -> None:
        self._on_submit = on_submit
        self.fields = {
            name: ipywidgets.Text(description=name, placeholder=f"e.g. {EXAMPLES.get(name, '')}", tooltip=wanted)
            for name, (wanted, _) in EXPECTED.items()
        }
        self.button, self.notice = ipywidgets.Button(description="Use these hints", button_style="primary"), Notice()
        self.button.on_click(lambda _: self._submit())
        for text in self.fields.values():
            on_enter(text, self.button)
        about = caption("A hint says what the files do not. What they do record outranks it.")
        fields = box("fields", *self.fields.values()).add_class("ckptlab-hints")
        super().__init__([fields, box("row", self.button, about), self.notice])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")

    def show(self, hints: Mapping[str, Any], asked_in: str = "") -> None:
        """Where the message `asked_in` names some hints, only those and the ones already given are asked for."""
        named = self.fields.keys() & re.findall(r"\w+", asked_in)
        for name, text in self.fields.items():
            text.value = repr(hints[name]) if name in hints else ""
            set_visible(text, not named or name in named or name in hints)

    def _submit(self) -> None:
        with self.notice.catching():
            self._on_submit({name: typed(text) for name, text in self.fields.items() if text.value.strip()})
