"""A run's verdict, built a step at a time, so that only a few steps' figures are ever held."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptlab.analysis.runs.kernels import Floats
from ckptlab.analysis.runs.logged import Entry
from ckptlab.analysis.runs.loss import Rise, has_fallen, rises
from ckptlab.analysis.runs.measuring import Figures
from ckptlab.analysis.runs.parts import NO_EXPERT, Part
from ckptlab.analysis.runs.trend import Departure, Interval, Motion, Trend, faults_of
from ckptlab.basics.units import plural

MOST_LAYERS = 8  # that are listed for one step
RETURNED = 0.5  # of a departure's distance; training cannot undo that much of it in one interval
SPEEDUP, SWELLING = 3, 1.5  # of the whole model; either shows that a rise of the loss comes from the weights
IDLE = {"Adam step": 0.01, "update": 0.05}  # of a busy expert's


class RunFinding(NamedTuple):
    severity: str
    code: str
    step: int | None
    layer: str | None
    expert: int | None
    name: str | None
    message: str


class Verdict(NamedTuple):
    findings: list[RunFinding]  # those of the suspect come first
    suspect: RunFinding | None  # where the run went wrong; every step from there on is ruled out
    damaged: Mapping[int, str]  # steps that are bad on their own, and why

    def against(self, step: int) -> str | None:
        """Return why a step is ruled out, if it is."""
        if self.suspect is None or self.suspect.step is None or step < self.suspect.step:
            return self.damaged.get(step)
        later = f"Step {step:,} comes after the run left its trend at step {self.suspect.step:,}."
        return self.suspect.message if step == self.suspect.step else later


class Judge:
    """Takes a run's steps in order. Given none, it judges by the logged loss alone."""

    def __init__(self, log: Mapping[int, Entry], steps: Sequence[int], lag: int = 1) -> None:
        self._rises, self._faint_rises = list(rises(log, lag)), list(rises(log, lag, faint=True))
        self._log = log
        self._trend: Trend | None = None
        self._motions: dict[int, Motion | None] = dict.fromkeys(steps)
        self._unread: dict[int, str] = {}
        self.measured: set[int] = set()
        self.renamed: list[int] = []  # steps with weights that the step before has under no such name and size
        self._off: dict[int, list[Departure]] = {}  # the steps since the trend's last, all of which are off it
        self._distances: dict[Part, float] = {}  # how far the first of those moved the parts that departed
        self._damaged: dict[int, list[Departure]] = {}
        self._idle: list[RunFinding] = []
        self._turned = np.empty(0)  # how far each part of the trend's last step turned in the interval before it

    def skip(self, step: int, reason: str) -> None:
        """Note a step that could not be read."""
        self._unread[step] = reason

    def add(self, step: int, figures: Figures) -> None:
        self.measured.add(step)
        found = faults_of(step, figures)
        interval = Interval(self._trend, step, figures) if self._trend else None
        self._motions[step] = interval.motion if interval else None
        if self._trend and interval:
            self.renamed += [step] * interval.has_new_weights
            departures = interval.departures(is_learning=False)
            if departures and not any(rise.covers(step) for rise in self._rises):
                departures = interval.departures(has_fallen(self._log, self._trend.step, step))
            departed = {one.part for one in departures}
            found = departures + [one for one in found if one.code == "not-finite" or one.part not in departed]
        moved = dict(zip(figures.parts, interval.moved.tolist(), strict=True)) if interval else {}
        if found and not self._off:
            self._distances = {one.part: moved.get(one.part, np.nan) for one in found if one.code != "not-finite"}
        if found or not self._has_returned(moved):
            self._off[step] = _by_layer(found)
            return
        self._damaged, self._off = self._damaged | self._off, {}
        self._idle = list(_idle_experts(step, figures, self._recent_turns(figures)))
        self._trend = interval.next_trend if interval else Trend.starting(step, figures)

    def _recent_turns(self, figures: Figures) -> Floats:
        """Note the new interval, and return each part's larger turn in the last two. It is NaN until there are two."""
        if self._trend is None:
            self._turned = np.full(len(figures.parts), np.nan)
            return self._turned
        earlier = np.append(self._turned, np.nan)[figures.positions_in(self._trend.figures)]
        self._turned = figures.turned_from(self._trend.figures)
        return np.maximum(earlier, self._turned)

    def _has_returned(self, moved: Mapping[Part, float]) -> bool:
        """Say whether a step that looks sound cannot descend from those that did not, which are then damaged files."""
        if not self._off or not self._distances or self._trend is None:  # training never turns a NaN back into a number
            return True
        is_back = (moved.get(part, np.inf) < RETURNED * distance for part, distance in self._distances.items())
        return len(self._off) == 1 and all(is_back)

    def verdict(self) -> Verdict:
        departures = next(iter(self._off.values()), [])
        errors = [_finding(one, "At step {:,}, layer {} left the run's trend") for one in departures]
        diverged = [self._from_its_start(rise) for rise in self._rises if self._has_diverged(rise)]
        diverged += filter(self._has_swelled, self._faint_rises)
        errors += [self._divergence(min(diverged, key=lambda rise: rise.first))] if diverged else []
        warnings = [
            RunFinding("warning", "loss-rose", steps[0], None, None, None, str(rise))
            for rise in self._rises
            if rise.is_steep and (steps := self._steps_in(rise)) and all(rise.first < one.first for one in diverged)
        ]
        errors.sort(key=lambda one: one.step or 0)
        opening = "Step {:,} is damaged in layer {}, though the run went on soundly"
        damaged = {step: _finding(found[0]._replace(step=step), opening) for step, found in self._damaged.items()}
        damaged |= {
            step: RunFinding("error", "damaged-step", step, None, None, None, why) for step, why in self._unread.items()
        }
        findings = [*errors, *damaged.values(), *warnings, *self._idle]
        return Verdict(findings, next(iter(errors), None), {step: one.message for step, one in damaged.items()})

    def _steps_in(self, rise: Rise) -> list[int]:
        return [step for step in self._motions if rise.covers(step)]

    def _motions_in(self, rise: Rise) -> list[Motion]:
        """Return how the model moved as the loss began to rise."""
        return list(filter(None, (self._motions[step] for step in self._steps_in(rise)[:2])))

    def _has_diverged(self, rise: Rise) -> bool:
        """Say whether a rise lasts, and is either ruinous or came with a change in the weights. New data makes none."""
        if rise.end is not None or not (steps := self._steps_in(rise)):
            return False
        has_sped_up = any(motion.speedup > SPEEDUP for motion in self._motions_in(rise))
        return rise.is_ruinous or has_sped_up or any(step in self._off for step in steps[:2])

    def _from_its_start(self, rise: Rise) -> Rise:
        """Return the faint rise that led into this one, if it began at most one save earlier."""
        earlier = (one for one in self._faint_rises if one.end is None and one.first < rise.first)
        return next((one for one in earlier if len(self._steps_in(one)) <= len(self._steps_in(rise)) + 1), rise)

    def _has_swelled(self, rise: Rise) -> bool:
        """Say whether the whole model grew as the loss rose, and learnt no more after that."""
        swellings = [motion for motion in self._motions_in(rise) if motion.growth > SWELLING]
        return not rise.is_overcome and any(rise.is_steep or motion.speedup > SPEEDUP for motion in swellings)

    def _divergence(self, rise: Rise) -> RunFinding:
        """Name the part that moved furthest as the loss rose."""
        steps, motions = self._steps_in(rise), self._motions_in(rise)
        message = f"At step {steps[0]:,}, the run has diverged. {rise}"
        if (furthest := next((motion.furthest for motion in motions if motion.furthest), None)) is None:
            return RunFinding("error", "diverged", steps[0], None, None, None, message)
        message += f" Layer {furthest.part.layer} moved furthest: {furthest.part} {furthest.text}."
        return RunFinding("error", "diverged", steps[0], *_place(furthest.part), message)


def _by_layer(found: Sequence[Departure]) -> list[Departure]:
    """Keep the earliest and gravest departure of each layer, for the first few layers in that order."""
    first: dict[str, Departure] = {}
    for one in sorted(found, key=lambda one: (one.step, one.code == "not-finite", -one.gravity)):
        first.setdefault(one.part.layer, one)
    kept = list(first.values())[:MOST_LAYERS]
    if len(kept) > 1:
        rank = f"It is the gravest of {plural(len(first), 'layer')}"
        if kept[0].code == "not-finite" and kept[0].gravity == kept[1].gravity:  # one backward pass spreads a NaN
            rank = f"They have spread to {plural(len(first), 'layer')}, so they may have begun in another"
        kept[0] = kept[0]._replace(text=f"{kept[0].text}. {rank}")
    return kept


def _place(part: Part) -> tuple[str, int | None, str]:
    return part.layer, None if part.expert == NO_EXPERT else part.expert, part.name


def _finding(one: Departure, opening: str) -> RunFinding:
    message = f"{opening.format(one.step, one.part.layer)}: {one.part} {one.text}."
    return RunFinding("error", one.code, one.step, *_place(one.part), message)


def _idle_experts(step: int, figures: Figures, turns: Floats) -> Iterator[RunFinding]:
    """Find the experts that no longer learn: Adam's ratio has died away, or their weights at most decay."""
    layers: dict[str, dict[int, list[int]]] = {}
    for row, part in enumerate(figures.parts):
        if part.expert != NO_EXPERT:
            layers.setdefault(part.layer, {}).setdefault(part.expert, []).append(row)
    signs = {"Adam step": figures.adam_ratio, "update": turns}
    for layer, experts in layers.items():
        idle: dict[int, str] = {}
        for sign, values in signs.items():
            own = {expert: float(np.fmax.reduce(values[rows])) for expert, rows in experts.items()}
            usual = float(np.quantile(list(own.values()), 0.75))
            for expert in (expert for expert, value in own.items() if value < IDLE[sign] * usual):
                idle.setdefault(expert, f"its {sign} is {own[expert] / usual:.2g} of")
        for expert, evidence in sorted(idle.items()):
            message = (
                f"At step {step:,}, expert {expert} of layer {layer} is not learning: {evidence} a busy "
                "expert's. The router may send it no tokens."
            )
            yield RunFinding("warning", "dead-expert", step, layer, expert, None, message)
