"""Reading one step, once, into a few figures for each of its parts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.analysis.runs import kernels
from ckptlab.analysis.runs.kernels import BUCKETS, LARGEST, NON_FINITE, NORM, SKETCH, Floats
from ckptlab.analysis.runs.logged import number
from ckptlab.analysis.runs.parts import Part, parts_of
from ckptlab.basics.limits import current_limits
from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.core.table import ADAM_MOMENTS, WEIGHT
from ckptlab.engine.devices import DEVICE
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

USUAL_EPSILON = 1e-8
ROUNDING = 1e-6  # of a sketch, relative to the norm; a smaller distance is none


class Figures(NamedTuple):
    """What was measured of a step. Each array has a row for each part, and NaN where the part lacks that state."""

    parts: Sequence[Part]
    rms: Floats  # the root mean square of the weights
    largest: Floats
    sketch: NDArray[np.float32]  # of the weights divided by their norm, so that it cannot overflow
    adam_ratio: Floats  # the root mean square of Adam's corrected m / (sqrt(v) + eps)
    rate: Floats  # the learning rate of the part's group
    bad_weights: Floats  # how many of the elements that were read are not finite
    bad_state: Floats  # the same, of the optimizer's state
    read: Floats  # the share of the elements that was read

    def positions_in(self, other: Figures) -> NDArray[np.intp]:
        """Return each part's row in `other`, or -1 if it has none."""
        rows = {part: row for row, part in enumerate(other.parts)}
        return np.array([rows.get(part, -1) for part in self.parts], np.intp)

    def moved_from(self, other: Figures) -> Floats:
        """Estimate the root mean square of each part's change since `other`. It is NaN where they do not compare."""
        moved, rows = np.full(len(self.parts), np.nan), self.positions_in(other)
        shared = np.flatnonzero(rows >= 0)
        for ours in np.array_split(shared, len(shared) // 4096 + 1):  # in batches, which bounds the memory
            theirs = rows[ours]
            scale = np.maximum(np.maximum(self.rms[ours], other.rms[theirs]), np.finfo(float).tiny)[:, None]
            gap = self.sketch[ours] * (self.rms[ours, None] / scale)
            gap -= other.sketch[theirs] * (other.rms[theirs, None] / scale)
            relative = np.linalg.norm(gap, axis=1)
            is_sound = self.bad_weights[ours] + other.bad_weights[theirs] == 0
            moved[ours] = np.where(is_sound, relative * (relative > ROUNDING) * scale[:, 0], np.nan)
        return moved

    def turned_from(self, other: Figures) -> Floats:
        """Estimate the change of each part's direction, which weight decay leaves alone."""
        return self._replace(rms=np.sign(self.rms)).moved_from(other._replace(rms=np.sign(other.rms)))


class Adam(NamedTuple):
    """The settings of a parameter group, as they act on its moments at this step."""

    rate: float
    epsilon: float  # to be added to the root of the uncorrected second moment
    correction: float  # for the bias of both moments

    @classmethod
    def of(cls, group: Group, step: int | None) -> Adam:
        settings = group.settings
        rate, epsilon = number(settings.get("lr")), number(settings.get("eps")) or USUAL_EPSILON
        count = number(plain(group.scalars.get("step", settings.get("step", step)))) or 0
        betas = settings.get("betas") if settings.get("bias_correction", True) and count >= 1 else None
        betas = [number(beta) or 0 for beta in betas[:2]] if isinstance(betas, list | tuple) else []
        first, second = [1 - beta**count if 0 <= beta < 1 else 1 for beta in (*betas, 0, 0)[:2]] if betas else (1, 1)
        return cls(math.nan if rate is None else rate, epsilon * math.sqrt(second), math.sqrt(second) / first)


def measure(view: View, share: float, options: JobOptions) -> Figures:
    """Read `share` of each tensor of a step."""
    listed = list(parts_of(view, share))
    parts, adam = [part for part, _ in listed], _adam_by_name(view.index)
    nbytes = sum(one.nbytes for _, states in listed for one in states.values())
    wanted = DEVICE.clean(options.device)
    on_cpu = wanted == ["cpu"] or (wanted == ["auto"] and nbytes < current_limits().gpu_from_bytes)
    scans, owners = [], list[tuple[int, str]]()
    for row, (part, states) in enumerate(listed):
        for kind, kernel, inputs in _reads(states, adam(part.name).epsilon):
            scans.append(_scan(kernel, inputs, on_cpu))
            owners.append((row, kind))

    figures = _blank(parts)
    for position, total in _totals(scans, view, options):
        (row, kind), count = owners[position], scans[position].inputs[0].numel
        rms = total[NORM] / math.sqrt(count)
        (figures.bad_weights if kind == WEIGHT else figures.bad_state)[row] += total[NON_FINITE]
        figures.read[row] = max(figures.read[row], min(count / parts[row].numel, 1))
        if kind == WEIGHT:
            figures.rms[row], figures.largest[row] = rms, total[LARGEST]
            figures.sketch[row] = total[SKETCH] / (total[NORM] or 1)
        elif kind == "adam":
            settings = adam(parts[row].name)
            figures.adam_ratio[row], figures.rate[row] = rms * settings.correction, settings.rate
    return figures


def _blank(parts: Sequence[Part]) -> Figures:
    unknown, none = partial(np.full, len(parts), np.nan), partial(np.zeros, len(parts))
    sketch = np.zeros((len(parts), BUCKETS), np.float32)
    return Figures(parts, unknown(), unknown(), sketch, unknown(), unknown(), none(), none(), none())


def _adam_by_name(index: CheckpointIndex) -> Callable[[str], Adam]:
    """Return a lookup of each name's Adam settings. A name that no group lists takes the first group's."""
    groups = index.training.groups or [Group((), {})]
    settings = [Adam.of(group, index.step) for group in groups]
    by_name = {name: one for group, one in zip(groups, settings, strict=True) for name in group.names}
    return lambda name: by_name.get(name, settings[0])


def _reads(states: dict[str, Expression], epsilon: float) -> Iterator[tuple[str, Any, tuple[Expression, ...]]]:
    """Yield what a part's states are read for, with the kernel and its inputs."""
    moments = tuple(states[state] for state in ADAM_MOMENTS if state in states)
    is_adam = len(moments) == len(ADAM_MOMENTS) and moments[0].numel == moments[1].numel
    if is_adam:
        yield "adam", partial(kernels.adam_figures, epsilon), moments
    for state, tensor in states.items():
        if state == WEIGHT:
            yield WEIGHT, kernels.weight_figures, (tensor,)
        elif not (is_adam and state in ADAM_MOMENTS):
            yield "other", kernels.other_figures, (tensor,)


def _scan(kernel: Any, inputs: tuple[Expression, ...], on_cpu: bool) -> Scan:
    if on_cpu and all(one.is_copy and one.dtype in TRAINING_FLOATS for one in inputs):
        return Scan(kernels.OnBytes(kernel, tuple(one.dtype for one in inputs)), inputs, raw=True, takes_start=True)
    return Scan(kernels.OnDevice(kernel), inputs, error_scale=kernels.error_scale, takes_start=True)


def _totals(scans: Sequence[Scan], view: View, options: JobOptions) -> Iterator[tuple[int, Floats]]:
    """Yield the position of each scan, with the figures of all its chunks together."""
    chunks = run_scans("Measuring", scans, view.files, options)
    for position, own in itertools.groupby(chunks, key=lambda chunk: chunk.scan):
        yield position, functools.reduce(_merged, (np.asarray(chunk.result) for chunk in own))


def _merged(a: Floats, b: Floats) -> Floats:
    total = a + b
    total[LARGEST], total[NORM] = max(a[LARGEST], b[LARGEST]), math.hypot(a[NORM], b[NORM])
    return total
