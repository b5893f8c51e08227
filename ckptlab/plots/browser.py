"""The scripts that draw a figure in a page, with no request to the network."""

from importlib.resources import files


def plotly_script() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()


def draw_script() -> str:
    """JavaScript that defines `drawFigure(div, json)`."""
    return (files("ckptlab.plots") / "draw.js").read_text(encoding="utf-8")
