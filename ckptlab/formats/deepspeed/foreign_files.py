"""Optimizer files of another step, run, world size or rank. None records its step, but each has other marks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptlab.core.table import MASTER
from ckptlab.formats.common.agreement import require_agreement, step_count
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank, zero_section
from ckptlab.formats.deepspeed.partitions import FlatGroup, states_of
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File

# Other settings, such as paths, may differ between the ranks of one run.
RUN_SETTINGS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
# torch.save puts a zip's records in a folder named after the file, so the first record tells its first name.
FIRST_NAME = re.compile(rb"zero_pp_rank_([0-9]+)_?mp_rank_([0-9]+)_optim_states/")
FIRST_NAME_BYTES = 128


def note_foreign_files(builder: IndexBuilder, job: DeepSpeedJob) -> None:
    """Fault each optimizer file that disagrees with the others, and then take it as lost."""
    saved = {file: fields(one.get("optimizer_state_dict")) for file, one in job.optimizer_files.items()}
    steps = job.metadata.get("global_steps")
    require_agreement(builder, "a partition count of", {f: _partitions(one) for f, one in saved.items()}, job.grid.dp)
    counts = {file: step_count(states_of(one, 0).get("step")) for file, one in saved.items()}
    taken = steps - (step_count(job.metadata.get("skipped_steps")) or 0) if isinstance(steps, int) else None
    require_agreement(builder, "a step count of", counts, taken)
    for key in RUN_SETTINGS:
        values = {file: _setting(fields(one.get("ds_config")), key) for file, one in job.optimizer_files.items()}
        require_agreement(builder, f"the {key}", values, _setting(job.config, key))
    _note_renamed(builder, [file for file, one in saved.items() if one])
    foreign_files = {fault.file for fault in builder.faults}
    lost = {id(one) for file, one in saved.items() if str(file) in foreign_files}
    for part in job.parts:
        part.optimizers = [{} if id(one) in lost else one for one in part.optimizers]


def _note_renamed(builder: IndexBuilder, files: Iterable[File]) -> None:
    """Fault each file whose zip was saved under another rank's name. At stage 3 nothing else shows its rank."""
    blamed = {fault.file for fault in builder.faults}
    for file in files:
        then, now = FIRST_NAME.search(file.head(FIRST_NAME_BYTES)), names.OPTIMIZER_STATES.fullmatch(file.name)
        if not (then and now) or str(file) in blamed:
            continue
        data, model = map(int, then.groups())
        if (data, model) != (int(now["data"]), int(now["model"])):
            first_name = names.optimizer_states(now["prefix"], model, data)
            message = f"{file} was saved as {first_name}, by another rank. Give each file its own name back."
            builder.fault("foreign-file", message, file, builder.rank_of(file))


def note_swapped(
    builder: IndexBuilder, job: DeepSpeedJob, part: ModelParallelRank, groups: Sequence[FlatGroup]
) -> None:
    """Fault each file of stage 1 or 2 that lists another rank's slices. That shows even if its zip has no name."""
    if job.partitions_weights or zero_section(job.config).get("round_robin_gradients"):
        return
    shared_by_all = (group for group in groups if len(group.ranks) == job.grid.dp)
    swapped = {rank: (file, other) for group in shared_by_all for rank, file, other in _misplaced(part, group)}
    for rank, (file, other) in swapped.items():
        message = f"{file} holds the partition of rank {other}, not of rank {rank}. Give each file its own name back."
        builder.fault("foreign-file", message, file, rank)
    for group in groups:  # they are taken as lost
        group.states = [{} if rank in swapped else one for rank, one in zip(group.ranks, group.states, strict=True)]


def _misplaced(part: ModelParallelRank, group: FlatGroup) -> Iterator[tuple[int, File, int]]:
    """Each rank whose file lists another rank's slices, with that file and that rank."""
    expected: list[set[tuple[str, Any]]] = [set() for _ in group.ranks]
    for name, spread in zip(group.shapes, group.partitions.spreads, strict=True):
        for at in spread.parts:
            start, stop = spread.span_of(at)
            expected[at].add((name, stop - start))
    for rank, saved, states, own in zip(group.ranks, part.optimizers, group.states, expected, strict=True):
        mappings = saved.get("param_slice_mappings") or ()
        slices = mappings[group.index] if group.index < len(mappings) else {}
        listed = {(name, fields(address).get("numel")) for name, address in slices.items()}
        if listed and listed != own and listed in expected:
            yield rank, states[MASTER].record.file, group.ranks[expected.index(listed)]


def _partitions(saved: Mapping[str, Any]) -> int | None:
    """Return the largest count of partitions among the groups, since those of experts have fewer."""
    counts = saved.get("partition_count")
    return max(counts, default=None) if isinstance(counts, list) else counts


def _setting(config: Mapping[str, Any], key: str) -> str | None:
    return str(plain(config[key])) if key in config else None
