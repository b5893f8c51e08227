"""Whether a step's weights follow from those before it.

Every size here is a root mean square, so that tensors of any shape compare. A part's *pace* is how far it moved in the
last few intervals. The optimizer moves all trained parts at much the same pace, and warm-up or a new learning rate
changes them all together. So a part is off its trend when it outruns both its own pace and that common change.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.analysis.runs.kernels import Floats
from ckptlab.analysis.runs.measuring import Figures
from ckptlab.analysis.runs.parts import Part

WINDOW = 4  # intervals that make up a pace
# Pairs of how many times its pace a part moved, and how far that is in its own size. Either pair is a departure.
OUTRUNS = ((4, 0.75), (20, 0.1))
ASTRAY = 2  # times its pace; a departure dates from the first of the intervals on end in which a part moved so far
CREEP = 1.1  # a part that grows by this factor may not raise its own pace, or a slow blow-up would become the trend
GROWTH, FIRST_GROWTH = 4, 10  # of a size in one interval, with and without a pace to judge by
SURE_GROWTH = 100  # not even a falling loss excuses it
COLLAPSE = 0.1
OUTLIER_GROWTH = 10  # of the largest value
FIRST_PACE = 0.01  # in one step, where no pace is known yet; it is above any usual learning rate
VECTOR_SIZE = 0.25  # the least that a bias or a gain is held against: a steady gradient can take it far in one interval
TINY = 1e-30
ABSURD_MATRIX, ABSURD_VECTOR = 1e3, 1e5  # no trained tensor is this large
ODD_AT_FIRST = 100  # times the size of the usual matrix


class Departure(NamedTuple):
    """A part that has left its trend."""

    step: int  # the first at which it was off
    code: str
    part: Part
    text: str  # completes a sentence that begins with the part
    gravity: float  # for ordering only


class Motion(NamedTuple):
    """How the model as a whole moved in the interval before a step."""

    speedup: float  # of the median part, over its pace; NaN if no pace is known
    growth: float  # of the median matrix
    furthest: Departure | None  # the part that moved furthest for its size, though it may be on its trend


class Trend(NamedTuple):
    """The last step on the trend, and the way there. Each array has a row for each of that step's parts."""

    step: int
    figures: Figures
    intervals: tuple[tuple[int, Floats], ...]  # each one's length in steps, and how far each part moved in it
    # Of a part that has outrun its pace for some intervals on end: the first such step, its size before, and its path.
    since: Floats
    size_before: Floats
    travelled: Floats

    @classmethod
    def starting(cls, step: int, figures: Figures) -> Trend:
        return cls(step, figures, (), np.full(len(figures.parts), np.nan), figures.rms, np.zeros(len(figures.parts)))


def faults_of(step: int, figures: Figures) -> list[Departure]:
    """Return what is wrong with a step whatever came before it."""
    found = []
    for row in np.flatnonzero((figures.bad_weights + figures.bad_state > 0) | (figures.rms > ABSURD_MATRIX)).tolist():
        part, counts = figures.parts[row], (figures.bad_weights[row], figures.bad_state[row])
        is_trained = part.name.endswith("weight") or not math.isnan(figures.adam_ratio[row])  # and so is no scale
        places = zip(counts, ("weights", "optimizer state"), strict=True)
        if held := " and ".join(f"{count:,.0f} in its {place}" for count, place in places if count):
            found.append(
                Departure(step, "not-finite", part, f"has NaN or infinite values: {held}", counts[0] / part.numel)
            )
        elif is_trained and (part.is_matrix or figures.rms[row] > ABSURD_VECTOR):
            text = f"has a root mean square of {figures.rms[row]:.3g}, far beyond any trained tensor"
            found.append(Departure(step, "left-trend", part, text, figures.rms[row]))
    return found


class Interval:
    """The way from a trend's last step to the next. Each array has a row for each part of the next."""

    def __init__(self, trend: Trend, step: int, figures: Figures) -> None:
        self._trend, self._step, self._now, self._length = trend, step, figures, max(step - trend.step, 1)
        self._rows = figures.positions_in(trend.figures)
        self.moved, self._before = figures.moved_from(trend.figures), self._aligned(trend.figures.rms)
        self._is_matrix = np.array([part.is_matrix for part in figures.parts], bool)
        # What starts at zero, such as LoRA's B, is held against the usual matrix and not against itself.
        self._usual = _quartile(self._before[self._is_matrix], _median(self._before, 0))
        self._least = np.maximum(np.where(self._is_matrix, TINY, VECTOR_SIZE), self._usual)
        self._size = np.maximum(self._before, self._least)
        with np.errstate(all="ignore"):
            self._pace, self._common = self._own_pace(), _median(self.moved[self.moved > 0], 0)
            self._speedup = _median((self.moved / self._pace)[self.moved > 0], math.nan)
            # Adam walks a matrix at random, but a vector may go straight, as a key's bias does, and so much further.
            drift = np.where(self._is_matrix, 0, self._common * math.sqrt(self._length))
            self._expected = np.maximum(self._pace * np.fmax(self._speedup, 1), np.maximum(self._common, drift))
            self._times = self.moved / self._expected
        since, is_astray = self._aligned(trend.since), self._times > ASTRAY
        goes_on = is_astray & ~np.isnan(since)
        self._since = np.where(goes_on, since, np.where(is_astray, step, np.nan))
        self._size_before = np.where(goes_on, self._aligned(trend.size_before), self._size)
        self._travelled = np.where(goes_on, self._aligned(trend.travelled), 0) + self.moved

    def _aligned(self, values: Floats) -> Floats:
        return np.append(values, np.nan)[self._rows]

    def _own_pace(self) -> Floats:
        """Return the furthest that each part should move in this interval; NaN while nothing has moved yet.

        A distance grows between the time and its root, so take whichever allows more. A part that was frozen or idle
        may move as a busy one does.
        """
        pace = np.full(len(self.moved), np.nan)
        for length, moved in self._trend.intervals:
            pace = np.fmax(pace, self._aligned(moved) * max(self._length / length, math.sqrt(self._length / length)))
        return np.maximum(np.nan_to_num(pace), _quartile(pace, math.nan))

    @property
    def next_trend(self) -> Trend:
        """The trend with this step on it. What outran its pace does not raise that pace."""
        kept = [(length, self._aligned(moved)) for length, moved in self._trend.intervals[1 - WINDOW :]]
        is_off = self._times > np.where(self._now.rms > CREEP * self._size, 1, OUTRUNS[0][0])
        intervals = (*kept, (self._length, np.where(is_off, self._expected, self.moved)))
        return Trend(self._step, self._now, intervals, self._since, self._size_before, self._travelled)

    @property
    def has_new_weights(self) -> bool:
        return bool(((self._rows < 0) & ~np.isnan(self._now.rms)).any())

    @property
    def motion(self) -> Motion:
        relative, is_moving = np.nan_to_num(self.moved / self._size), (self.moved > 0) & self._is_matrix
        furthest = self._departure(int(relative.argmax()), self._step) if relative.any() else None
        return Motion(self._speedup, _median((self._now.rms / self._size)[is_moving], 1), furthest)

    def departures(self, is_learning: bool) -> list[Departure]:
        """Return the parts that are off their trend. A loss that has fallen excuses some growth."""
        with np.errstate(all="ignore"):
            outran, sudden = self._outran(), self._grew(is_learning) | self._collapsed() | self._has_outlier()
        found = []
        for row in np.flatnonzero((outran | sudden) & (self._now.bad_weights == 0)).tolist():  # else no size holds
            step = int(np.fmin(self._since[row], self._step))
            found.append(self._departure(row, self._trend.step if self._was_odd_at_first(row) else step))
        return found

    def _outran(self) -> NDArray[np.bool_]:
        distance = self._travelled / self._size_before
        return np.logical_or.reduce([(self._times > pace) & (distance > size) for pace, size in OUTRUNS])

    def _grew(self, is_learning: bool) -> NDArray[np.bool_]:
        """Find what multiplied in size, even if everything else did too."""
        has_pace = ~np.isnan(self._pace)
        pace = np.where(has_pace, self._pace * self._warm_up(), FIRST_PACE * math.sqrt(self._length))
        growth = np.where(has_pace, GROWTH, FIRST_GROWTH) * self._size
        is_with_others = self.moved < FIRST_GROWTH * self._common
        limit = np.where(is_with_others & is_learning, SURE_GROWTH * self._size, growth)
        return (self._now.rms > limit) & (self.moved > GROWTH * pace)

    def _warm_up(self) -> float:
        """Return how much faster this interval is than the last if the learning rate still rises from zero."""
        last, start = self._trend.intervals[-1][0] if self._trend.intervals else 0, self._trend.step
        return max((start + self._length / 2) / max(start - last / 2, 0.5), 1)

    def _collapsed(self) -> NDArray[np.bool_]:
        """Find what was wiped. Weight decay does that too, but at a steady pace."""
        has_shrunk = (self._now.rms < COLLAPSE * self._before) & (self._before > self._least / 2)
        return has_shrunk & ((self._now.rms == 0) | ~(self.moved <= self._pace))

    def _has_outlier(self) -> NDArray[np.bool_]:
        """Find a few huge values, which the size of a large tensor hides."""
        before = self._aligned(self._trend.figures.largest)
        reach = np.fmax(np.fmax(before, self._least), self._common)
        reach = np.fmax(reach, np.where(np.isnan(self._pace), FIRST_PACE * math.sqrt(self._length), self._expected))
        return (self._now.largest > OUTLIER_GROWTH * reach) & (self.moved > 0)

    def _was_odd_at_first(self, row: int) -> bool:
        """Say whether a part that departs in the run's first interval must have begun before the first save."""
        is_odd = self._is_matrix[row] and self._before[row] > ODD_AT_FIRST * self._usual
        return bool(not self._trend.intervals and is_odd)

    def _departure(self, row: int, step: int) -> Departure:
        before, now, moved = self._trend, self._now, self.moved[row]
        text = (
            f"went from a root mean square of {self._before[row]:.3g} at step {before.step:,} to {now.rms[row]:.3g} at "
            f"step {self._step:,}, and its largest value from {before.figures.largest[self._rows[row]]:.3g} to "
            f"{now.largest[row]:.3g}"
        )
        if not math.isnan(self._pace[row] + moved):
            text += f". It moved {moved / self._pace[row]:.3g} times as far as its recent pace"
        return Departure(step, "left-trend", now.parts[row], text, moved / self._size[row])


def _median(values: Floats, default: float) -> float:
    """Return the lower median of the values that are not NaN, so that one of two cannot set it."""
    known = np.sort(values[~np.isnan(values)])
    return float(known[(len(known) - 1) // 2]) if len(known) else default


def _quartile(values: Floats, default: float) -> float:
    """Return the upper quartile of the values above 0. Half of LoRA's matrices start near 0, and hardly move."""
    return float(np.quantile(values[values > 0], 0.75, method="nearest")) if (values > 0).any() else default
