"""A form for what the files do not say, and the memory of what was said of each run."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from ckptlab.basics.options import options_of
from ckptlab.core.hints import Hints
from ckptlab.storage.urls import is_url, local_path, without_secrets
from ckptlab.widgets.form import Form
from ckptlab.widgets.parts import box, caption

STEP_NUMBER = re.compile(r"((?:step|iter|epoch|checkpoint|ckpt)[^/\d]{0,6})\d+(?![\da-z])", re.IGNORECASE)
ABOUT = "A hint says what the files do not. What they do record outranks it. It also serves the run's other steps."


class HintForm(ipywidgets.VBox):
    def __init__(self, on_submit: Callable[[], None]) -> None:
        self.form = Form(options_of(Hints), unset="not given")
        self.button = ipywidgets.Button(description="Use these hints", button_style="primary")
        self.button.on_click(lambda _: on_submit())
        self.form.submit_with(self.button)
        super().__init__([self.form, box("row", self.button, caption(ABOUT))])
        self.add_class("ckptlab-stack").add_class("ckptlab-card")


class RunHints:
    """The hints that each run was last opened with. Another model never gets them."""

    def __init__(self) -> None:
        self._by_run: dict[str, Mapping[str, Any]] = {}

    def keep(self, hints: Mapping[str, Any], *paths: str) -> None:
        self._by_run |= dict.fromkeys(map(_run_of, paths), hints)

    def of(self, path: str) -> Mapping[str, Any]:
        return self._by_run.get(_run_of(path), {})


def _run_of(path: str) -> str:
    """Return the path without its step's number, which may be in its last name or in the one before."""
    above, *last = (without_secrets(path).rstrip("/") if is_url(path) else local_path(path)).rsplit("/", 2)
    return "/".join([above, *(STEP_NUMBER.sub(r"\1", name) for name in last)])
