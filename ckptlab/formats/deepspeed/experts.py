"""Mixtures of experts. Expert files number experts globally; optimizers number each rank's own from 0."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.core.topology import MAX_RANKS
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, tensors_in
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank
from ckptlab.models.experts import expert_number, experts_of, with_expert_number
from ckptlab.storage.containers.plain import nested
from ckptlab.storage.containers.unpickling import fields

GROUP_NAME = re.compile(r"ep_size_([0-9]+)")


def data_ranks(job: DeepSpeedJob, ep: int, expert_rank: int) -> range:
    """The data ranks that hold the same experts."""
    dp = job.grid.dp
    if job.config.get("use_data_before_expert_parallelism"):
        return range(expert_rank * dp // ep, (expert_rank + 1) * dp // ep)
    return range(expert_rank, dp, ep)


def globally(local_names: Collection[str], expert_rank: int) -> dict[str, str]:
    """The global name of each name of one expert rank."""
    experts = experts_of(local_names) if expert_rank else {}  # the first rank's are global already
    return {
        name: with_expert_number(name, expert_rank * experts[name].count + experts[name].number)
        if name in experts
        else name
        for name in local_names
    }


def read_experts(builder: IndexBuilder, job: DeepSpeedJob) -> list[Tensors]:
    """Return each tensor rank's experts, and set the job's expert degree and its parts' `expert_optimizers`."""
    found = builder.folder.matching(names.EXPERT)
    if job.metadata.get("ds_autoep_layers"):
        raise UnsupportedError(f"{builder} was saved with AutoEP, which is not read. Convert it with DeepSpeed.")
    if not (found or job.metadata.get("num_experts")):
        return [{} for _ in job.parts]
    if job.grid.pp > 1:
        raise UnsupportedError(f"{builder} has experts in a pipeline, which is not read. Convert it with DeepSpeed.")
    ep = _degree(builder, job)
    job.grid = replace(job.grid, ep=ep)
    counts = job.metadata.get("num_experts")
    present = {(int(m["layer"] or 0), int(m["expert"]), int(m["model"])) for m, _ in found}
    if job.grid.tp > 1 and len(present) == len({key[:2] for key in present}):
        cause = f"{builder} has tensor parallelism with experts that it does not cut, which is not read"
        raise UnsupportedError(f"{cause}. Convert it with DeepSpeed.", builder)
    _require_every_expert(builder, job, counts if isinstance(counts, list) else [counts or 0], present)
    experts: list[Tensors] = [{} for _ in job.parts]
    for (match, file), saved in zip(found, builder.load_all([(f, None) for _, f in found], "weights"), strict=True):
        experts[int(match["model"])] |= tensors_in(saved or {}, file)
    for part, tensors in zip(job.parts, experts, strict=True):
        for name, rank in writers(job, tensors).items():
            builder.note(tensors[name].record.file, "weights", job.rank(part, rank))
        _read_optimizers(builder, job, part)
    return experts


def writers(job: DeepSpeedJob, global_names: Collection[str]) -> dict[str, int]:
    """The data rank that saved each expert's tensors. A layer with fewer experts than ep has a smaller degree."""
    experts = experts_of(global_names)
    ranks = {name: expert.rank(job.grid.ep) for name, expert in experts.items()}
    return {name: data_ranks(job, min(job.grid.ep, experts[name].count), ranks[name])[0] for name in experts}


def of_expert_rank(job: DeepSpeedJob, global_names: Iterable[str], expert_rank: int) -> dict[str, str]:
    """The names that an expert rank's optimizer knows, each with its global name."""
    global_names = list(global_names)
    experts, ep = experts_of(global_names), job.grid.ep
    own = {n: e for n, e in experts.items() if e.rank(ep) == expert_rank % min(ep, e.count)}
    local = {with_expert_number(name, e.number % (e.count // min(ep, e.count))): name for name, e in own.items()}
    return {name: name for name in global_names if expert_number(name) is None} | local


def _degree(builder: IndexBuilder, job: DeepSpeedJob) -> int:
    """Find the expert degree from the optimizer's group names, its partitions, or the expert ranks' files."""
    first, dp = job.parts[0], job.grid.dp
    saved = next(filter(None, first.optimizers), {})
    labels = (value for path, value in nested(first.engine.get("optimizer")) if path[-1:] == ("name",))
    degrees = [int(match[1]) for label in labels if (match := GROUP_NAME.fullmatch(str(label)))]
    degrees += [dp // count for count in saved.get("partition_count") or ()]
    degrees += [int(match["expert_rank"]) + 1 for match, _ in builder.folder.matching(names.EXPERT_OPTIMIZER)]
    local = experts_of([name for group in first.param_shapes for name in group])
    counts = job.metadata.get("num_experts")
    if not degrees and local and isinstance(counts, list):
        degrees.append(max(counts) // max(expert.count for expert in local.values()))
    return max(degrees, default=1)


def _require_every_expert(
    builder: IndexBuilder, job: DeepSpeedJob, counts: list[int], present: set[tuple[int, int, int]]
) -> None:
    if sum(counts) * len(job.parts) > len(present) + MAX_RANKS:
        cause = f"{builder} lists {sum(counts):,} experts, and has files for {len(present):,}"
        raise DamagedError(f"{cause}. Restore them.", builder)
    layers = {layer for layer, _, _ in present} | set(range(len(counts)))
    for layer in sorted(layers):
        seen = max((expert + 1 for at, expert, _ in present if at == layer), default=0)
        for expert in range(max(seen, counts[layer] if layer < len(counts) else counts[0] * (len(counts) == 1))):
            for model in range(len(job.parts)):
                if (layer, expert, model) not in present:
                    builder.missing(names.expert(layer, expert, model))


def _read_optimizers(builder: IndexBuilder, job: DeepSpeedJob, part: ModelParallelRank) -> None:
    """Load the optimizer that each expert rank saves for itself when there is no ZeRO."""
    expected = bool(builder.folder.matching(names.EXPERT_OPTIMIZER) or part.engine.get("optimizer"))
    for expert_rank in range(job.grid.ep if expected else 0):
        name, rank = names.expert_optimizer(expert_rank, part.tp_rank), data_ranks(job, job.grid.ep, expert_rank)[0]
        if file := builder.folder.files.get(name):
            saved: Mapping[str, Any] = fields(builder.load(file, "optimizer", job.rank(part, rank)))
            if not part.optimizers:
                part.expert_optimizers[expert_rank] = saved.get("optimizer")
        elif not part.optimizers:
            builder.missing(name, job.rank(part, rank))
