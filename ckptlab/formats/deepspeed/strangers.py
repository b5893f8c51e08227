"""Optimizer files of another step, run, world size or rank. None records its step, but each has other marks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.formats.agreement import require_agreement, step_count
from ckptlab.formats.deepspeed.job import Job, Part, zero_section
from ckptlab.formats.deepspeed.partitions import FlatGroup, states_of
from ckptlab.formats.reading import Reading
from ckptlab.layout.table import MASTER
from ckptlab.storage.plain import plain
from ckptlab.storage.unpickling import fields

# Other settings, such as paths, may differ between the ranks of one run.
RUN_SETTINGS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


def note_strangers(reading: Reading, job: Job) -> None:
    """Each gets a fault, and is then taken as lost."""
    saved = {file: fields(one.get("optimizer_state_dict")) for file, one in job.optimizer_files.items()}
    steps = job.metadata.get("global_steps")
    require_agreement(reading, "a partition count of", {f: _partitions(one) for f, one in saved.items()}, job.grid.dp)
    counts = {file: step_count(states_of(one, 0).get("step")) for file, one in saved.items()}
    taken = steps - (step_count(job.metadata.get("skipped_steps")) or 0) if isinstance(steps, int) else None
    require_agreement(reading, "a step count of", counts, taken)
    for key in RUN_SETTINGS:
        values = {file: _setting(fields(one.get("ds_config")), key) for file, one in job.optimizer_files.items()}
        require_agreement(reading, f"the {key}", values, _setting(job.config, key))
    strangers = {fault.file for fault in reading.faults}
    lost = {id(one) for file, one in saved.items() if str(file) in strangers}
    for part in job.parts:
        part.optimizers = [{} if id(one) in lost else one for one in part.optimizers]


def note_swapped(reading: Reading, job: Job, part: Part, group: FlatGroup) -> None:
    """At stages 1 and 2 a file lists the slices that it holds. Those of another rank mean that it has been misnamed."""
    if group.per_parameter or len(group.ranks) != job.grid.dp or zero_section(job.config).get("round_robin_gradients"):
        return
    expected: list[set[tuple[str, Any]]] = [set() for _ in group.ranks]
    for name, spread in zip(group.shapes, group.partitions.spreads, strict=True):
        for at, count in zip(spread.part.tolist(), (spread.stop - spread.start).tolist(), strict=True):
            expected[at].add((name, count))
    for rank, saved, states, own in zip(group.ranks, part.optimizers, group.states, expected, strict=True):
        mappings = saved.get("param_slice_mappings") or ()
        slices = mappings[group.index] if group.index < len(mappings) else {}
        listed = {(name, fields(address).get("numel")) for name, address in slices.items()}
        if listed and listed != own and listed in expected:
            file, other = states[MASTER].record.file, group.ranks[expected.index(listed)]
            message = (
                f"{file} holds the partition of rank {other}, not of rank {rank}. Give each file its own name back."
            )
            reading.fault("foreign-file", message, file, rank)


def _partitions(saved: Mapping[str, Any]) -> int | None:
    """Groups of experts have fewer."""
    counts = saved.get("partition_count")
    return max(counts, default=None) if isinstance(counts, list) else counts


def _setting(config: Mapping[str, Any], key: str) -> str | None:
    return str(plain(config[key])) if key in config else None
