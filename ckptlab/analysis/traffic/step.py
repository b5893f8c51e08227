"""All the collectives of one optimizer step, and what they leave out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptlab.analysis.traffic import data, experts, pipeline, tensor
from ckptlab.analysis.traffic.collectives import Collective
from ckptlab.analysis.training import MissingFigureError, RankGroup, TrainingSetup
from ckptlab.core.regions import Ints
from ckptlab.errors import CkptlabError
from ckptlab.models.experts import is_stack_of_experts

AXES = {"data": data, "tensor": tensor, "pipeline": pipeline, "expert": experts}


class StepTraffic(NamedTuple):
    run: TrainingSetup
    calls: list[tuple[Ints, list[Collective]]]  # ranks of the grid, and what each of them calls
    notes: list[str]


def step_of(run: TrainingSetup, partial: bool = False) -> StepTraffic:
    """Gather the collectives of one step. With `partial`, an axis that lacks a figure is left out with a note."""
    missing: dict[str, CkptlabError] = {}
    calls = [(part.ranks, _calls(run, part, missing)) for part in run.parts]
    if missing and partial and run.workload.accumulation is None:
        return step_of(replace(run, workload=run.workload.assuming(accumulation=1)), partial)
    axes: dict[str, list[str]] = {}
    for axis, cause in missing.items():
        axes.setdefault(str(cause), []).append(axis)
    gaps = [f"The {' and '.join(names)} traffic is left out. {cause}" for cause, names in axes.items()]
    if gaps and not partial:
        path, most = run.model.index.path, max(missing.values(), key=lambda error: len(error.options))
        needs = f"{path} has {' and '.join(missing)} traffic that cannot be worked out."
        raise CkptlabError(f"{needs} {most}; or partial=True for the rest.", path, *most.options)
    return StepTraffic(run, calls, [*gaps, *run.workload.notes, *_notes(run), *run.caveats()])


def at_capacity(step: StepTraffic) -> StepTraffic:
    """Return the same calls, as they would be with every expert full."""
    return step_of(replace(step.run, at_capacity=True), partial=True)


def _calls(run: TrainingSetup, part: RankGroup, missing: dict[str, CkptlabError]) -> list[Collective]:
    summed: dict[tuple[object, ...], Collective] = {}
    for axis, model in AXES.items():
        try:
            calls = list(model.collectives(run, part))
        except MissingFigureError as error:
            calls, missing[axis] = [], error
        for call in calls:
            if call.ring.size > 1 and (call.payload_bytes or call.paper):
                key = call.ring, call.op, call.what
                summed[key] = summed[key].plus(call) if key in summed else call
    return list(summed.values())


def _notes(run: TrainingSetup) -> Iterator[str]:
    grid, config = run.plan.grid, run.workload.config
    if run.style == "fsdp" and grid.dp > 1:
        yield (
            "This assumes FSDP2 on each block and on the root, computing in the saved dtype and reducing in every "
            "micro-batch. The files say none of that."
        )
    if grid.ep > 1 and config.get("moe_token_dispatcher_type", "alltoall") != "alltoall":
        yield f"This is the all-to-all way to the experts. The run used {config['moe_token_dispatcher_type']!r}."
    if grid.tp > 1 and not any(cut.axis is not None for cut in run.plan.cuts.values()):
        yield "Nothing says how the tensors are cut, so the tensor axis is left out. Give the hint 'split_axis'."
    if any(is_stack_of_experts(name, shape) for name, shape in run.plan.shapes.items()):
        yield "Experts that are stacked in one tensor are treated as dense layers."
    for key in ("context_parallel_size", "sequence_parallel_size"):
        if isinstance(config.get(key), int) and config[key] > 1:
            yield f"{key}={config[key]} is not modelled."
    if run.style == "deepspeed" and run.stage == 3 and run.workload.zero["mics_hierarchical_params_gather"]:
        yield "MiCS's hierarchical gather is shown as one ring."
