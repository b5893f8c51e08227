"""A plotly figure in a widget. Unlike FigureWidget it sends plotly.js once, fits its box and follows the theme."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ipywidgets
import traitlets

from ckptlab.plots.browser import draw_script, plotly_script
from ckptlab.widgets.parts import Listener, static


@cache
def _library() -> ipywidgets.Image:
    """Never displayed: it only carries plotly.js to the page, since a large `_esm` makes anywidget time out."""
    return ipywidgets.Image(value=plotly_script())


class Chart(Listener):
    _esm = draw_script() + static("listen.js") + static("chart.js")

    spec = traitlets.Unicode().tag(sync=True)
    library_id = traitlets.Unicode().tag(sync=True)

    def __init__(self) -> None:
        if _library().comm is None:  # closed by Widget.close_all()
            _library.cache_clear()
        super().__init__(library_id=_library().model_id)

    def on_click(self, callback: Callable[[str], object]) -> None:
        """`callback` gets the label of the bar."""
        self.add_class("ckptlab-clickable")
        self.on_msg(lambda _, content, __: callback(str(content["label"])))

    def on_cell(self, callback: Callable[[list[Any]], object]) -> None:
        """`callback` gets the `customdata` of the mark that is clicked, if it has any."""
        self.add_class("ckptlab-clickable")
        self.on_msg(lambda _, content, __: content.get("cell") and callback(content["cell"]))
