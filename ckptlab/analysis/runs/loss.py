"""Where a logged loss rose out of its own noise."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from ckptlab.analysis.runs.logged import Entry

# In entries of the log: those of a median, the fewest and the most that give the noise, and the longest mere spike.
SMOOTHING, SETTLED, MEMORY, NEW_LEVEL = 5, 10, 50, 20
# A rise clears the lowest level so far by all of these: a share of that level, a multiple of the noise of its
# entries, and a share of the run's whole descent, which matters once the loss is near zero.
OF_LEVEL, OF_NOISE, OF_DESCENT = 0.15, 3.5, 0.1
FAINT = 0.4  # of that multiple of the noise
FALL = 0.05  # of the loss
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
    lag: int  # a loss comes from the weights of so many steps before it

    def covers(self, step: int) -> bool:
        """Say whether the weights of a step gave a loss of this rise."""
        return self.first - self.lag <= step and (self.end is None or step < self.end - self.lag)

    def __str__(self) -> str:
        ending = "it has not come back down" if self.end is None else f"it was back down by step {self.end:,}"
        peak = "NaN" if math.isnan(self.peak) else f"{self.peak:.3g}"
        return f"The loss rose from {self.level:.3g} at step {self.first:,}, reaching {peak}; {ending}."


class _Baseline:
    """The lowest level that the loss has held, and its noise."""

    def __init__(self) -> None:
        self._recent, self.count = deque[float](maxlen=SMOOTHING), 0
        self.level, self.noise = math.inf, 0.0

    def add(self, loss: float) -> None:
        recent = self._recent
        recent.append(loss)
        self.count += 1
        if self.count > 2:  # half of a second difference is about one deviation, and a steady descent adds nothing
            self.noise += (abs(loss - 2 * recent[-2] + recent[-3]) / 2 - self.noise) / min(self.count - 2, MEMORY)
        # The lowest of many medians is lower than the level by luck alone, so a new low must beat the noise.
        if self.count <= SMOOTHING or median(recent) + self.noise < self.level:
            self.level = median(recent) + self.noise * (self.count > SMOOTHING)

    def noise_before(self, losses: list[float]) -> float:
        """Return the noise. While few entries have come, it is at least that of the `losses` ahead, within reason."""
        if self.count >= SETTLED:
            return self.noise
        ahead = _Baseline()
        for loss in filter(math.isfinite, losses):
            ahead.add(loss)
        return max(self.noise, min(ahead.noise, abs(self.level)))


def rises(log: Mapping[int, Entry], lag: int, faint: bool = False) -> Iterator[Rise]:
    """Yield each rise that most of the next few entries share. One bad batch is none.

    `faint` adds those that noise alone may explain, and that mean something only beside other evidence.
    """
    steps = [step for step in sorted(log) if log[step].loss is not None]
    raw = np.array([log[step].loss for step in steps], float)
    losses = np.where(np.isnan(raw), np.inf, raw).tolist()
    ahead = np.array([median_low(losses[at : at + SMOOTHING]) for at in range(len(losses))])
    start = next(filter(math.isfinite, losses), math.nan)
    baseline, at = _Baseline(), 0
    while at < len(steps):
        left = len(steps) - at  # near the end, few entries can bear a rise out
        doubt = FAINT if faint and left > 1 else 2 if left < SMOOTHING else 1
        level, noise = baseline.level, baseline.noise_before(losses[at : at + NEW_LEVEL])
        margin = max(OF_LEVEL * abs(level), doubt * OF_NOISE * noise, OF_DESCENT * (start - level))
        if not _starts_rise(min(losses[at : at + 2]) - level, float(ahead[at]) - level, margin):
            if math.isfinite(losses[at]):
                baseline.add(losses[at])
            at += 1
            continue
        is_down = (ahead[at:] <= level + margin / 2) & (raw[at:] <= level + margin)
        length = int(is_down.argmax()) or len(is_down)
        high, end = raw[at : at + length], steps[at + length] if is_down.any() else None
        is_overcome = bool(median(losses[-SMOOTHING:]) < level - margin)
        is_ruinous = end is None and _is_ruinous(high, level, start)
        is_steep = bool(ahead[at : at + length].max() > level + 2 * margin)
        yield Rise(steps[at], end, level, float(np.fmax.reduce(high)), is_steep, is_overcome, is_ruinous, lag)
        if length > NEW_LEVEL:  # the run may have a new level, as on new data, and can rise from that too
            baseline = _Baseline()
        at += min(length, NEW_LEVEL)


def _starts_rise(height: float, ahead: float, margin: float) -> bool:
    """Say whether an entry is the first of a rise, and not just noise that came shortly before a far higher one."""
    return min(height, ahead) > margin and (height > 2 * margin or height > ahead / 2)


def _is_ruinous(high: np.ndarray, level: float, start: float) -> bool:
    """Say whether the loss ends as NaN or far above its level. One entry alone may be of a bad batch."""
    limit, last = max(start, RUINOUS * level, level + LEAST_RUINOUS), high[-SMOOTHING:]
    return len(last) > 1 and not np.median(last) <= limit


def has_fallen(log: Mapping[int, Entry], first: int, last: int) -> bool:
    """Say whether the log shows a clearly lower loss for the weights of step `last` than for those of `first`."""
    entries = sorted((step, entry.loss) for step, entry in log.items() if entry.loss is not None)
    before = [loss for step, loss in entries if step <= first + 1] or [loss for _, loss in entries[:1]]
    after = [loss for step, loss in entries if first + 1 < step <= last + 1]
    return bool(after) and median(after[-3:]) < (1 - FALL) * median(before[-3:])
