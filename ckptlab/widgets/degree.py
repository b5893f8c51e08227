"""The control for one degree of a layout."""

import ipywidgets

from ckptlab.basics.options import COUNT
from ckptlab.widgets.parts import field


class Degree(ipywidgets.Box):
    """A box that takes any degree, above a slider that fills it with the usual ones. Only the box counts."""

    def __init__(self, label: str, stops: tuple[int, ...]) -> None:
        self._stops, self._is_following = stops, False
        self.text = field(label, "unset")
        self.slider = ipywidgets.IntSlider(
            description=label, max=len(stops) - 1, readout=False, continuous_update=False
        )
        self.text.observe(lambda _: self._follow(), "value")
        self.slider.observe(lambda _: self._lead(), "value")
        super().__init__([self.text, self.slider])
        self.add_class("ckptlab-degree")

    def _lead(self) -> None:
        if not self._is_following:
            self.text.value = str(self._stops[self.slider.value])

    def _follow(self) -> None:
        """Move the slider to the last stop that is not above what was typed."""
        degree = COUNT.parse(self.text.value.strip())
        self._is_following = True
        self.slider.value = sum(stop <= degree for stop in self._stops[1:]) if isinstance(degree, int) else 0
        self._is_following = False
