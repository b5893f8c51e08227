"""The Python that reproduces a view. Every value goes through `repr`, so a name from a checkpoint stays text."""

import ast
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.storage.urls import is_url, without_secrets
from ckptlab.widgets.parts import given

StorageOptions = Mapping[str, Any] | None


class Name(str):
    """An argument that is a variable of the code."""

    __repr__ = str.__str__


def call(function: str, /, *args: Any, storage_options: StorageOptions = None, **options: Any) -> str:
    """Return the text of a call.

    Credentials are never written: a URL loses its own, and `storage_options` is a name for the user to define.
    """
    if storage_options and any(map(is_url, args)):
        options["storage_options"] = Name("storage_options")
    shown = [repr(without_secrets(arg) if is_url(arg) else arg) for arg in args]
    return f"{function}({', '.join([*shown, *(f'{name}={value!r}' for name, value in options.items())])})"


def hints_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: value for name, value in vars(checkpoint._index.hints).items() if value is not None}


def opening(checkpoint: Checkpoint, storage_options: StorageOptions) -> str:
    options = given(hints=hints_of(checkpoint) or None, rescue=not checkpoint.lost.empty)
    return f"ck = {call('ckptlab.open', checkpoint.path, **options, storage_options=storage_options)}"


def _displayed(lines: Sequence[str]) -> list[str]:
    """Wrap expressions in `display`, since a cell shows only its last one by itself."""
    statements = {at: body[0] for at, line in enumerate(lines) if (body := ast.parse(line).body)}
    unseen = [at for at in list(statements)[:-1] if isinstance(statements[at], ast.Expr)]
    wrapped = [f"display({line})" if at in unseen else line for at, line in enumerate(lines)]
    return ["from IPython.display import display"] * bool(unseen) + wrapped


class Code(ipywidgets.HTML):
    """Python that draws a view when pasted into a cell. It runs as it is, but for `storage_options`."""

    source = ""

    def show(self, *lines: str) -> None:
        self.source = "\n".join(["import ckptlab", *_displayed(lines)])
        self.value = (
            '<div class="ckptlab-code"><div>In Python<button type="button">Copy</button></div>'
            f"<pre>{escape(self.source)}</pre></div>"
        )
