"""ZeRO's flat partitions of masters and optimizer state."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptlab.core.regions import Shape
from ckptlab.core.table import MASTER
from ckptlab.errors import UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.positional import group_settings
from ckptlab.formats.deepspeed import experts
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank, zero_section
from ckptlab.models.experts import expert_number
from ckptlab.sharding.zero import Partitions, flat_partitions, per_parameter_partitions, round_robin
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.tensors import StoredTensor

FLAT_MASTERS, STAGE3_MASTERS = "single_partition_of_fp32_groups", "fp32_flat_groups"


@dataclass
class FlatGroup:
    """One flat buffer, as every data rank saved its partition: a group, or at stage 3 a sub group."""

    index: int  # among the flat buffers
    number: int  # of the optimizer's group
    shapes: dict[str, Shape]  # in flat order
    gaps: Sequence[int] | None
    per_parameter: bool
    ranks: Sequence[int]
    states: list[Mapping[str, Any]]  # by partition; empty where the file is lost
    settings: Mapping[str, Any]

    @cached_property
    def partitions(self) -> Partitions:
        numels = [math.prod(shape) for shape in self.shapes.values()]
        if self.per_parameter:
            return per_parameter_partitions(numels, len(self.ranks))
        return flat_partitions(numels, len(self.ranks), self.gaps)

    def misfit(self, state: str) -> int | None:
        """Return the first partition whose `state` has the wrong length, if any. Some releases drop the padding."""
        length, needed = self.partitions.length, self.partitions.needed.tolist()
        for part, states in enumerate(self.states):
            tensor = states.get(state)
            fits = (
                isinstance(tensor, StoredTensor) and len(tensor.shape) == 1 and needed[part] <= tensor.numel <= length
            )
            if states and not fits and (tensor is not None or needed[part]):
                return part
        return None

    def first_fragment(self, name: str) -> StoredTensor | None:
        """The first elements of a master, for probing."""
        spread = self.partitions.spreads[list(self.shapes).index(name)]
        if not spread.parts or self.misfit(MASTER) is not None:
            return None
        part = spread.parts[0]
        master = self.states[part].get(MASTER)
        return master.part(spread.position_in(part), (spread.span_of(part)[1],)) if master else None


def optimizer_order(job: DeepSpeedJob, flat_order: Sequence[str], parts: int) -> tuple[str, ...]:
    """A flat buffer's names, as they were given to the optimizer."""
    asked = zero_section(job.config).get("round_robin_gradients")
    if not asked or job.partitions_weights or uses_bf16_optimizer(job):
        return tuple(flat_order)
    return tuple(name for _, name in sorted(zip(round_robin(range(len(flat_order)), parts), flat_order, strict=True)))


def flat_names(part: ModelParallelRank) -> list[list[str]]:
    """The names in each flat buffer, in order.

    `param_slice_mappings` is wrong under round-robin, so it serves only where there is no `param_shapes`.
    """
    if part.param_shapes or not all(part.optimizers):
        return [list(group) for group in part.param_shapes]
    by_group = zip(*(saved.get("param_slice_mappings") or () for saved in part.optimizers), strict=True)
    return [
        list(dict.fromkeys(name for one in slices for name in sorted(one, key=lambda n: fields(one[n])["start"])))
        for slices in by_group
    ]


def zero_stage(job: DeepSpeedJob) -> int | None:
    """Return the stage that the optimizer saved, or else the config's, as under BF16_Optimizer or without one."""
    saved = next((one["zero_stage"] for part in job.parts for one in part.optimizers if "zero_stage" in one), None)
    if saved is not None or job.partitions_weights:
        return 3 if job.partitions_weights else int(plain(saved))
    section = job.config.get("zero_optimization", {})
    stage = int(section) if isinstance(section, bool) else fields(section).get("stage", 0)
    return stage if "ds_config" in job.metadata and isinstance(stage, int) else None


def uses_bf16_optimizer(job: DeepSpeedJob) -> bool:
    return any(FLAT_MASTERS in one and "zero_stage" not in one for part in job.parts for one in part.optimizers)


def flat_groups(
    builder: IndexBuilder, job: DeepSpeedJob, part: ModelParallelRank, shapes: Sequence[dict[str, Shape]]
) -> Iterator[FlatGroup]:
    """Yield the flat buffers of one model-parallel rank. `shapes` has the parameters of each."""
    first = next(filter(None, part.optimizers), None)
    if first is None or not part.engine:
        return
    key = STAGE3_MASTERS if STAGE3_MASTERS in first else FLAT_MASTERS
    _refuse_what_is_not_read(builder, first, key)
    if len(first[key]) != len(shapes):
        if not builder.faults:
            message = f"{builder} has {len(first[key])} flat groups, and names for {len(shapes)}. Is it one save?"
            builder.fault("foreign-file", message)
        return
    groups = fields(_base(first)).get("param_groups") or []
    numbers = {index: number for number, group in enumerate(groups) for index in group.get("params", ())}
    held = [name for group in shapes for name in group]
    for index, group in enumerate(shapes):
        number = numbers.get(index, index) if key == STAGE3_MASTERS else index
        ep = job.grid.dp // _partition_count(builder, job, first, index, group)
        for expert_rank in range(ep):
            holders, names = experts.data_ranks(job, ep, expert_rank), experts.globally(held, expert_rank)
            yield FlatGroup(
                index,
                number,
                {names[name]: shape for name, shape in group.items()},
                (first.get("param_alignment_paddings") or [None] * len(shapes))[index],
                key == STAGE3_MASTERS,
                [job.rank(part, data_rank) for data_rank in holders],
                [states_of(part.optimizers[data_rank], index) for data_rank in holders],
                group_settings(groups[number]) if number < len(groups) else {},
            )


def _partition_count(
    builder: IndexBuilder, job: DeepSpeedJob, saved: Mapping[str, Any], index: int, names: Iterable[str]
) -> int:
    """Return how many data ranks share a flat buffer. For experts, those are the ranks that hold the same ones."""
    counts, dp = saved.get("partition_count", job.grid.dp), job.grid.dp
    count = counts[index] if isinstance(counts, list) else counts
    if count != dp and (dp % count or any(expert_number(name) is None for name in names)):
        raise UnsupportedError(
            f"{builder} has state in {count} partitions for {dp} data ranks: it was saved with MiCS, which is not "
            "read, or its files are of two saves. Load it in DeepSpeed and save it again."
        )
    return count


def _refuse_what_is_not_read(builder: IndexBuilder, saved: Mapping[str, Any], key: str) -> None:
    if "offloaded_tensors" in builder.folder.folders:
        cause = "was saved with NVMe offload, whose swap files are not read"
    elif key not in saved or not all(isinstance(master, StoredTensor) for master in saved[key]):
        cause = "has optimizer files in a layout that is not read"
    else:
        return
    raise UnsupportedError(f"{builder} {cause}. Load it in DeepSpeed and save it again without that.")


def _base(saved: Mapping[str, Any]) -> Any:
    return saved.get("base_optimizer_state") or saved.get("optimizer_state_dict")


def states_of(saved: Mapping[str, Any], index: int) -> Mapping[str, Any]:
    """One rank's master and optimizer state of one flat buffer."""
    masters = saved.get(STAGE3_MASTERS) or saved.get(FLAT_MASTERS) or ()
    if not saved:
        return {}
    base = _base(saved)
    by_index = dict(enumerate(base)) if isinstance(base, list) else fields(fields(base).get("state"))  # a list: elastic
    return {MASTER: masters[index] if index < len(masters) else None, **fields(by_index.get(index))}
