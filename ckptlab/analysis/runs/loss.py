"""Where a logged loss rose out of its own noise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import NamedTuple

import numpy as np

from ckptlab.analysis.runs.logged import Entry

SMOOTHING, NOISE_WINDOW = 5, 20  # entries of the log
# A rise clears the lowest level so far by all of these: a share of that level, a multiple of the noise of its
# entries, and a share of the run's whole descent, which matters once the loss is near zero.
OF_LEVEL, OF_NOISE, OF_DESCENT = 0.15, 4, 0.1
FAINT = 0.4  # of that multiple of the noise
RUINOUS = 1.5  # times the level
LEAST_RUINOUS = 1.0  # above the level, as the loss of reinforcement learning wanders about zero


class Rise(NamedTuple):
    first: int  # the step of the first entry that is too high
    end: int | None  # that of the first entry that is back down
    level: float  # before it
    peak: float
    is_steep: bool  # it is twice as high as a rise need be
    is_overcome: bool  # the log ends clearly below that level
    is_ruinous: bool  # it lasts, and the loss ends as NaN, or far up and above where the run began

    def covers(self, step: int) -> bool:
        """Say whether the weights of a step gave a loss of this rise. A loss comes from the step before it."""
        return self.first - 1 <= step and (self.end is None or step < self.end - 1)

    def __str__(self) -> str:
        ending = "it has not come back down" if self.end is None else f"it was back down by step {self.end:,}"
        return f"The loss rose from {self.level:.3g} at step {self.first:,}, reaching {self.peak:.3g}; {ending}."


def rises(log: Mapping[int, Entry], faint: bool = False) -> Iterator[Rise]:
    """Yield each rise that most of the next few entries share. One bad batch is none.

    `faint` adds those that noise alone may explain, and that mean something only beside other evidence.
    """
    steps = [step for step in sorted(log) if log[step].loss is not None]
    raw = np.array([log[step].loss for step in steps], float)
    losses = np.where(np.isnan(raw), np.inf, raw).tolist()
    ahead = np.array([median_low(losses[at : at + SMOOTHING]) for at in range(len(losses))])
    start = next(filter(math.isfinite, losses), math.nan)
    recent, level, at = list[float](), math.inf, 0
    while at < len(steps):
        left = len(steps) - at  # near the end, few entries can bear a rise out
        doubt = FAINT if faint and left > 1 else 2 if left < SMOOTHING else 1
        margin = max(OF_LEVEL * abs(level), doubt * OF_NOISE * _noise(recent), OF_DESCENT * (start - level))
        if not _starts_rise(min(losses[at : at + 2]) - level, float(ahead[at]) - level, margin):
            if math.isfinite(losses[at]):
                recent = [*recent[1 - NOISE_WINDOW :], losses[at]]
                level = min(level if len(recent) > SMOOTHING else math.inf, median(recent[-SMOOTHING:]))
            at += 1
            continue
        is_down = (ahead[at:] <= level + margin / 2) & (raw[at:] <= level + margin)
        length = int(is_down.argmax()) or len(is_down)
        high, end = raw[at : at + length], steps[at + length] if is_down.any() else None
        is_overcome = bool(median(losses[-SMOOTHING:]) < level - margin)
        is_ruinous = end is None and _is_ruinous(high, level, start)
        is_steep = bool(ahead[at : at + length].max() > level + 2 * margin)
        yield Rise(steps[at], end, level, float(np.fmax.reduce(high)), is_steep, is_overcome, is_ruinous)
        if length > NOISE_WINDOW:  # the run may have a new level, as on new data, and can rise from that too
            recent, level = [], math.inf
        at += min(length, NOISE_WINDOW)


def _starts_rise(height: float, ahead: float, margin: float) -> bool:
    """Say whether an entry is the first of a rise, and not just noise that came shortly before a far higher one."""
    return min(height, ahead) > margin and (height > 2 * margin or height > ahead / 2)


def _noise(losses: list[float]) -> float:
    """Estimate the standard deviation of an entry from second differences, which a steady descent does not inflate."""
    changes = [after - before for before, after in pairwise(losses)]
    return fmean([abs(after - before) for before, after in pairwise(changes)] or [0]) / 2


def _is_ruinous(high: np.ndarray, level: float, start: float) -> bool:
    """One entry alone may be of a bad batch."""
    limit, last = max(start, RUINOUS * level, level + LEAST_RUINOUS), high[-SMOOTHING:]
    return len(last) > 1 and not np.median(last) <= limit
