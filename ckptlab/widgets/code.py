"""The Python that reproduces a view. Every value goes through `repr`, so a name from a checkpoint stays text."""

from html import escape
from typing import Any

import ipywidgets

from ckptlab.checkpoint import Checkpoint
from ckptlab.widgets.parts import given


def call(function: str, /, *args: Any, **options: Any) -> str:
    return f"{function}({', '.join([*map(repr, args), *(f'{name}={value!r}' for name, value in options.items())])})"


def hints_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: value for name, value in vars(checkpoint._snapshot.hints).items() if value is not None}


def opening(checkpoint: Checkpoint) -> str:
    return f"ck = {call('ckptlab.open', checkpoint.path, **given(hints=hints_of(checkpoint) or None))}"


class Code(ipywidgets.HTML):
    """`source` runs as it is."""

    source = ""

    def show(self, *lines: str) -> None:
        self.source = "\n".join(["import ckptlab", *lines])
        self.value = (
            '<div class="ckptlab-code"><div>In Python<button type="button">Copy</button></div>'
            f"<pre>{escape(self.source)}</pre></div>"
        )
