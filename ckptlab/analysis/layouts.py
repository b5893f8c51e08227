"""Every way to lay a model on a number of GPUs, with what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from ckptlab.analysis import memory
from ckptlab.analysis.abridging import abridged
from ckptlab.analysis.frames import TEXT, frame_of
from ckptlab.analysis.model_sizes import ModelSizes
from ckptlab.analysis.problems import problems
from ckptlab.analysis.traffic import pipeline, step_of
from ckptlab.analysis.training import TrainingSetup
from ckptlab.analysis.workload import Workload
from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import UNNAMED
from ckptlab.core.topology import AXES, Grid, Topology
from ckptlab.formats.writers import FOR_ANY_SOURCE, WRITERS, own_format
from ckptlab.models.experts import has_experts
from ckptlab.models.quantised import quantised_weights
from ckptlab.pipeline.renaming import model_for
from ckptlab.sharding.plan import ShardingPlan, target_states
from ckptlab.sharding.planning import Planner
from ckptlab.view.view import View

DEGREES = [*AXES, "zero_stage"]
COSTS = ["accumulation", "memory_bytes", "traffic_bytes", "bubble", "reshape_bytes"]
USUAL_NODE, TOLERABLE_BUBBLE = 8, 0.2
BY_NAME = {"deepspeed": "universal", "megatron-legacy": "megatron-dist"}  # a framework's format for any degrees
IMPORTING = "megatron-dist"
USUAL_FIGURES = {"micro_batch": 1, "seq_len": 2048}


def for_comparison(index: CheckpointIndex, workload: Workload, gpus: int, accumulation_given: bool) -> Workload:
    """Fill in a workload's unknown figures. `accumulation` becomes that of plain data parallelism on these GPUs."""
    workload = workload.assuming(**USUAL_FIGURES, **({"top_k": 2} if has_experts(index.table.by_name) else {}))
    steps = workload.accumulation or 1
    return replace(
        workload,
        accumulation=steps if accumulation_given else -(-steps * (index.topology.dp or 1) // gpus),
        gpus_per_node=workload.gpus_per_node or USUAL_NODE,
    )


class Advisor:
    def __init__(self, index: CheckpointIndex, workload: Workload) -> None:
        self._model, self._workload = ModelSizes(index, workload), workload
        self._abridged, self._index = self._model.abridged, self._model.index
        self._plan = Planner(self._index).plan
        self._reasons: dict[Topology, str | None] = {}
        self._written: dict[tuple[int, int | None], int] = {}

    def layouts(self, gpus: int, limit: int | None, illegal: bool) -> pd.DataFrame:
        rows, notes = [], dict.fromkeys(self._workload.notes)
        for topology in self._candidates(gpus):
            row = dict(zip(DEGREES, vars(topology).values(), strict=True))
            if (reason := self._reason(topology)) is None:
                rows.append(row | self._costs(topology, notes))
            elif illegal:
                rows.append(row | {"reason": reason})
        dtypes: dict[str, Any] = dict.fromkeys(DEGREES, "int64") | dict.fromkeys(COSTS, "Int64" if illegal else "int64")
        dtypes |= {"zero_stage": "Int64", "bubble": "float64", "format": TEXT, "reason": TEXT}
        frame = frame_of(([row.get(column) for column in dtypes] for row in rows), dtypes)
        if limit is not None:
            frame.insert(len(frame.columns) - 1, "fits", frame["memory_bytes"] <= limit)
        frame = _ranked(frame, limit, self._workload.gpus_per_node or USUAL_NODE, own_format(self._index))
        frame.attrs = {"notes": list(notes), "gpu_memory": limit}
        return frame if illegal else frame.drop(columns="reason")

    def _candidates(self, gpus: int) -> Iterator[Topology]:
        divisors = [degree for degree in range(1, gpus + 1) if not gpus % degree]
        stages = [None] * (self._index.training.framework == "fsdp" and self._workload.stage is None) + [0, 1, 2, 3]
        for tp, pp in itertools.product(divisors, divisors):
            if not gpus % (tp * pp):
                dp = gpus // (tp * pp)
                eps = [ep for ep in divisors if not dp % ep] if self._model.experts else [1]
                yield from (Topology(tp, pp, dp, ep, stage) for ep in eps for stage in stages)

    def _reason(self, topology: Topology) -> str | None:
        """Say why a layout is illegal, if it is. That depends on each axis alone, so each degree is tried once."""
        tp, pp, _, ep, stage = vars(topology).values()
        for alone in (Topology(tp=tp), Topology(pp=pp, zero_stage=stage), Topology(dp=ep, ep=ep)):
            if alone not in self._reasons:
                self._reasons[alone] = next(self._errors(self._plan(alone)), None)
            if self._reasons[alone]:
                return self._reasons[alone]
        if stage == 3 and ep > 1:
            return "DeepSpeed's expert parallelism does not run with ZeRO stage 3. Choose stage 0 to 2, or ep=1."
        return None

    def _errors(self, plan: ShardingPlan) -> Iterator[str]:
        yield from (
            one.message for one in problems(self._index, plan, self._abridged.repeats) if one.severity == "error"
        )
        if plan.grid.tp > 1 and all(cut.axis is None for cut in plan.cuts.values()):
            yield "Nothing says how to cut the tensors. Give the hint 'split_axis'."

    def _costs(self, topology: Topology, notes: dict[str, None]) -> dict[str, Any]:
        plan = self._plan(topology)
        steps = (self._workload.accumulation or 1) * plan.grid.tp * plan.grid.pp  # the same global batch
        run = TrainingSetup(self._model, plan, replace(self._workload, accumulation=steps))
        step = step_of(run)
        caveats = set(run.caveats())  # of this row alone
        notes |= dict.fromkeys(note for note in (*step.notes, *memory.notes(run)) if note not in caveats)
        if plan.grid.tp > 1 and not self._index.model.heads:
            notes["The number of heads is not saved, so some tp may cut through one. Give the hint 'heads'."] = None
        return {
            "accumulation": steps,
            "memory_bytes": max(memory.holding(run, part).on_gpu for part in run.parts),
            "traffic_bytes": max(sum(call.wire_bytes for call in calls) for _, calls in step.calls),
            "bubble": pipeline.bubble(run),
            "reshape_bytes": self._reshape_bytes(plan),
            "format": self._format(plan),
        }

    def _format(self, plan: ShardingPlan) -> str | None:
        """Return the format nearest to the source's in which the layout can be written and resumed."""
        own, view = own_format(self._index), View.of(self._index)

        def serves(name: str | None) -> bool:
            writer = WRITERS.get(name or "")
            return writer is not None and not any(map(_bars_a_resume, writer.problems(view, plan)))

        if nearest := next(filter(serves, (own, BY_NAME.get(own))), None):
            return nearest
        return IMPORTING if self._can_import(plan) else next(filter(serves, FOR_ANY_SOURCE), None)

    @cached_property
    def _imported(self) -> tuple[View, Planner] | None:
        """The model under Megatron's names, abridged to be planned for; or None if it cannot be imported."""
        if quantised_weights(self._index):  # Megatron loads none, and saying so takes a pass over the whole model
            return None
        model = model_for(self._abridged.whole, WRITERS[IMPORTING], {})
        if not model.is_renamed:
            return None
        index = abridged(model.view.index).index
        return replace(model.view, index=index), Planner(index, index.cuts)

    def _can_import(self, plan: ShardingPlan) -> bool:
        """Say whether the layout cuts the model itself, which takes a trainer such as Megatron, and fits Megatron."""
        grid = plan.grid
        if grid.tp * grid.pp * grid.ep == 1 or plan.zero_stage not in (0, 1) or self._imported is None:
            return False
        view, planner = self._imported
        theirs = planner.plan(Topology(**vars(grid), zero_stage=plan.zero_stage))
        return not any(map(_bars_a_resume, [*problems(view.index, theirs), *WRITERS[IMPORTING].problems(view, theirs)]))

    def _reshape_bytes(self, plan: ShardingPlan) -> int:
        """Each element of each state that the new checkpoint would have, once."""
        table, saved = self._index.table, self._index.topology
        if saved.dp and plan.grid == Grid.of(saved) and plan.zero_stage == saved.zero_stage:
            return 0
        if (key := (plan.grid.tp, plan.zero_stage)) not in self._written:
            trained = {name for group in plan.groups for name in group}
            states = (info for name in plan.shapes for info, _ in target_states(table, plan, name, name in trained))
            unnamed = (info for info in table.tensors if info.state == UNNAMED)
            self._written[key] = sum(
                info.nbytes * self._abridged.repeats(info.name) for info in itertools.chain(states, unnamed)
            )
        return self._written[key]


def _bars_a_resume(finding: Finding) -> bool:
    return finding.severity == "error" or finding.code == "experts-by-name"


def _ranked(frame: pd.DataFrame, limit: int | None, node: int, own: str) -> pd.DataFrame:
    keys = {
        "illegal": frame["reason"].notna(),
        "excess": (frame["memory_bytes"] - (math.inf if limit is None else limit)).clip(lower=0),
        "unwritten": frame["format"].isna(),
        "converted": ~frame["format"].isin([own]),
        "spans nodes": frame["tp"] > node,
        "bubble": frame["bubble"].clip(lower=TOLERABLE_BUBBLE),
        "traffic": frame["traffic_bytes"],
        "memory": frame["memory_bytes"],
    }
    return frame.loc[pd.DataFrame(keys).sort_values(list(keys)).index].reset_index(drop=True)
