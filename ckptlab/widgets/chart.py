"""A plotly figure in a widget. Unlike FigureWidget it sends plotly.js once, fits its box and follows the theme."""

from functools import cache

import anywidget
import ipywidgets
import plotly.graph_objects as go
import traitlets

from ckptlab.plots.browser import draw_script, plotly_script
from ckptlab.widgets.parts import static


@cache
def _library() -> ipywidgets.Image:
    """Never displayed: it only carries plotly.js to the page, since a large `_esm` makes anywidget time out."""
    return ipywidgets.Image(value=plotly_script())


class Chart(anywidget.AnyWidget):
    _esm = draw_script() + static("chart.js")

    spec = traitlets.Unicode().tag(sync=True)
    library_id = traitlets.Unicode().tag(sync=True)

    def __init__(self) -> None:
        if _library().comm is None:  # closed by Widget.close_all()
            _library.cache_clear()
        super().__init__(library_id=_library().model_id)

    def show(self, figure: go.Figure) -> None:
        self.spec = figure.to_json()
