"""Messages in the page. Jupyter shows an exception from a callback nowhere, so every callback reports here."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Literal

import ipywidgets

from ckptlab.errors import CkptlabError
from ckptlab.storage.urls import without_secrets
from ckptlab.widgets.parts import DRAWING, set_visible

Kind = Literal["busy", "info", "success", "warning", "error"]
Pointer = Callable[[Exception, str], str]  # takes an error and its message, marks a box, and rewords the message

logger = logging.getLogger(__name__)


def explain(error: Exception) -> str:
    if isinstance(error, CkptlabError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    logger.debug("Unexpected error in the explorer", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}\nThe same call in a notebook cell shows where it comes from."


class Notice(ipywidgets.HTML):
    """Takes no room until it has something to say. `pointers` tie an error to the boxes of a form."""

    def __init__(self) -> None:
        self.pointers: list[Pointer] = []
        super().__init__()
        self.clear()

    def show(self, kind: Kind, text: str) -> None:
        self.show_all([(kind, text)])

    def show_all(self, messages: Iterable[tuple[Kind, str]]) -> None:
        self.value = "".join(
            f'<div class="ckptlab-notice ckptlab-{escape(kind)}" role="{"alert" if kind == "error" else "status"}">'
            f"{escape(without_secrets(text))}</div>"
            for kind, text in messages
        )
        set_visible(self, bool(self.value))

    def show_error(self, error: Exception) -> None:
        self.show("error", self.pointed_out(error))

    def pointed_out(self, error: Exception) -> str:
        message = explain(error)
        for point_out in self.pointers:
            message = point_out(error, message)
        return message

    def clear(self) -> None:
        self.show_all([])

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Run a control's callback. If it fails, show why in place of raising."""
        with DRAWING:
            self.clear()
            try:
                yield
            except Exception as error:
                self.show_error(error)
