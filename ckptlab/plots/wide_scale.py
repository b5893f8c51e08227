"""A colour scale for positive values that are mostly alike, though some may be thirty powers of ten higher."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The colours at the bottom, at the usual value, at ten and a hundred times that, and at the top.
COLOURS = ("rgba(118, 96, 200, 0.04)", "rgba(118, 96, 200, 0.38)", "#A64FB4", "#E8417A", "#C2153F")


def short(value: float) -> str:
    """Return a number in two digits, such as 0.27, 410 or 2.3e4."""
    if value == 0 or 1e-3 <= value < 1e4:
        return f"{float(f'{value:.2g}'):g}"
    digits, _, power = f"{value:.1e}".partition("e")
    return f"{digits.removesuffix('.0')}e{int(power or 0)}"


def usual_value(values: Floats, columns: NDArray[np.intp]) -> float:
    """Return a healthy value. It comes from the run's first third, as all the rest may have blown up."""
    return float(np.median(values[columns <= np.quantile(columns, 1 / 3)]))


def places_of(values: Floats, usual: float) -> Floats:
    """Return places on the colour scale. Each further power of ten takes less room, so a first tenfold rise shows."""
    return np.arcsinh(2 * (np.log10(values) - math.log10(usual)))


def colour_scale(places: Floats, usual: float, top: float) -> dict[str, Any]:
    """Return a colour scale that spans at least a tenth to a hundred times the usual, so that noise looks calm."""
    tenth, tenfold, hundredfold = places_of(usual * np.array([0.1, 10, 100]), usual)
    low, high = min(places.min(), tenth), max(places.max(), hundredfold)
    stops = zip((low, 0, tenfold, hundredfold, high), COLOURS, strict=True)
    powers = np.sinh(np.linspace(low, high, 7)) / 2 + math.log10(usual)
    powers = np.unique([np.ceil(powers[0]), *np.round(powers[1:-1]), np.floor(powers[-1])]).clip(-307, 308)
    ticks = {power: at for power, at in zip(powers, places_of(10.0**powers, usual), strict=True) if low <= at <= high}
    bar: dict[str, Any] = {"tickvals": list(ticks.values()), "ticktext": [short(10**power) for power in ticks]}
    bar |= {"thickness": 10, "outlinewidth": 0, "y": 0, "yanchor": "bottom", "len": top, "ypad": 0}
    colours = [[float((place - low) / (high - low)), colour] for place, colour in stops]
    return {"colorscale": colours, "zmin": low, "zmax": high, "colorbar": bar}
