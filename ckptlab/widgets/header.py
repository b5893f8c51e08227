"""The top of the explorer: where a checkpoint is chosen, and what is known of it at a glance."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from ckptlab import bundled
from ckptlab.checkpoint import Checkpoint
from ckptlab.units import plural
from ckptlab.widgets.notice import Notice
from ckptlab.widgets.parts import box, path_field, set_visible

MOST_UNFOLDED_ASSUMPTIONS = 3


class Header(ipywidgets.VBox):
    def __init__(self, on_choose: Callable[[str], None]) -> None:
        self._on_choose = on_choose
        self._samples = {name: str(path) for name, path in bundled.samples().items()}
        self.sample = ipywidgets.Dropdown(description="Sample", options={"Choose…": "", **self._samples})
        self.path = path_field("Path", placeholder="A run folder, a step folder or one file")
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.notice = Notice()
        self.facts = ipywidgets.HTML()
        set_visible(self.facts, False)

        self.sample.observe(self._choose_sample, "value")
        self.button.on_click(lambda _: self._submit())
        # Enter alone submits. A change of value would also submit on leaving the box, and not on a second try.
        self.path.on_msg(lambda _, content, __: self._submit() if content.get("event") == "submit" else None)
        brand = ipywidgets.HTML("ckptlab").add_class("ckptlab-brand")
        super().__init__([box("row", brand, self.sample, self.path, self.button), self.notice, self.facts])
        self.add_class("ckptlab-header").add_class("ckptlab-stack")

    def show_path(self, path: str) -> None:
        self.path.value = path
        self.sample.value = path if path in self._samples.values() else ""

    def show(self, checkpoint: Checkpoint | None) -> None:
        self.facts.value = "" if checkpoint is None else _summary(checkpoint) + _assumptions(checkpoint.assumptions)
        set_visible(self.facts, checkpoint is not None)

    def _choose_sample(self, change: Any) -> None:
        if change.new and change.new != self.path.value:
            self._on_choose(change.new)

    def _submit(self) -> None:
        if path := self.path.value.strip():
            self._on_choose(path)
        else:
            self.notice.show("info", "Type the path of a checkpoint, or choose a sample.")


def _summary(checkpoint: Checkpoint) -> str:
    facts = (f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>" for name, text in checkpoint.summary.items())
    return f'<dl class="ckptlab-facts">{"".join(facts)}</dl>'


def _assumptions(assumptions: list[str]) -> str:
    if not assumptions:
        return ""
    items = "".join(f"<li>{escape(assumption)}</li>" for assumption in assumptions)
    unfolded = " open" if len(assumptions) <= MOST_UNFOLDED_ASSUMPTIONS else ""
    return (
        f'<details class="ckptlab-notice ckptlab-warning ckptlab-assumptions"{unfolded}>'
        f"<summary>Read with {plural(len(assumptions), 'assumption')}</summary><ul>{items}</ul></details>"
    )
